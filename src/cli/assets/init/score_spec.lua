-- Run `busted` in this folder. The fleet is played by the spec, and the router is the real one.

local testing = require("kvroute.testing")

describe("score", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 2 })
    prompt = testing.prompt(2048)
    fleet:store(2, prompt)
  end)

  it("goes to the worker that holds the prompt", function()
    assert.routes_to(2, fleet:route(prompt))
  end)

  it("prefers a hit on the GPU to one in host memory", function()
    fleet:store(1, prompt, { tier = "cpu" })

    assert.routes_to(2, fleet:route(prompt))
  end)

  it("gives the hit up when its worker is busy", function()
    fleet:load(2, { active_requests = 5 })

    assert.routes_to(1, fleet:route(prompt))
  end)
end)
