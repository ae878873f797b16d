local testing = require("kvroute.testing")

describe("workers that have the adapter", function()
  local fleet
  local function ask(lora_name)
    return fleet:submit(testing.prompt(64), { lora_name = lora_name })
  end

  before_each(function()
    fleet = testing.fleet({ workers = { {}, { adapters = { "sql" } } } })
    fleet:load(2, { active_requests = 10 })
  end)

  it("get its requests, though another worker is idle", function()
    assert.routes_to(2, ask("sql"))
    assert.routes_to(1, ask(nil))
  end)

  it("share them once they are busy", function()
    fleet:load(2, { active_requests = 16 })

    assert.routes_to(1, ask("sql"))
  end)
end)
