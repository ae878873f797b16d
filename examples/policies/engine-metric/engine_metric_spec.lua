local testing = require("kvroute.testing")

describe("a rule on an engine's metric", function()
  it("avoids an engine for ten seconds after its preemptions rise", function()
    local fleet, prompt = testing.fleet(), testing.prompt(1024)
    fleet:store(2, prompt)
    fleet:report(2, { metrics = { ["vllm:num_preemptions_total"] = 7 } })
    assert.routes_to(2, fleet:route(prompt))

    fleet:report(2, { metrics = { ["vllm:num_preemptions_total"] = 8 } })

    assert.routes_to(1, fleet:route(prompt))
    fleet:advance(10)
    assert.routes_to(2, fleet:route(prompt))
  end)
end)
