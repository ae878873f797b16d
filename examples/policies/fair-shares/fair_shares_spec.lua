local testing = require("kvroute.testing")

describe("fair shares", function()
  it("serve two tenants that both flood the fleet three to one", function()
    local fleet = testing.fleet({ workers = 1 })
    fleet:load(1, { active_requests = 8 })
    for _, tenant in ipairs({ "batch", "search" }) do
      for _ = 1, 40 do
        assert.holds(fleet:submit(testing.prompt(100), { tenant = tenant }))
      end
    end

    fleet:load(1, { active_requests = 7 })
    local served = { batch = 0, search = 0 }
    for i = 1, 40 do
      served[fleet.sent[i].tenant] = served[fleet.sent[i].tenant] + 1
      fleet:finish(fleet.sent[i])
    end

    assert.same({ batch = 10, search = 30 }, served)
  end)

  it("let one tenant use a fleet that has room", function()
    local fleet = testing.fleet({ workers = 1 })
    for _ = 1, 8 do
      assert.routes_to(1, fleet:submit(testing.prompt(100), { tenant = "batch" }))
    end
  end)
end)
