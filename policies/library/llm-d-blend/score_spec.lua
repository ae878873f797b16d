local testing = require("kvroute.testing")

describe("llm-d-blend", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  it("gives up half a hit for the shortest queue, but not a whole one", function()
    fleet:report(1, { waiting = 4, kv_usage = 0 })
    fleet:report(2, { waiting = 0, kv_usage = 0 })
    fleet:report(3, { waiting = 1, kv_usage = 0 })

    fleet:store(1, prompt, { tokens = 2048 })
    assert.routes_to(2, fleet:route(prompt))
    fleet:store(1, prompt)
    assert.routes_to(1, fleet:route(prompt))
  end)

  it("prefers free memory when the queues are equal", function()
    for id, usage in ipairs({ 0.5, 0.6, 0.2 }) do
      fleet:report(id, { waiting = 2, kv_usage = usage })
    end

    assert.routes_to(3, fleet:route(prompt))
  end)

  it("counts a token on the host as 0.8", function()
    fleet:store(1, prompt, { tier = "cpu" })
    fleet:store(2, prompt, { tokens = 3200 })

    assert.routes_to(1, fleet:route(prompt))
  end)

  it("spreads ties, with no figures from the engines", function()
    local chosen = fleet:spread(prompt, 300)

    for id = 1, 3 do
      assert.near(100, chosen[id], 40)
    end
  end)
end)
