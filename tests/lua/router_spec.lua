local kvroute = require("kvroute")
local support = require("tests.support.policy")

local Policy, Router, raises = kvroute.Policy, kvroute.Router, support.raises

local PROMPT = { tokens = { 1, 2, 3, 4, 5 } }

local function stored(medium)
  return { type = "stored", hashes = { 1, 2 }, tokens = { 1, 2, 3, 4 }, block_size = 2,
    medium = medium }
end

describe("kvroute.router", function()
  support.capture_log(before_each, after_each)
  local router, first, second

  local function route(request)
    request = request or {}
    request.model, request.prompt = "m", PROMPT
    return router:route(request)
  end

  local function holders()
    local ids = {}
    for i, overlap in ipairs(assert(router:query({ model = "m", prompt = PROMPT }))) do
      ids[i] = overlap.instance_id
    end
    return ids
  end

  before_each(function()
    router = Router.new({ reservation_s = 60 })
    first = assert(router:add_worker({ instance_id = 1, model = "m" }))
    second = assert(router:add_worker({ instance_id = 2, model = "m", labels = { zone = "b" } }))
    assert(second:ingest(kvroute.codec.encode({ events = { stored() } })))
  end)

  it("answers queries and routes from the events", function()
    local tokens = { gpu = 4, cpu = 4, disk = 4, external = 4 }
    assert.same({ { instance_id = 2, dp_rank = 0, tokens = tokens } },
      router:query({ model = "m", prompt = PROMPT }))

    local decision = route()

    assert.equal(decision.candidates[2], decision.chosen)
    assert.same({ 4, { zone = "b" } }, { decision.chosen.gpu_tokens, decision.chosen.labels })
    assert.is_nil(decision.chosen.engine_waiting)
    assert.is_nil(decision.reservation_id)
    assert.equal(1, route({ among = { first } }).chosen.instance_id)
  end)

  it("gives verdicts, and admits a medium once it is mapped", function()
    local verdicts = first:apply({ events = { stored(), stored("FS"), stored("CPU") } })
    assert.same({ id = 0, tier = "gpu" }, verdicts[1])
    assert.equal("unknown_medium", verdicts[2].reason)
    assert.same({ id = 1, tier = "cpu" }, verdicts[3])

    assert(router:map_medium("FS", "disk"))

    assert.same({ { id = 2, tier = "disk" } }, first:apply({ events = { stored("FS") } }))
    assert.same({ unknown_medium = 1 }, router:stats().refusals)
    assert.is_nil((router:map_medium("GPU", "disk")))
  end)

  it("books, eases and releases load, once", function()
    local id = route({ reserve = true }).reservation_id
    assert.same({ active_requests = 1, active_tokens = 5, pending_prefill_tokens = 1 },
      second:info().load)

    assert(router:prefill_complete(id))
    assert.equal(0, second:info().load.pending_prefill_tokens)
    assert(router:finish(id, { ok = false }))

    assert.equal(0, second:info().load.active_requests)
    assert.same({ nil, "not found" }, { router:finish(id) })
  end)

  it("expires reservations as its options say", function()
    route({ reserve = true })

    repeat until not router:tick(61)

    assert.equal(1, router:stats().reservations_expired)
  end)

  it("returns nil and a message for what it expects to fail", function()
    assert.is_string(select(2, router:add_worker({ instance_id = 1, model = "m" })))
    assert.same({ nil, "not found" }, { router:route({ model = "other" }) })
    assert.is_nil((second:ingest("\193")))
    assert.same({}, holders())
    first:set_state("down")
    second:set_state("draining")
    assert.same({ nil, "no worker is up" }, { route() })
  end)

  it("saves a worker and restores it, hidden or not", function()
    local saved = assert(second:save())
    second:restart()

    assert(first:restore(saved))
    assert.same({ 1 }, holders())
    first:set_hidden(true)
    assert.same({}, holders())
    first:set_hidden(false)
    assert.is_string(select(2, first:restore(saved:sub(1, -2))))
    assert.same({}, holders())
  end)

  it("shows policies what its setters were told", function()
    first:set_capacity(500)
    first:set_outside_load({ active_requests = 3 })
    first:report({ waiting = 2 })
    first:set_eventless(true)
    second:empty()

    local seen = route().candidates

    assert.same({ 500, 3, 2, nil, 0 }, { seen[1].capacity_tokens, seen[1].active_requests,
      seen[1].engine_waiting, seen[1].engine_running, seen[2].gpu_tokens })
    assert.is_true(first:info().blind)
  end)

  it("swaps policies and keeps the index, and tries one in shadow", function()
    second:set_outside_load({ active_requests = 1 })
    router:set_policy(assert(Policy.load("library:least-requests")))
    assert.is_nil(router:shadow_info())
    router:set_shadow(assert(Policy.load(support.directory({
      ["score.lua"] = "return { score = function(worker) return worker.gpu_tokens end }",
    }))))

    assert.equal(1, route().chosen.instance_id)

    local stats = router:stats()
    assert.same({ 1, 4 }, { stats.shadow_disagreements, stats.shadow_cached_tokens })
    assert.is_true(router:shadow_info().defined.score)
    router:set_shadow(nil)
    assert.is_nil(router:shadow_info())
  end)

  it("raises on misuse", function()
    local stranger = Router.new():add_worker({ instance_id = 1, model = "m" })
    raises("belongs to another router", function() route({ among = { stranger } }) end)
    raises("belongs to another router", function() router:remove_worker(stranger) end)
    raises("expected a policy", function() router:set_policy("policies") end)
    raises("request has no field 'tokens'", function() route({ tokens = {} }) end)
    raises("request.reserve must be true or false", function() route({ reserve = 1 }) end)
    raises("state must be one of up, draining, down", function() first:set_state("off") end)
    raises("report has no field 'queue'", function() first:report({ queue = 1 }) end)
    raises("must be a string, not 1", function() first:set_labels({ zone = 1 }) end)

    router:remove_worker(first)

    raises("this worker is closed, removed", function() first:info() end)
    raises("this worker is closed, removed", function() route({ among = { first } }) end)
  end)
end)

describe("kvroute.policy", function()
  support.capture_log(before_each, after_each)

  it("names the library's policies when one is misspelt", function()
    local _, message = Policy.load("library:lmetrik")

    assert.matches("no policy named 'lmetrik'.* lmetric,", message)
  end)

  it("holds a policy to the limits in its options, with no watchdog", function()
    local directory = support.directory({
      ["score.lua"] = [[return { score = function(_, request)
        while request.session == "loop" do end
        return #("x"):rep(request.session == "hoard" and 2 ^ 22 or 1)
      end }]],
    })
    local router = Router.new()
    router:add_worker({ instance_id = 1, model = "m" })
    local limits = { time_limit_s = 0.002, memory_bytes = 2 ^ 21 }
    router:set_policy(assert(Policy.load(directory, limits)))

    for session, message in pairs({ loop = "time limit of 2 ms", hoard = "limit of 2 MiB" }) do
      assert.is_table(router:route({ model = "m", session = session }).chosen)
      assert.matches(message, router:policy_info().last_error)
    end
  end)

  it("refuses limits that make no sense", function()
    assert.matches("from 1 MiB", select(2, Policy.load(nil, { memory_bytes = 1 })))
    assert.matches("time limit", select(2, Policy.load(nil, { time_limit_s = -1 })))
    raises("options has no field 'timeout'", function() Policy.load(nil, { timeout = 1 }) end)
  end)
end)
