local testing = require("kvroute.testing")

describe("shedding", function()
  local fleet, request
  before_each(function()
    fleet = testing.fleet({ workers = 1 })
    fleet:load(1, { active_requests = 8 })
    request = fleet:submit(testing.prompt(64))
    fleet:advance(1)
    assert.holds(request)
  end)

  it("rides out a short burst", function()
    fleet:load(1, { active_requests = 7 })

    assert.routes_to(1, request)
  end)

  it("refuses what has waited too long", function()
    fleet:advance(1)

    assert.refuses("overloaded", request)
    assert.same({ 429, 4 }, { request.status, request.retry_after_s })
  end)
end)
