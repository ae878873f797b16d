local testing = require("kvroute.testing")

describe("smg", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  it("follows a match of over 30%, and no smaller one", function()
    fleet:load(1, { active_requests = 10 })
    fleet:load(3, { active_requests = 1 })

    fleet:store(1, prompt, { tokens = 1216 })
    assert.routes_to(2, fleet:route(prompt))
    fleet:store(1, prompt, { tokens = 1280 })
    assert.routes_to(1, fleet:route(prompt))
  end)

  it("takes the less busy of equal matches", function()
    fleet:store(1, prompt)
    fleet:store(3, prompt)
    fleet:load(1, { active_requests = 2 })
    fleet:load(3, { active_requests = 1 })

    assert.same({ 0, 0, 20 }, fleet:spread(prompt, 20))
  end)

  it("gives up the match only when both thresholds of balance are passed", function()
    fleet:store(1, prompt)
    for _, case in ipairs({ { 64, 0, 1 }, { 65, 0, 2 }, { 300, 200, 1 }, { 301, 200, 2 } }) do
      local most, least, expected = unpack(case)
      fleet:load(1, { active_requests = most })
      fleet:load(2, { active_requests = least })
      fleet:load(3, { active_requests = least + 1 })

      assert.routes_to(expected, fleet:route(prompt))
    end
  end)
end)
