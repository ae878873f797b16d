local testing = require("kvroute.testing")

describe("session", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  local function route(session)
    return fleet:route(prompt, { session = session })
  end

  -- Session "a" starts on worker 1, and then worker 2 becomes the least busy.
  before_each(function()
    fleet:load(2, { active_requests = 1 })
    fleet:load(3, { active_requests = 2 })
    assert.routes_to(1, route("a"))
    fleet:load(1, { active_requests = 9 })
  end)

  it("keeps a session on its worker, and sends others to the least busy", function()
    assert.routes_to(1, route("a"))
    assert.routes_to(2, route("b"))
    assert.routes_to(2, route(nil))
  end)

  it("moves a session for good when its worker is overloaded", function()
    fleet:load(1, { active_requests = 10 })
    assert.routes_to(2, route("a"))

    fleet:load(1, { active_requests = 0 })
    assert.routes_to(2, route("a"))
  end)

  it("keeps a session that is in use, and forgets an idle one", function()
    for _ = 1, 5 do
      fleet:advance(500)
      assert.routes_to(1, route("a"))
    end

    fleet:advance(1200)
    assert.routes_to(2, route("a"))
  end)
end)
