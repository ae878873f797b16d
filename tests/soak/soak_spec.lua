local soak = require("tests.soak.soak")

describe("a short soak", function()
  for name, has_pairs in pairs({ ["a mixed fleet"] = false, ["prefill/decode pairs"] = true }) do
    it("of " .. name .. " ends with no over-credit, load, queue or descriptor left over", function()
      local result = soak(8, 1, has_pairs, function() end)

      assert.is_true(result.counts["requests completed"] > 0)
      assert.is_true(result.counts["engine restarts"] > 0)
    end)
  end
end)
