local testing = require("kvroute.testing")

describe("round-robin", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  it("visits every worker once in each round", function()
    for _ = 1, 3 do
      assert.same({ 1, 1, 1 }, fleet:spread(prompt, 3))
    end
  end)

  it("ignores caches and load", function()
    fleet:store(1, prompt)
    fleet:load(2, { active_requests = 100 })

    assert.same({ 10, 10, 10 }, fleet:spread(prompt, 30))
  end)
end)
