local testing = require("kvroute.testing")

describe("interactive before batch", function()
  it("sends people at once, and batch work when a worker is quiet", function()
    local fleet = testing.fleet({ workers = 1 })
    fleet:load(1, { active_requests = 4 })

    local batch = fleet:submit(testing.prompt(64), { body = { service_tier = "flex" } })
    local person = fleet:submit(testing.prompt(64))

    assert.routes_to(1, person)
    fleet:load(1, { active_requests = 3 })
    assert.holds(batch)
    fleet:finish(person)
    assert.routes_to(1, batch)
  end)
end)
