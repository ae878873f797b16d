local testing = require("kvroute.testing")

describe("the default weight", function()
  local fleet, prompt

  before_each(function()
    fleet, prompt = testing.fleet({ workers = 2 }), testing.prompt(1024)
  end)

  for tier, credit in pairs({ gpu = 1024, cpu = 768, disk = 256, external = 256 }) do
    it(("credits %d of 1024 tokens on the tier %s"):format(credit, tier), function()
      fleet:store(1, prompt, { tier = tier })

      assert.equal(credit, fleet:route(prompt).candidates[1].credit_tokens)
    end)
  end

  it("counts each token once, in its fastest tier", function()
    fleet:store(1, prompt, { tokens = 512 })
    fleet:store(1, prompt, { tier = "cpu" })

    assert.equal(512 + 384, fleet:route(prompt).candidates[1].credit_tokens)
  end)

  it("makes a GPU hit beat a host hit of the same length", function()
    fleet:store(1, prompt, { tier = "cpu" })
    fleet:store(2, prompt)

    assert.routes_to(2, fleet:route(prompt))
  end)

  it("values a guess as a GPU hit", function()
    local first = fleet:route(prompt, { reserve = true })
    local guessed = fleet:route(prompt).candidates[first.instance_id]

    assert.is_true(guessed.guessed_tokens > 0)
    assert.equal(guessed.guessed_tokens, guessed.credit_tokens)
  end)
end)
