-- What is kept of each request: the access log, GET /decisions, the metrics by model and the trace.

local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local openapi = require("tests.support.openapi")
local process = require("tests.support.process")

local TENANTS = [[return { accept = function(request)
  request.tenant = request.headers["x-tenant"]
  request.priority = tonumber(request.headers["x-priority"]) or 0
  if request.headers["x-refuse"] then return nil, request.headers["x-refuse"], { status = 429 } end
end }]]
local ONE_AT_A_TIME = "return { hold = function(worker) return worker.active_requests >= 1 end }"

local function lines_of(path, count)
  return process.wait_for(function()
    local lines = {}
    for line in (process.read_file(path) or ""):gmatch("([^\n]*)\n") do
      lines[#lines + 1] = http.decode(line)
    end
    return #lines >= count and lines
  end, ("%d lines in %s"):format(count, path))
end

local function assert_has(expected, actual)
  for name, value in pairs(expected) do
    assert.same(value, actual[name], name)
  end
end

describe("a request's record", function()
  local rig = Rig.new()
  local log

  after_each(function() rig:stop() end)

  local function serve(options, files)
    log = process.temp_dir() .. "/access.log"
    files = files or {}
    files["request.lua"] = TENANTS
    local policies = process.temp_dir(files)
    local flags = { "--access-log", log, "--policies", policies, unpack(options) }
    flags.config = options.config
    rig:serve(flags)
  end

  local function start(options, files)
    local engine = rig:engine()
    serve(options or {}, files)
    return engine
  end

  local function get(path)
    local reply = rig.router:request("GET", path)
    openapi.check("GET", path, nil, reply)
    return reply.json
  end

  it("is a line of the access log, with the figures of GET /decisions", function()
    local engine = start()
    local headers = { ["x-tenant"] = 'a"\\b', ["x-request-id"] = "order 17/é" }
    headers.authorization = "Bearer hush"
    local reply = rig:post(Rig.chat(Rig.words("hush", 40), { cache_salt = "hush" }), nil, headers)

    local line, decision = lines_of(log, 1)[1], get("/decisions/order%2017%2F%C3%A9")
    assert_has({
      id = reply.headers["x-kvroute-request-id"], client_id = "order 17/é", tenant = 'a"\\b',
      model = "m", path = Rig.CHAT, status = 200, result = "ok", worker = engine.url, tries = 1,
      prompt_tokens = reply.json.usage.prompt_tokens, output_tokens = 2, queue_s = 0,
    }, line)
    assert.matches("^%d+%-%d%d%-%d%dT%d%d:%d%d:%d%d%.%d%d%dZ$", line.time)
    assert.is_true(0 < line.ttft_s and line.ttft_s <= line.latency_s)
    for _, name in ipairs({ "id", "tenant", "worker", "ttft_s", "latency_s", "output_tokens" }) do
      assert.equal(line[name], decision[name], name)
    end
    assert.is_nil(process.read_file(log):find("hush"))
  end)

  it("exists for a request that no worker took, with the policy's whole reason", function()
    start()
    local reason = ("a long reason "):rep(12) .. "and its end"
    local refused = rig:post(Rig.chat("Hi"), nil, { ["x-refuse"] = reason })
    local unreadable = rig:post("hush")
    rig.router:proxy("POST", "/hush")

    local lines = lines_of(log, 3)
    assert_has({ status = 429, result = "refused", reason = reason, tries = 0 }, lines[1])
    assert_has({ status = 400, reason = "invalid_body", worker = http.null }, lines[2])
    assert_has({ status = 404, reason = "unknown_path" }, lines[3])
    assert_has({ refusal = reason, tries = {}, candidates = {} }, rig:decision(refused))
    assert.equal("invalid_body", rig:decision(unreadable).code)
    assert.equal(3, #get("/decisions?failed=true"))
    assert.is_nil(process.read_file(log):find("hush"))
  end)

  it("has every try, each with its own candidates", function()
    local failing, sound = rig:engine({ fail_status = 500 }), rig:engine()
    failing.spec = ",labels.first=yes"
    local score = "return { score = function(w) return w.labels.first and 1 or 0 end }"
    serve({}, { ["score.lua"] = score })

    local decision = get("/decisions/" .. rig:post(Rig.chat("Hi")).headers["x-kvroute-request-id"])
    local first, second = unpack(decision.tries)
    assert_has({ worker = failing.url, status = 500, outcome = "engine_error" }, first)
    assert_has({ worker = sound.url, status = 200, outcome = "ok" }, second)
    assert.same({ 2, 1 }, { #first.candidates, #decision.candidates })
    assert.is_true(first.ended_s <= second.started_s)
    assert_has({ worker = sound.url, tries = 2 }, lines_of(log, 1)[1])
    assert.same({}, get("/decisions?failed=true"))
  end)

  it("has both legs of a pair, as has the reply of /route", function()
    local prefiller, decoder = rig:engine({ nixl = true }), rig:engine({ nixl = true })
    prefiller.spec, decoder.spec = ",role=prefill", ",role=decode"
    serve({}, { ["score.lua"] = "return { split = function() return true end }" })

    local legs = {}
    for _, try in ipairs(rig:decision(rig:post(Rig.chat(Rig.words("a", 200)))).tries) do
      legs[try.phase] = { try.worker, try.outcome }
    end
    assert.same({ prefill = { prefiller.url, "ok" }, decode = { decoder.url, "ok" } }, legs)
    assert_has({ worker = decoder.url, prefill_worker = prefiller.url }, lines_of(log, 1)[1])

    local body = { model_name = "m", token_ids = { 1, 2, 3 }, reserve = true }
    local reply = rig.router:request("POST", "/route", body)
    openapi.check("POST", "/route", body, reply)
    assert.same({ decoder.url, prefiller.url }, { reply.json.url, reply.json.prefill.url })
    assert.equal(2, rig:load().active_requests)
    rig.router:call("DELETE", "/reservations/" .. reply.json.prefill.reservation_id)
    rig.router:call("DELETE", "/reservations/" .. reply.json.reservation_id)
  end)

  it("outlasts any number of newer ones, and shows its wait in the queue", function()
    local engine = start({ config = "{ kept_decisions = 2 }" }, { ["queue.lua"] = ONE_AT_A_TIME })
    engine:set({ hang = true })
    local running = rig:open(Rig.chat("Hi"), nil, { ["x-request-id"] = "running" })
    process.wait_for(function() return rig:load().active_requests == 1 end, "the first request")
    local held = rig:open(Rig.chat("Hi"), nil, { ["x-request-id"] = "held", ["x-tenant"] = "t" })
    process.wait_for(function() return get("/summary").longest_wait_s > 0.2 end, "the second")
    for _ = 1, 5 do
      rig:post("not JSON")
    end

    assert_has({ queued = true, result = http.null }, get("/decisions/held"))
    assert_has({ tenant = "t", queued = 1, active = 0 }, get("/summary").tenants[1])
    assert.equal(1, rig.router:metric("kvroute_model_queued_requests", 'model="m"'))
    assert.equal(1, rig.router:metric("kvroute_model_active_requests", 'model="m"'))
    assert.equal(4, #get("/decisions"))
    engine:set({ hang = false })
    assert.same({ 200, 200 }, { running:read().status, held:read().status })

    local lines = lines_of(log, 7)
    assert_has({ client_id = "running", worker = engine.url, queue_s = 0 }, lines[6])
    assert.is_true(lines[7].queue_s > 0.2 and lines[7].queue_s < lines[7].ttft_s)
    assert.equal(2, #get("/decisions?min_wait_ms=200"))
    assert.same({}, get("/decisions?min_wait_ms=1000000"))
    assert.near(lines[7].queue_s, rig.router:metric("kvroute_model_queue_wait_seconds_sum"), 1e-5)
  end)

  it("says that a client left", function()
    start():set({ hang = true })
    local connection = rig:open(Rig.chat("Hi"))
    process.wait_for(function() return rig:load().active_requests == 1 end, "the request")
    connection:close()

    assert_has({ result = "cancelled", status = http.null, tries = 1 }, lines_of(log, 1)[1])
  end)

  it("goes to a new file after SIGHUP, or to standard output", function()
    start()
    rig:post(Rig.chat("Hi"))
    lines_of(log, 1)
    assert(os.rename(log, log .. ".1"))
    rig.router:signal("HUP")
    process.wait_for(function() return process.read_file(log) end, "the new file")
    rig:post(Rig.chat("Hi"))
    assert.same({ 1, 1 }, { #lines_of(log .. ".1", 1), #lines_of(log, 1) })

    rig.router:stop()
    rig:serve({ config = '{ access_log = "-" }' })
    rig.router:route({ 1 })
    rig.router:wait_for_log('"path":"/route"')
    assert.equal("ok", http.decode(rig.router.process:stdout()).result)
  end)

  it("counts in the metrics of its model, under labels that clients cannot multiply", function()
    start()
    local reply = rig:post(Rig.chat("Hi", { max_tokens = 5 }))
    rig:post(Rig.chat("Hi", { stream = true }))
    for i = 1, 70 do
      rig:post(Rig.chat("Hi"), nil, { ["x-refuse"] = "reason" .. i })
      rig:post(Rig.chat("Hi", { model = "model" .. i }), nil, { ["x-refuse"] = "no" })
    end

    local function metric(name, ...)
      return rig.router:metric("kvroute_model_" .. name, ...)
    end
    assert.equal(2, metric("requests_total", 'model="m"', 'status="200"', 'result="ok"'))
    assert.equal(70, metric("requests_total", 'model="m"', 'status="429"', 'result="refused"'))
    assert.equal(70, metric("refusals_total", 'model="other"', 'reason="no"'))
    assert.equal(7, metric("refusals_total", 'model="m"', 'reason="other"'))
    assert.equal(2, metric("request_duration_seconds_count", 'model="m"'))
    assert.equal(1, metric("time_to_first_token_seconds_count", 'model="m"'))
    assert.equal(reply.json.usage.completion_tokens, metric("output_tokens_total"))
    assert.equal(1, metric("workers_up", 'model="m"'))
  end)

  it("keeps the totals of the 256 tenants that were seen last", function()
    start()
    for i = 1, 300 do
      local tenant = i % 50 == 0 and "steady" or i
      rig:post(Rig.chat("Hi"), nil, { ["x-tenant"] = tenant, ["x-refuse"] = "no" })
    end

    local requests = {}
    for _, tenant in ipairs(get("/summary").tenants) do
      requests[tenant.tenant] = tenant.refused
    end
    assert.equal(256, #get("/summary").tenants)
    assert.same({ 6, 1 }, { requests.steady, requests["299"], requests["1"] })
  end)

  it("is a line of the trace, with what the simulator fits its engine to", function()
    local path = process.temp_dir() .. "/trace.jsonl"
    start({ "--trace-out", path })
    local headers = { ["x-tenant"] = "t", ["x-priority"] = "3", ["x-session-id"] = "hush" }
    local fields = { stream = true, stream_options = { include_usage = true } }
    rig:post(Rig.chat("Hi"), nil, { ["x-refuse"] = "no" })
    local first = rig:post(Rig.chat(Rig.words("hush", 200)), nil, headers)
    rig:post(Rig.chat(Rig.words("hush", 200), fields), nil, headers)

    local cold, warm = unpack(lines_of(path, 2))
    assert_has({
      tenant = "t", priority = 3, model = "m", stream = false, output_length = 2, cached_tokens = 0,
      prompt_tokens = first.json.usage.prompt_tokens,
    }, cold)
    assert.is_nil(cold.ttft_ms)
    assert_has({ session = cold.session, worker = cold.worker, hash_ids = cold.hash_ids }, warm)
    assert.is_true(warm.cached_tokens > 100)
    assert.is_true(warm.queue_ms <= warm.ttft_ms and warm.ttft_ms <= warm.latency_ms)
    assert.is_nil(process.read_file(path):find("hush"))
  end)
end)
