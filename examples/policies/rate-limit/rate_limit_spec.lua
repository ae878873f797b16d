local testing = require("kvroute.testing")

describe("a rate limit", function()
  local fleet
  local function ask(tenant)
    return fleet:submit(testing.prompt(16), { tenant = tenant })
  end

  before_each(function()
    fleet = testing.fleet({ workers = 1 })
    for _ = 1, 3 do
      assert.routes_to(1, ask("trial"))
    end
  end)

  it("refuses a tenant that has spent its minute, until the time that it names", function()
    local refused = ask("trial")

    assert.refuses("rate_limited", refused)
    assert.equal(429, refused.status)
    fleet:advance(refused.retry_after_s - 1)
    assert.refuses("rate_limited", ask("trial"))
    fleet:advance(1)
    assert.routes_to(1, ask("trial"))
  end)

  it("leaves other tenants alone", function()
    assert.routes_to(1, ask("search"))
    assert.routes_to(1, ask(nil))
  end)
end)
