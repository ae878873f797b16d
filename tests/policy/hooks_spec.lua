local support = require("tests.support.policy")
local testing = require("kvroute.testing")

--- Lua source that logs the fields of a view on one line, in order.
local SHOW = [[
  local function show(view)
    local words = {}
    for name, value in pairs(view) do
      if type(value) ~= "table" and type(value) ~= "function" then
        words[#words + 1] = name .. "=" .. tostring(value)
      end
    end
    table.sort(words)
    kvroute.log(table.concat(words, " "))
  end
]]

describe("what hooks see", function()
  local log = support.capture_log(before_each, after_each)

  local function shown(number)
    local fields = {}
    for name, value in log[number]:gmatch("(%S+)=(%S+)") do
      fields[name] = tonumber(value) or value
    end
    return fields
  end

  it("is an event's fields, with nil for what is absent", function()
    local fleet = support.fleet({
      ["gate.lua"] = SHOW .. [[return { gate = function(event)
        show(event) return event.worker.name ~= "9" end }]],
    })
    local prompt = testing.prompt(48)

    fleet:store(2, prompt, { medium = "CPU_PINNED", locality = "LOCAL", ownership = "o",
      lora_name = "a", group_idx = 0, kind = "sliding_window", sliding_window = 32 })
    fleet:evict(2, prompt, { keep = 16 })

    assert.same({
      type = "stored", medium = "CPU_PINNED", tier = "cpu", locality = "LOCAL", ownership = "o",
      lora_name = "a", group_idx = 0, kind = "sliding_window", sliding_window = 32,
      block_size = 16, block_count = 3, worker = "worker",
    }, shown(1))
    assert.same({ type = "removed", medium = "GPU", tier = "gpu", block_count = 2,
      worker = "worker" }, shown(2))
    assert.matches("worker=worker 2/0", log[2])
  end)

  it("is a worker's match and state, and the request", function()
    local fleet = support.fleet({
      ["score.lua"] = SHOW .. [[return { pick = function(workers, request)
        show(workers[1]) show(request) show(request.headers) show(workers[1].labels) end,
        score = function() return 7 end }]],
    }, { workers = { { labels = { zone = "b" }, capacity_tokens = 999 } } })
    local prompt, identity = testing.prompt(100), { lora_name = "a", cache_salt = "s" }
    for tier, tokens in pairs({ gpu = 16, cpu = 48, disk = 64, external = 96 }) do
      fleet:store(1, prompt, { tier = tier, tokens = tokens, lora_name = "a", cache_salt = "s" })
    end
    fleet:load(1, { active_requests = 2, active_tokens = 30, pending_prefill_tokens = 20 })
    fleet:report(1, { running = 3, waiting = 4, kv_usage = 0.5 })
    fleet:advance(2)
    identity.max_tokens, identity.session, identity.headers = 5, "chat", { ["X-Tier"] = "gold" }

    fleet:route(prompt, identity)

    assert.same({
      instance_id = 1, name = 1, dp_rank = 0, key = "1/0", score = 7,
      gpu_tokens = 16, cpu_tokens = 32, disk_tokens = 16, external_tokens = 32, cached_tokens = 96,
      guessed_tokens = 0, credit_tokens = 16 + 24 + 4 + 8,
      active_requests = 2, active_tokens = 30, pending_prefill_tokens = 20,
      resident_tokens = 16, capacity_tokens = 999,
      engine_running = 3, engine_waiting = 4, engine_kv_usage = 0.5, engine_age_s = 2,
      engine_booked = 2, role = "both", condition = "healthy", failures = 0, has_adapter = "false",
      metrics = "worker.metrics",
    }, shown(1))
    assert.same({
      model = "model", lora_name = "a", cache_salt = "s", prompt_tokens = 100, common_tokens = 96,
      max_tokens = 5, session = "chat", time_s = 2, worker_count = 1, fleet_requests = 2,
      headers = "request.headers", dry_run = "true", has_tokens = "true", stream = "false", try = 1,
      priority = 0, tenant_requests = 0, tenant_tokens = 0, waited_s = 0, idle_credit_tokens = 0,
    }, shown(2))
    assert.same({ ["x-tier"] = "gold" }, shown(3))
    assert.same({ zone = "b" }, shown(4))
  end)

  it("is how a request ended", function()
    local fleet = support.fleet({
      ["score.lua"] = SHOW .. "return { finish = function(_, outcome) show(outcome) end }",
    })
    local prompt = testing.prompt(40)
    fleet:store(1, prompt)
    local decision = fleet:route(prompt, { reserve = true, session = "chat" })
    fleet:advance(1)
    fleet:prefill_complete(decision)
    fleet:advance(2)

    fleet:finish(decision, { cached_tokens = 16, output_tokens = 9 })

    assert.same({ ok = "true", prompt_tokens = 40, predicted_tokens = 32, cached_tokens = 16,
      output_tokens = 9, ttft_s = 1, latency_s = 3, session = "chat", time_s = 3, result = "ok" },
      shown(1))
  end)

  it("is a worker's exact name, and its labels as they are now", function()
    local fleet = support.fleet({
      ["score.lua"] = [[return { pick = function(workers)
        return nil, workers[1].key .. " " .. (workers[1].labels.zone or "none") end }]],
    }, { workers = 0 })
    local worker = fleet.router:add_worker({ instance_id = -1ULL, dp_rank = 3, model = "model" })

    assert.refuses("18446744073709551615/3 none", fleet:route({ 1 }))
    assert(worker:set_labels({ zone = "b" }))
    assert.refuses("18446744073709551615/3 b", fleet:route({ 1 }))
  end)

  it("is never a sample's name", function()
    local fleet = support.fleet({
      ["score.lua"] = "return { score = function(worker) return tonumber(worker.name) end }",
    }, { workers = 300 })

    for id, candidate in ipairs(fleet:route({ 1 }).candidates) do
      assert.equal(id, candidate.score)
    end
  end)

  it("is one value for each worker, wherever it is among the candidates", function()
    local fleet = support.fleet({
      ["score.lua"] = [[
        local finished = {}
        return {
          score = function(worker) return finished[worker] or 0 end,
          finish = function(worker) finished[worker] = (finished[worker] or 0) + 1 end,
        }]],
    }, { workers = 3 })
    local among = { fleet:worker(3) }
    local booked = fleet.router:route({ model = "model", among = among, reserve = true })
    fleet.router:finish(booked.reservation_id)

    assert.routes_to(3, fleet:route({ 1 }))
    fleet:worker(1):set_state("down")
    assert.routes_to(3, fleet:route({ 1 }))
  end)

  it("is a kept worker's present figures, or an error once it is no candidate", function()
    local fleet = support.fleet({
      ["score.lua"] = [[
        local kept
        return { score = function(worker, request)
          kept = request.session == "keep" and worker or kept
          return request.session == "read" and kept.active_requests or 0
        end }]],
    }, { workers = 3 })
    fleet:route({ 1 }, { session = "keep" })
    fleet:load(3, { active_requests = 5 })
    fleet:worker(1):set_state("down")

    assert.equal(5, fleet:route({ 1 }, { session = "read" }).candidates[1].score)
    fleet:worker(3):set_state("down")
    support.raises("score.lua:4: this worker was kept from an earlier call", function()
      fleet:route({ 1 }, { session = "read" })
    end)
  end)
end)

describe("what hooks decide", function()
  support.capture_log(before_each, after_each)

  it("is each event of a long batch by itself", function()
    local fleet = support.fleet({
      ["gate.lua"] = [[return { gate = function(event)
        if event.block_count == 0 then error("on this one") end
        return event.locality ~= "3", "three"
      end }]],
    })
    local events, reasons = {}, {}
    for i = 1, 1000 do
      local fails, unknown = i % 50 == 0, i % 7 == 0
      events[i] = { type = "removed", hashes = fails and {} or { i }, locality = tostring(i % 5),
        medium = unknown and "FS" or "GPU" }
      reasons[i] = unknown and "unknown_medium" or fails and "non_local_locality"
        or i % 5 == 3 and "three" or nil
    end

    local verdicts = assert(fleet:worker(1):apply({ events = events }))

    for i, verdict in ipairs(verdicts) do
      assert.equal(reasons[i], verdict.reason, "event " .. i)
    end
    assert.equal(18, fleet.router:policy_info().errors.gate)
  end)

  it("is which adapters and salts share cache", function()
    local fleet = support.fleet({
      ["key.lua"] = "return { key = function(s) return (s.cache_salt or ''):sub(1, 1) end }",
    })
    local prompt = testing.prompt(32)
    fleet:store(1, prompt, { cache_salt = "a1" })

    assert.equal(32, fleet:cached(1, prompt, { cache_salt = "a2", lora_name = "x" }))
    assert.equal(0, fleet:cached(1, prompt, { cache_salt = "b1" }))
  end)

  it("is how each group of a batch counts", function()
    local fleet = support.fleet({
      ["key.lua"] = [[local RULES = { [0] = "prefix", "state", "ignore", "window", "state" }
        return { group = function(event) return RULES[event.group_idx or 0] end }]],
    })
    local events = {}
    for group = 0, 4 do
      events[#events + 1] = { type = "removed", hashes = { 9 } }
      events[#events + 1] = { type = "stored", hashes = { 1 }, tokens = { 1, 2 }, block_size = 2,
        group_idx = group, sliding_window = 2 }
    end

    assert(fleet:worker(1):apply({ events = events }))

    local rules = {}
    for _, group in ipairs(fleet:worker(1):info().groups) do
      rules[group.group_idx] = group.rule
    end
    assert.same({ [0] = "prefix", "state", "ignore", "window", "state" }, rules)
  end)

  it("is what a tier is worth on each worker", function()
    local fleet = support.fleet({
      ["weight.lua"] = [[return { weight = function(tier, worker)
        return tier == "gpu" and 1 or worker.labels.link == "fast" and 0.5 or 0.125 end }]],
    }, { workers = { {}, { labels = { link = "fast" } } } })
    local prompt = testing.prompt(64)
    fleet:store(1, prompt, { tier = "cpu" })
    fleet:store(2, prompt, { tier = "cpu" })

    local candidates = fleet:route(prompt).candidates

    assert.same({ 8, 32 }, { candidates[1].credit_tokens, candidates[2].credit_tokens })
  end)

  it("is who is excluded, and ties are spread evenly among the rest", function()
    local fleet = support.fleet({
      ["score.lua"] = [[return { score = function(worker, request)
        if worker.instance_id ~= 2 and request.session ~= "nobody" then return -1 / 0 end end }]],
    }, { workers = 4 })

    local counts = fleet:spread({ 1 }, 600)

    assert.equal(0, counts[2])
    for _, id in ipairs({ 1, 3, 4 }) do
      assert.near(200, counts[id], 40)
    end
    assert.refuses("the policy excluded every worker", fleet:route({ 1 }, { session = "nobody" }))
  end)

  it("is the pick among those, from a list that it may sort and cut", function()
    local fleet = support.fleet({
      ["score.lua"] = [[return {
        score = function(worker) return worker.instance_id ~= 4 and worker.instance_id or nil end,
        pick = function(workers, request)
          if request.session == "best" then return nil end
          table.sort(workers, function(a, b) return a.score > b.score end)
          table.remove(workers, 1)
          return workers[1]
        end }]],
    }, { workers = 4 })

    assert.same({ 0, 5, 0, 0 }, fleet:spread({ 1 }, 5))
    assert.routes_to(3, fleet:route({ 1 }, { session = "best" }))
  end)
end)
