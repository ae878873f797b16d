local testing = require("kvroute.testing")

describe("aliases", function()
  local fleet
  local function ask(model)
    return fleet:submit(testing.prompt(16), { model = model })
  end

  before_each(function()
    fleet = testing.fleet({ workers = { { model = "llama-70b" }, { model = "llama-8b" } } })
  end)

  it("name a model, and leave real names alone", function()
    assert.equal("llama-70b", ask("gpt-4o").model)
    assert.routes_to(2, ask("gpt-4o-mini"))
    assert.routes_to(1, ask("llama-70b"))
  end)

  it("fall back while the first model is down", function()
    fleet:worker(1):set_state("down")
    assert.routes_to(2, ask("gpt-4o"))

    fleet:worker(2):set_state("down")
    assert.refuses("no_model_is_up", ask("gpt-4o"))
  end)
end)
