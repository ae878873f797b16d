local events = require("tests.support.events")
local http = require("tests.support.http")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

local stored, removed = events.stored, events.removed

local function tiers(router, prompt)
  local entry = router:query(prompt.tokens)["1"] or { gpu = 0, cpu = 0, disk = 0 }
  return { entry.gpu, entry.cpu, entry.disk }
end

describe("GET /workers", function()
  local router

  before_each(function() router = scene.router() end)
  after_each(scene.close)

  local function await_warning(id, reason)
    return process.wait_for(
      function() return scene.warning(router:listener(id), reason) end,
      reason
    )
  end

  it("shows what the events taught, which wins over what was registered", function()
    local publisher, prompt = scene.rank(router, 1, { block_size = 64 }), events.prompt(3)
    local before = router:listener(1)
    assert.same({ http.null, http.null }, { before.last_seq, before.last_event_age_s })
    assert.equal(64, router:worker(1).block_size)

    local window = { kv_cache_spec_kind = "sliding_window", kv_cache_spec_sliding_window = 8 }
    window.group_idx = 1
    publisher:deliver(stored(prompt), stored(prompt, window), stored(prompt, { medium = "FS" }))

    local listener = router:listener(1)
    assert.equal(4, router:worker(1).block_size)
    assert.same({ true, 0, "exact" }, { listener.connected, listener.last_seq, listener.routing })
    assert.is_number(listener.last_event_age_s)
    assert.same({ gpu = 6, cpu = 0, disk = 0, external = 0 }, listener.blocks)
    assert.same({ 2, 1 }, { listener.events.applied, listener.events.filtered })
    assert.same({ unknown_medium = 1 }, listener.refused)
    assert.same(
      {
        group_idx = 1,
        kind = "sliding_window",
        rule = "window",
        block_size = 4,
        sliding_window = 8,
      },
      listener.groups[2]
    )
    assert.matches("--medium", scene.warning(listener, "unknown_medium"), 1, true)
  end)

  it("filters by model and routing group, with escapes decoded", function()
    scene.rank(router, 1, { model_name = "org/a b" })
    scene.rank(router, 2, { model_name = "org/a b", routing_group = "blue" })
    scene.rank(router, 3)

    assert.equal(2, #router:call("GET", "/workers?model_name=org%2Fa+b"))
    assert.equal(2, router:call("GET", "/workers?x&routing_group=blu%65")[1].instance_id)
    assert.same({}, router:call("GET", "/workers?model_name=%zz%"))
  end)

  it("warns of a silent worker and of an absent one, until that changes", function()
    local silent, absent = scene.rank(router, 1), scene.rank(router, 2)
    absent:close()

    assert.matches("enable_kv_cache_events", await_warning(1, "silent"))
    assert.matches("check the address", await_warning(2, "not_connected"))
    router:wait_for_log("worker 1 rank 0: it has published nothing")
    assert.equal(1, router:metric("kvroute_worker_warnings", '"silent"'))

    silent:deliver(stored(events.prompt()))
    absent:open()
    assert.same({}, router:listener(1).warnings)
    process.wait_for(function() return router:listener(2).connected end)
    assert.is_nil(scene.warning(router:listener(2), "not_connected"))
  end)

  it("warns of orphans, refusals, bad messages and lost batches", function()
    scene.rank(router, 1):deliver(stored(events.prompt():slice(2)))
    scene.rank(router, 2):deliver(stored(events.prompt(), { locality = "REMOTE" }))
    router:settle(3, scene.rank(router, 3):send_payload("\xc1"))
    local lossy = scene.rank(router, 4)
    lossy:deliver(stored(events.prompt()))
    lossy:lose(events.CLEARED)
    lossy:deliver(stored(events.prompt()))

    assert.matches("replay_endpoint", await_warning(1, "orphans"))
    assert.matches("gate.lua", await_warning(2, "all_refused"))
    assert.matches("kvroute tap", await_warning(3, "bad_messages"))
    assert.matches("replay_endpoint", await_warning(4, "missed_batches"))
    router:wait_for_log("worker 1 rank 0: most of its stores")
  end)

  it("says that an engine without events is guessed", function()
    local engine = scene.engine({ events = false })
    router:register({ instance_id = 1, url = engine.url })

    assert.matches("--kv-events-config", await_warning(1, "no_events"), 1, true)
    assert.same({ "guessed", {} }, { router:listener(1).routing, router:worker(1).endpoints })
  end)

  it("gives no credit to an engine that has gone, until it proves to be the same", function()
    local publisher, prompt = scene.rank(router, 1), events.prompt()
    publisher:deliver(stored(prompt))

    publisher:close()
    process.wait_for(function() return not router:listener(1).trusted end)
    assert.same({ 0, 0, 0 }, tiers(router, prompt))
    publisher:open()
    publisher:await_subscriber()
    assert.matches("replay_endpoint", await_warning(1, "unproven"))
    publisher:deliver(stored(events.prompt()))
    assert.same({ 8, 8, 8 }, tiers(router, prompt))
  end)
end)

describe("the settings of a registration", function()
  after_each(scene.close)

  local function play(settings, ...)
    local router = scene.router()
    scene.rank(router, 1, settings):deliver(...)
    return router
  end

  it("count copies as a set", function()
    local prompt = events.prompt()
    local history = { stored(prompt), stored(prompt), removed(prompt) }
    assert.same({ 8, 8, 8 }, tiers(play({ copies = "count" }, unpack(history)), prompt))
    assert.same({ 0, 0, 0 }, tiers(play({ copies = "set" }, unpack(history)), prompt))
  end)

  it("let a clear spare the host tier", function()
    local prompt = events.prompt()
    local history = { stored(prompt), stored(prompt, { medium = "CPU" }), events.CLEARED }
    assert.same({ 0, 8, 8 }, tiers(play({ clear = "gpu" }, unpack(history)), prompt))
  end)

  it("take the last block from a hit under lookahead", function()
    local prompt = events.prompt(3)
    assert.same({ 8, 8, 8 }, tiers(play({ lookahead = true }, stored(prompt)), prompt))
  end)

  it("give the size of chunks that have no tokens", function()
    local prompt = events.prompt(2)
    local chunk = stored(prompt:slice(2), { medium = "CPU", token_ids = {}, block_size = 0 })
    local router = play({ offload_chunk_tokens = 8 }, stored(prompt), chunk, removed(prompt))
    assert.same({ 0, 8, 8 }, tiers(router, prompt))
  end)

  it("expire a tier, over the daemon's default for it", function()
    local router = scene.router({ "--expiry", "cpu=0.1", "disk=0.1", "--medium", "FS=disk" })
    local prompt = events.prompt(3)
    scene.rank(router, 1, { expiry_s = { cpu = 1000 } }):deliver(
      stored(prompt:slice(1, 1)),
      stored(prompt:slice(2, 2), { medium = "CPU" }),
      stored(prompt:slice(3, 3), { medium = "FS" })
    )

    assert.equal(3, router:listener(1).events.applied)
    process.wait_for(function() return tiers(router, prompt)[3] == 8 end, "the expiry")
    assert.same({ 4, 8, 8 }, tiers(router, prompt))
  end)

  it("count a medium only where it is mapped", function()
    local router, prompt = scene.router({ "--medium", "FS=disk" }), events.prompt(3)
    scene.rank(router, 1):deliver(
      stored(prompt:slice(1, 1)),
      stored(prompt:slice(2, 2), { medium = "FS" }),
      stored(prompt:slice(3, 3), { medium = "fs" })
    )
    assert.same({ 4, 4, 8 }, tiers(router, prompt))
  end)
end)
