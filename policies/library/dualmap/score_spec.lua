local testing = require("kvroute.testing")

describe("dualmap", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  --- The prompt's two workers, found by loading the first so that the second is chosen.
  local function pair()
    local first = fleet:route(prompt).instance_id
    fleet:load(first, { pending_prefill_tokens = 1 })
    local second = fleet:route(prompt).instance_id
    fleet:load(first, { pending_prefill_tokens = 0 })
    assert.not_equal(first, second)
    return first, second
  end

  it("never leaves a prefix's two workers", function()
    local first, second = pair()
    fleet:store(6 - first - second, prompt)
    fleet:load(first, { pending_prefill_tokens = 900000 })
    fleet:load(second, { pending_prefill_tokens = 800000 })

    assert.routes_to(second, fleet:route(testing.prompt(100, prompt)))
  end)

  it("takes the better match until it would miss the time limit", function()
    local first, second = pair()
    fleet:store(second, prompt, { tokens = 2048 })

    fleet:load(second, { pending_prefill_tokens = 47000 })
    assert.routes_to(second, fleet:route(prompt))
    fleet:load(second, { pending_prefill_tokens = 48000 })
    assert.routes_to(first, fleet:route(prompt))
  end)

  it("spreads different prefixes over the fleet", function()
    local chosen = { 0, 0, 0 }
    for _ = 1, 150 do
      local id = fleet:route(testing.prompt(64)).instance_id
      chosen[id] = chosen[id] + 1
    end

    assert.is_true(math.min(unpack(chosen)) > 25)
  end)
end)
