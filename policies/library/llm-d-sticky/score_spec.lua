local testing = require("kvroute.testing")

describe("llm-d-sticky", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  it("stays with a worker that holds 80% of the prompt, up to the limit on its queue", function()
    fleet:store(1, prompt, { tokens = 3328 })
    fleet:load(3, { pending_prefill_tokens = 10 })

    fleet:load(1, { pending_prefill_tokens = 286700 })
    assert.routes_to(1, fleet:route(prompt))
    fleet:load(1, { pending_prefill_tokens = 286701 })
    assert.routes_to(2, fleet:route(prompt))
  end)

  it("takes the least prefill of all when none holds that much", function()
    fleet:store(1, prompt, { tokens = 3200 })
    fleet:load(1, { pending_prefill_tokens = 4000 })
    fleet:load(2, { pending_prefill_tokens = 10 })

    assert.routes_to(3, fleet:route(prompt))
  end)

  it("takes the least prefill among several that hold it", function()
    fleet:store(1, prompt)
    fleet:store(2, prompt)
    fleet:load(1, { pending_prefill_tokens = 9000 })
    fleet:load(2, { pending_prefill_tokens = 8000 })

    assert.routes_to(2, fleet:route(prompt))
  end)
end)
