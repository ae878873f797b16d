local Rig = require("tests.proxy.rig")
local process = require("tests.support.process")

describe("examples/alerts.yaml", function()
  local rules = process.read_file("examples/alerts.yaml")

  it("asks only for metrics that the daemon has", function()
    local rig = Rig.new()
    finally(function() rig:stop() end)
    rig:fleet(1)
    local metrics, count = rig.router:request("GET", "/metrics").body, 0
    for name in rules:gmatch("kvroute_[%w_]+") do
      count = count + 1
      assert(metrics:find("# TYPE " .. name:gsub("_bucket$", "") .. " ", 1, true), name)
    end
    assert.is_true(count > 10)
  end)

  local with_promtool = process.installed("promtool") and it or pending
  with_promtool("has a test for each rule, and they pass", function()
    local tests = process.read_file("examples/alerts_test.yaml")
    for name in rules:gmatch("alert: (%w+)") do
      assert(tests:find("alertname: " .. name .. "\n", 1, true), name)
    end
    local status, output, errors =
      process.run({ "promtool", "test", "rules", "examples/alerts_test.yaml" })
    assert.equal(0, status, output .. errors)
  end)
end)
