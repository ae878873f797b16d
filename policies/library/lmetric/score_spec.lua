local testing = require("kvroute.testing")

describe("lmetric", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  it("follows a hit until the requests in flight outweigh it", function()
    fleet:store(1, prompt, { tokens = 3072 })
    fleet:load(3, { active_requests = 1 })

    fleet:load(1, { active_requests = 2 })
    assert.routes_to(1, fleet:route(prompt))
    fleet:load(1, { active_requests = 4 })
    assert.routes_to(2, fleet:route(prompt))
  end)

  it("counts the prefill that is queued", function()
    fleet:store(1, prompt)
    fleet:load(1, { pending_prefill_tokens = 5000 })
    fleet:load(2, { pending_prefill_tokens = 1 })

    assert.routes_to(3, fleet:route(prompt))
  end)

  it("still weighs load between two full hits", function()
    fleet:store(1, prompt)
    fleet:store(2, prompt)
    fleet:load(1, { active_requests = 1 })

    assert.equal(50, fleet:spread(prompt, 50)[2])
  end)
end)
