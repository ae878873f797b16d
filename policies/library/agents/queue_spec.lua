local testing = require("kvroute.testing")

describe("the agents policy", function()
  local fleet, system

  --- Serves a turn that ends with the whole prompt cached.
  local function serve(prompt, outcome)
    local request = fleet:submit(prompt)
    assert.is_nil(request.held)
    fleet:store(1, prompt)
    fleet:finish(request, outcome)
    return prompt
  end

  local function set_usage(share)
    fleet:load(1, { active_requests = share > 0 and 1 or 0 })
    fleet:report(1, { kv_usage = share })
  end

  before_each(function()
    fleet = testing.fleet({ workers = { { capacity_tokens = 100000 } } })
    system = testing.prompt(8192)
    fleet:store(1, system)
  end)

  it("holds a new session until there is room, though its system prompt is cached", function()
    set_usage(0.95)
    local request = fleet:submit(testing.prompt(1024, system))
    assert.holds(request)
    set_usage(0.5)
    fleet:advance(0.25)
    assert.is_nil(request.held)
  end)

  it("sends a session whose context is cached to a full worker", function()
    local history = serve(testing.prompt(20480, system))
    set_usage(1)
    assert.is_nil(fleet:submit(testing.prompt(1024, history)).held)
  end)

  it("holds even that one if the engine's queue would evict it, until there is room", function()
    local history = serve(testing.prompt(20480, system))
    fleet:load(1, { active_requests = 4, active_tokens = 200000 })
    fleet:report(1, { kv_usage = 0.9, waiting = 2 })
    local request = fleet:submit(testing.prompt(1024, history))
    assert.holds(request)
    fleet:report(1, { kv_usage = 0.9, waiting = 0 })
    fleet:advance(0.25)
    assert.holds(request)
    fleet:report(1, { kv_usage = 0.5, waiting = 0 })
    fleet:advance(0.25)
    assert.is_nil(request.held)
  end)

  it("keeps room for a session between its turns, for a while", function()
    serve(testing.prompt(1024, serve(testing.prompt(40960, system))))
    set_usage(0.3)
    local request = fleet:submit(testing.prompt(30000))
    assert.holds(request)
    fleet:advance(30)
    assert.is_nil(request.held)
  end)

  it("keeps it for longer after requests have had to wait, up to a cap", function()
    set_usage(1)
    local waiting = {}
    for i = 1, 100 do
      waiting[i] = fleet:submit(testing.prompt(64))
    end
    for _ = 1, 100 do
      set_usage(1)
      fleet:advance(1)
    end
    set_usage(0)
    fleet:advance(0.25)
    for _, request in ipairs(waiting) do
      fleet:finish(request, { ok = false })
    end
    serve(testing.prompt(1024, serve(testing.prompt(40960, system))))
    fleet:advance(30)
    set_usage(0.3)
    local request = fleet:submit(testing.prompt(30000))
    assert.holds(request)
    fleet:advance(13)
    assert.is_nil(request.held)
  end)

  it("keeps none for a first turn, or for one that failed", function()
    serve(testing.prompt(1024, serve(testing.prompt(40960, system))), { ok = false })
    serve(testing.prompt(40960))
    set_usage(0.3)
    assert.is_nil(fleet:submit(testing.prompt(30000)).held)
  end)

  it("sends a request that has waited three minutes", function()
    fleet:load(1, { active_requests = 2, active_tokens = 99000 })
    local request = fleet:submit(testing.prompt(30000))
    fleet:advance(179)
    assert.holds(request)
    fleet:advance(2)
    assert.is_nil(request.held)
  end)

  it("holds nothing for an idle worker, or for one of unknown size", function()
    assert.is_nil(fleet:submit(testing.prompt(120000)).held)
    fleet = testing.fleet({ workers = 1 })
    set_usage(1)
    assert.is_nil(fleet:submit(testing.prompt(30000)).held)
  end)
end)
