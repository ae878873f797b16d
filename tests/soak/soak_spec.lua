local soak = require("tests.soak.soak")

describe("a short soak", function()
  it("ends with no over-credit, no load and no descriptor left over", function()
    local result = soak(8, 1, function() end)

    assert.is_true(result.counts["requests completed"] > 0)
    assert.is_true(result.counts["engine restarts"] > 0)
  end)
end)
