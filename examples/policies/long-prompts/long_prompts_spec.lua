local testing = require("kvroute.testing")

describe("a pool for long prompts", function()
  local fleet
  before_each(function()
    fleet = testing.fleet({ workers = { {}, { labels = { pool = "long" } } } })
  end)

  it("takes them, and no short one, even with a hit", function()
    local short = testing.prompt(4096)
    local long = testing.prompt(4096, short)
    fleet:store(1, long)
    assert.routes_to(2, fleet:route(long))

    fleet:evict(1, long)
    fleet:store(2, long)
    assert.routes_to(1, fleet:route(short))
  end)

  it("is covered for while it is down", function()
    fleet:worker(2):set_state("down")

    assert.routes_to(1, fleet:route(testing.prompt(8192)))
  end)
end)
