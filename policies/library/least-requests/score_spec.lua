local testing = require("kvroute.testing")

describe("least-requests", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  it("takes the least busy worker, even over a full hit", function()
    fleet:store(1, prompt)
    fleet:load(1, { active_requests = 2 })
    fleet:load(2, { active_requests = 1, active_tokens = 100000 })
    fleet:load(3, { active_requests = 3 })

    assert.routes_to(2, fleet:route(prompt))
  end)
end)
