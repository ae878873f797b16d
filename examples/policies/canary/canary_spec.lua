local testing = require("kvroute.testing")

describe("a sticky canary", function()
  local fleet, on_canary
  local function route(session)
    return fleet:route(testing.prompt(16), { session = "user " .. session })
  end

  before_each(function()
    fleet, on_canary = testing.fleet({ workers = { {}, { labels = { track = "canary" } } } }), {}
    for session = 1, 500 do
      on_canary[#on_canary + 1] = route(session).instance_id == 2 and session or nil
    end
  end)

  it("takes about a tenth of the sessions, and keeps them however busy it is", function()
    assert.near(50, #on_canary, 20)
    fleet:load(2, { active_requests = 100 })
    for _, session in ipairs(on_canary) do
      assert.routes_to(2, route(session))
    end
  end)

  it("gives them back when it is down", function()
    fleet:worker(2):set_state("down")

    assert.routes_to(1, route(on_canary[1]))
  end)
end)
