local testing = require("kvroute.testing")

describe("the default gate", function()
  local fleet, prompt

  before_each(function()
    fleet, prompt = testing.fleet({ workers = 1 }), testing.prompt(64)
  end)

  for _, tier in ipairs({ "gpu", "cpu", "disk", "external" }) do
    it("admits local blocks, and no others, on the tier " .. tier, function()
      for _, locality in ipairs({ "REMOTE", "ELSEWHERE", "local" }) do
        local verdict = { fleet:store(1, prompt, { tier = tier, locality = locality }) }
        assert.same({ false, "non_local_locality" }, verdict)
      end
      assert.equal(0, fleet:cached(1, prompt))

      assert.is_true(fleet:store(1, prompt, { tier = tier, tokens = 32 }))
      assert.equal(32, fleet:cached(1, prompt))
      assert.is_true(fleet:store(1, prompt, { tier = tier, locality = "LOCAL" }))
      assert.equal(64, fleet:cached(1, prompt))
    end)
  end

  it("refuses the pages that another store owns", function()
    local verdict = { fleet:store(1, prompt, { medium = "CPU_PINNED", ownership = "kvcr" }) }

    assert.same({ false, "foreign_ownership" }, verdict)
    assert.equal(0, fleet:cached(1, prompt))
  end)

  it("keeps the local copy when a remote one is removed", function()
    fleet:store(1, prompt)

    assert.is_false(fleet:evict(1, prompt, { locality = "REMOTE" }))
    assert.equal(64, fleet:cached(1, prompt))
    assert.is_true(fleet:evict(1, prompt, { keep = 16 }))
    assert.equal(16, fleet:cached(1, prompt))
  end)
end)
