local testing = require("kvroute.testing")

describe("aibrix", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  local function load(counts)
    for id, count in ipairs(counts) do
      fleet:load(id, { active_requests = count })
    end
  end

  before_each(function()
    fleet:store(1, prompt)
    fleet:store(2, prompt, { tokens = 1024 })
  end)

  it("takes the best match", function()
    load({ 3, 3, 0 })

    assert.routes_to(1, fleet:route(prompt))
  end)

  it("passes over a match that is more than a deviation above the mean load", function()
    load({ 7, 1, 0 })

    assert.routes_to(2, fleet:route(prompt))
  end)

  it("keeps only the least loaded when the loads are more than 8 apart", function()
    load({ 9, 9, 0 })

    assert.routes_to(3, fleet:route(prompt))
  end)

  it("takes the least loaded when nothing matches", function()
    load({ 2, 1, 2 })

    assert.routes_to(2, fleet:route(testing.prompt(1024)))
  end)
end)
