local testing = require("kvroute.testing")

describe("power-of-two", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  it("favours the least busy, sometimes takes the next, and never the busiest", function()
    fleet:load(2, { active_requests = 1 })
    fleet:load(3, { active_requests = 2 })

    local chosen = fleet:spread(prompt, 600)

    assert.near(400, chosen[1], 60)
    assert.equal(600, chosen[1] + chosen[2])
  end)

  it("works with a single worker", function()
    assert.routes_to(1, testing.fleet({ workers = 1 }):route(prompt))
  end)
end)
