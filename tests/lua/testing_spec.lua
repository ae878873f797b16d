local support = require("tests.support.policy")
local testing = require("kvroute.testing")

local raises = support.raises

describe("kvroute.testing", function()
  support.capture_log(before_each, after_each)
  local fleet, prompt

  before_each(function()
    fleet = support.fleet({
      ["score.lua"] = [[return { score = function(worker, request)
        if request.session == "bug" then return request.sessoin end
        if worker.labels.off or request.session == "nobody" then return nil end
        return worker.credit_tokens - worker.active_requests
      end }]],
    }, { workers = { {}, {}, { labels = { off = "yes" } } } })
    prompt = testing.prompt(64)
  end)

  it("makes prompts that share only what they are told to", function()
    local longer = testing.prompt(32, prompt)
    fleet:store(1, longer)

    assert.same({ 96, 64, 0 },
      { fleet:cached(1, longer), fleet:cached(1, prompt), fleet:cached(1, testing.prompt(64)) })
  end)

  it("stores and evicts whole blocks, on one tier and under one identity", function()
    fleet:store(1, prompt, { tokens = 40 })
    assert.equal(32, fleet:cached(1, prompt))
    fleet:store(1, prompt)
    fleet:store(1, prompt, { tier = "cpu", tokens = 16 })
    fleet:store(1, prompt, { lora_name = "a" })

    fleet:evict(1, prompt)

    assert.equal(16, fleet:cached(1, prompt))
    assert.equal(64, fleet:cached(1, prompt, { lora_name = "a" }))
    fleet:evict(1, prompt, { lora_name = "a", keep = 32 })
    assert.equal(32, fleet:cached(1, prompt, { lora_name = "a" }))
  end)

  it("prints the candidates when an assertion fails", function()
    fleet:store(2, prompt, { tier = "cpu" })
    fleet:load(2, { active_requests = 3 })

    local _, failure = pcall(assert.routes_to, 1, fleet:route(prompt))

    support.has([[
Expected worker 1, but a prompt of 64 tokens went to worker 2
   instance_id     score  credit_tokens  cpu_tokens  active_requests
             1         0              0           0                0
>            2        45             48          64                3
             3  excluded              0           0                0]], tostring(failure))
  end)

  it("asserts refusals and negations too", function()
    local refused = fleet:route(prompt, { session = "nobody" })

    assert.refuses("the policy excluded every worker", refused)
    assert.Not.routes_to(3, fleet:route(prompt))
    raises("was refused with", function() assert.routes_to(1, refused) end)
    raises('Expected a refusal with "x"', function() assert.refuses("x", fleet:route(prompt)) end)
    raises("then what fleet:route returned", function() assert.routes_to(refused, 1) end)
  end)

  it("raises a hook's failure, which the default's answer would hide", function()
    local message = raises("the policy failed: score.lua:2: request has no field", function()
      fleet:route(prompt, { session = "bug" })
    end)

    assert.matches("^[^:]*testing_spec.lua:%d+: ", message)
    assert.is_number(fleet:route(prompt).instance_id)
  end)

  it("raises a policy that does not load", function()
    raises("score.lua:1: ", function() support.fleet({ ["score.lua"] = "return" }) end)
  end)

  it("raises on misuse", function()
    raises("a worker's id must be from 1 to 3, not 4", function() fleet:store(4, prompt) end)
    raises("prompt must be a list of tokens, not 64", function() fleet:route(64) end)
    raises('not "host"', function() fleet:store(1, prompt, { tier = "host" }) end)
    raises("a request has no field 'salt'", function() fleet:route(prompt, { salt = "s" }) end)
    raises("load has no field 'requests'", function() fleet:load(1, { requests = 1 }) end)
    raises("{ reserve = true }", function() fleet:finish(fleet:route(prompt)) end)
    raises("has no field 'policies'", function() testing.fleet({ policies = "." }) end)
    raises("with a colon", function() fleet.route(prompt) end)
    raises("less than a block of 16", function() fleet:store(1, testing.prompt(8)) end)
  end)
end)
