-- request.lua, refusals, buckets, and the pairing of `start` with `finish`.

local Policy = require("kvroute.policy")
local support = require("tests.support.policy")
local testing = require("kvroute.testing")

local PROMPT = testing.prompt(64)

local function accepting(body, options)
  return support.fleet({ ["request.lua"] = "return { accept = function(request) " .. body
    .. " end }" }, options)
end

local function load(files)
  return Policy.load(support.directory(files))
end

--- Counts every call of the hooks that keep books.
local BOOKS = {
  ["request.lua"] = [[return {
    accept = function(request) request.state.name = "named" kvroute.count("accept") end,
    done = function(request, outcome)
      assert(outcome.state == request.state)
      kvroute.count("done " .. outcome.result .. " " .. tostring(request.state.name))
    end }]],
  ["score.lua"] = [[return {
    start = function(worker, request)
      kvroute.count("start " .. worker.name .. " try " .. request.try)
    end,
    finish = function(worker, outcome)
      kvroute.count(("finish %s %s %d"):format(worker.name, outcome.result, outcome.status or 0))
    end }]],
}

local function placed(fleet, prompt)
  local job = assert(fleet.router:begin({ model = "model" }))
  assert(job:set_prompt(prompt or { model = "model", prompt = { tokens = PROMPT } }))
  return job, assert(job:place())
end

describe("accept", function()
  local log = support.capture_log(before_each, after_each)

  it("sets five fields, and reads back what it set", function()
    local fleet = accepting([[
      request.model, request.tenant, request.priority = "other", "t\0x", 2.5
      request.cache_salt, request.session = request.tenant .. request.priority, nil
    ]], { workers = { {}, { model = "other" } } })

    local request = fleet:submit(PROMPT, { session = "s", cache_salt = "theirs" })

    assert.routes_to(2, request)
    assert.same({ model = "other", tenant = "t\0x", priority = 2.5, cache_salt = "t\0x2.5",
      model_changed = true, salt_changed = true, held = false, waited_s = 0 }, request.job:info())
  end)

  it("reads scalars of the body, and nil for all else", function()
    local fleet = accepting([[
      local values = {}
      for path in ("a.text a.number off a a.none a.text.deeper"):gmatch("%S+") do
        values[#values + 1] = tostring(request:field(path))
      end
      return nil, ("%s %s %s"):format(table.concat(values, " "), request.path, request.stream)
    ]])

    local body = { a = { text = "x", number = 1.5 }, off = false }
    assert.refuses("x 1.5 false nil nil nil /v1/messages true",
      fleet:submit(PROMPT, { body = body, path = "/v1/messages", stream = true }))
  end)

  it("sees the load of the tenant that it has just named", function()
    local fleet = accepting([[request.tenant = request.headers.tenant
      if request.tenant_requests >= 1 then return nil, "served " .. request.tenant_tokens end]])
    local from_a = { headers = { tenant = "a" } }

    local first = fleet:submit(PROMPT, from_a)
    assert.refuses("served 64", fleet:submit(PROMPT, from_a))
    assert.is_nil(fleet:submit(PROMPT, { headers = { tenant = "b" } }).refusal)

    fleet:finish(first, { output_tokens = 16 })
    fleet:advance(30)
    assert.is_nil(fleet:submit(PROMPT, from_a).refusal)
    assert.refuses("served 104", fleet:submit(PROMPT, from_a))
  end)

  it("refuses with 503 when it fails, however often, and goes on serving others", function()
    for _, failure in ipairs({ "error('no')", "while true do end", "return 1" }) do
      local fleet = accepting("if request.tenant == 'odd' then " .. failure .. " end")
      for _ = 1, 5 do
        assert.same({ nil, "policy_error", { status = 503 } },
          { fleet.router:begin({ tenant = "odd" }) })
      end
      assert.truthy(fleet.router:begin({ tenant = "even" }))
      assert.equal(5, fleet.router:stats().policy_errors.accept)
    end
    support.has("accept failed, so the request was refused", log[1])
  end)
end)

describe("a refusal", function()
  it("has the status and the wait that `accept`, `pick` or `hold` gave, or else 503", function()
    for hook, file in pairs({ accept = "request.lua", pick = "score.lua", hold = "queue.lua" }) do
      local fleet = support.fleet({ [file] = ([[return { %s = function(first, request)
        local full = (request or first).tenant and { status = 429, retry_after_s = 1.5 } or nil
        return nil, "no", full end }]]):format(hook) })

      local full, bare = fleet:submit(PROMPT, { tenant = "a" }), fleet:submit(PROMPT)

      assert.same({ "no", 429, 1.5 }, { full.refusal, full.status, full.retry_after_s })
      assert.same({ "no", 503 }, { bare.refusal, bare.status, bare.retry_after_s })
    end
  end)
end)

describe("a policy does not load", function()
  local FILES = { accept = "request.lua", done = "request.lua", hold = "queue.lua",
    order = "queue.lua", split = "score.lua", start = "score.lua" }
  for _, case in ipairs({
    { "accept", "return true", "accept must return nothing" },
    { "accept", "return false", "accept must return nothing" },
    { "accept", "return nil, 'x', 429", "third value must be like" },
    { "accept", "return nil, 'x', { status = 200 }", "from 400 to 599, not 200" },
    { "accept", "return nil, 'x', { retry_after = 1 }", "did you mean 'retry_after_s'?" },
    { "accept", "return nil, 'x', { retry_after_s = -1 }", "from 0 up, not -1" },
    { "accept", "if not kvroute.take('', 1, 1, 1) then return 429 end", "it returned 429" },
    { "accept", "kvroute.take(a.tenant, 1, 1, 1)", "a string as its key, not nil" },
    { "accept", "kvroute.take('', 1, 1)", "a finite burst" },
    { "accept", "a.model = nil", "request.model must be a string" },
    { "accept", "a.priority = '1'", "must be a finite number, not a string" },
    { "accept", "a.priority = 0 / 0", "must be a finite number, not NaN" },
    { "accept", "a.tenant = ('x'):rep(5000)", "at most 4096 bytes" },
    { "accept", "a.stream = true", "accept may set model" },
    { "accept", "local _ = a.prompt_tokens + 1", "a nil value" },
    { "done", "a.tenant = 'x'", "read-only outside accept" },
    { "done", "local _ = b.output_tokens + 1", "a nil value" },
    { "hold", "return a.active_requests", "hold must return true, false" },
    { "hold", "if b.waited_s > 60 then return false, 'late' end", "it returned false, a string" },
    { "order", "return a.tenant", "order must return a number" },
    { "split", "return 1", "split must return true or false" },
    { "start", "local _ = b.tries", "request has no field 'tries'" },
  }) do
    local hook, body, message = unpack(case)
    it(("if %s does `%s`"):format(hook, body), function()
      local text = ("return { %s = function(a, b) %s end }"):format(hook, body)
      local _, failure = load({ [FILES[hook]] = text })

      support.has(FILES[hook] .. ":1: ", failure)
      support.has(message, failure)
    end)
  end

  it("if a hook's name is misspelt", function()
    support.has("did you mean 'accept'?",
      select(2, load({ ["request.lua"] = "return { acept = function() end }" })))
  end)

  it("unless its hooks only count on what `accept` demands", function()
    assert(load({
      ["request.lua"] = "return {accept = function(r) return nil, not r.tenant and 'x' or nil end}",
      ["queue.lua"] = "return { order = function(r) return #r.tenant end }",
    }))
  end)
end)

describe("a policy from before request.lua and queue.lua", function()
  local log = support.capture_log(before_each, after_each)

  it("keeps its helper modules of those names, whatever they hold", function()
    local fleet = support.fleet({
      ["queue.lua"] = "return { order = function() return 'up' end, push = function() end }",
      ["request.lua"] = "return function() return 1 end",
      ["score.lua"] = [[local queue = require("queue")
        return { start = 5, hold = "data", score = function(worker)
          return require "request"() * (queue.order() == "up" and worker.instance_id or 0) end }]],
    })

    assert.routes_to(2, fleet:submit(PROMPT))
    assert.is_false(fleet.router:policy_info().defined.order)
    support.has("queue.lua:1: 'order' is not run as a hook", log[1])
  end)

  it("keeps a spare module of that name, with a warning", function()
    assert(load({ ["queue.lua"] = "return { push = function() end }" }))

    support.has("queue.lua:1: it is ignored, since it defines neither hold nor order", log[1])
  end)

  it("is told of a file that is nearly request.lua", function()
    assert(load({ ["requests.lua"] = "return { accept = function() end }" }))

    support.has("did you mean request.lua?", log[1])
  end)
end)

describe("a token bucket", function()
  local FILES = { ["request.lua"] = [[return { accept = function(request)
    local ok, wait_s = kvroute.take("key", request.max_tokens or 1, 0.5, 2)
    if not ok then return nil, "wait " .. wait_s, { retry_after_s = wait_s } end end }]] }

  local function draw(fleet, config)
    return select(2, fleet.router:begin(config or {})) or "ok"
  end

  it("starts full, refills up to its burst, and takes nothing when it refuses", function()
    local fleet = support.fleet(FILES)
    assert.same({ "ok", "wait 2", "ok", "wait 2" },
      { draw(fleet), draw(fleet, { max_tokens = 2 }), draw(fleet), draw(fleet) })

    fleet:advance(100)

    assert.same({ "ok", "wait 2" }, { draw(fleet, { max_tokens = 2 }), draw(fleet) })
  end)

  it("names no time for more than it can ever hold", function()
    assert.same({ nil, "wait inf", { status = 503 } },
      { support.fleet(FILES).router:begin({ max_tokens = 3 }) })
  end)

  it("outlives an edit", function()
    local fleet = support.fleet(FILES)
    draw(fleet, { max_tokens = 2 })

    fleet.router:set_policy(assert(load(FILES)))

    assert.equal("wait 2", draw(fleet))
  end)

  it("is read, and not drawn on, by dry runs and the shadow", function()
    local fleet = support.fleet(FILES)
    fleet.router:set_shadow(assert(load(FILES)))
    for _ = 1, 5 do
      assert.equal("ok", draw(fleet, { dry_run = true }))
    end

    assert.same({ "ok", "ok", "wait 2" },
      { draw(fleet), draw(fleet), draw(fleet, { dry_run = true }) })
    assert.same({ ["wait 2"] = 1 }, fleet.router:job_stats().shadow_refusals)
  end)
end)

describe("a policy's books", function()
  local fleet
  before_each(function()
    fleet = support.fleet(BOOKS)
    fleet:store(1, PROMPT)
  end)

  it("have one accept and one done for a request, and a start and a finish for each try", function()
    local request = fleet:submit(PROMPT)
    fleet:retry(request)
    fleet:finish(request)

    assert.same({ accept = 1, ["start 1 try 1"] = 1, ["finish 1 engine_error 500"] = 1,
      ["start 2 try 2"] = 1, ["finish 2 ok 200"] = 1, ["done ok named"] = 1 }, fleet:counters())
  end)

  it("have nothing of a try that was never sent", function()
    local job = placed(fleet)

    job:close({ result = "cancelled" })

    assert.same({ accept = 1, ["done cancelled named"] = 1 }, fleet:counters())
    assert.equal(0, fleet:worker(1):info().load.active_requests)
  end)

  it("are closed for a try whose worker is removed", function()
    local request = fleet:submit(PROMPT)

    fleet.router:remove_worker(fleet:worker(1))
    fleet:finish(request)

    assert.same({ accept = 1, ["start 1 try 1"] = 1, ["finish 1 cancelled 0"] = 1,
      ["done ok named"] = 1 }, fleet:counters())
  end)

  it("follow a try that is moved, as its load does", function()
    local request = fleet:submit(PROMPT)

    assert(fleet.router:move(request.reservation_id, fleet:worker(2)))

    assert.equal(0, fleet:worker(1):info().load.active_requests)
    assert.same({ active_requests = 1, active_tokens = 64, pending_prefill_tokens = 64 },
      fleet:worker(2):info().load)
    fleet:finish(request)
    assert.same({ accept = 1, ["start 1 try 1"] = 1, ["finish 1 cancelled 0"] = 1,
      ["start 2 try 1"] = 1, ["finish 2 ok 200"] = 1, ["done ok named"] = 1 }, fleet:counters())
  end)

  it("have only what began under that version of the policy", function()
    local request = fleet:submit(PROMPT)
    fleet.router:set_policy(assert(load(BOOKS)))

    fleet:retry(request)
    fleet:finish(request)

    assert.same({ ["start 2 try 2"] = 1, ["finish 2 ok 200"] = 1 }, fleet:counters())
  end)

  it("are kept for the shadow too, even of a request that the live policy refuses", function()
    fleet = accepting("if request.tenant then return nil, 'no' end", { workers = 1 })
    fleet.router:set_shadow(assert(load(BOOKS)))

    fleet:finish(fleet:submit(PROMPT))
    fleet:submit(PROMPT, { tenant = "a" })

    assert.same({ accept = 2, ["start 1 try 1"] = 1, ["finish 1 ok 200"] = 1, ["done ok named"] = 1,
      ["done refused named"] = 1 }, fleet.router:shadow_info().counters)
  end)

  it("give no request another's state", function()
    fleet = accepting("if next(request.state) then return nil, 'used' end request.state.x = 1")
    for _ = 1, 3 do
      local first, second = fleet:submit(PROMPT), fleet:submit(PROMPT)
      assert.same({}, { first.refusal, second.refusal })
      fleet:finish(first)
    end
  end)
end)

describe("a shadow", function()
  it("has its refusals and holds counted apart, and its edits kept to itself", function()
    local fleet = testing.fleet({ policy = false, workers = 1 })
    fleet.router:set_shadow(assert(load({
      ["request.lua"] = [[return { accept = function(request)
        request.model, request.tenant = "other", "own"
        if request.stream and request.session == "x" then return nil, "streams" end end }]],
      ["queue.lua"] = "return { hold = function(_, request) return request.tenant == 'own' end }",
    })))

    for _, stream in ipairs({ true, false }) do
      local request = fleet:submit(PROMPT, { stream = stream, session = "x" })
      assert.routes_to(1, request)
      assert.is_nil(request.tenant)
    end

    local stats = fleet.router:job_stats()
    assert.same({ { streams = 1 }, 1, 0 },
      { stats.shadow_refusals, stats.shadow_holds, stats.holds })
    assert.equal(0, fleet.router:stats().refused_decisions)
  end)
end)

describe("a job", function()
  it("is matched on workers of several models, and leaves a guess under the right one", function()
    local fleet = testing.fleet({ policy = false, workers = { {}, { model = "v2" }, {} } })
    fleet:store(2, PROMPT, { tokens = 48 })
    fleet:store(3, PROMPT, { tokens = 16 })
    local function place()
      local job = assert(fleet.router:begin({ targets = function()
        return { { worker = fleet:worker(2) }, { worker = fleet:worker(1) },
          { worker = fleet:worker(3) } }
      end }))
      job:set_prompt({ model = "model", prompt = { tokens = PROMPT } })
      return assert(job:place())
    end

    local first, second = place(), place()

    assert.equal(2, first.chosen.instance_id)
    local matches = {}
    for i, candidate in ipairs(second.candidates) do
      matches[i] = { candidate.cached_tokens, candidate.guessed_tokens }
    end
    assert.same({ { 48, 16 }, { 0, 0 }, { 16, 0 } }, matches)
  end)

  it("books a list of prompts whole", function()
    local fleet = testing.fleet({ policy = false, workers = 1 })
    fleet:store(1, PROMPT)

    local job = placed(fleet,
      { model = "model", prompt = { tokens = PROMPT }, other_tokens = 100, sequences = 6 })

    assert.same({ active_requests = 6, active_tokens = 164, pending_prefill_tokens = 100 },
      fleet:worker(1):info().load)
    job:close()
    assert.same({ active_requests = 0, active_tokens = 0, pending_prefill_tokens = 0 },
      fleet:worker(1):info().load)
  end)

  it("goes to a resting worker only when it has no other", function()
    local fleet = testing.fleet({ policy = false })
    fleet:store(1, PROMPT)
    fleet:worker(1):set_condition("resting", 5)
    assert.routes_to(2, fleet:route(PROMPT))

    fleet:worker(2):set_condition("unresponsive")

    assert.routes_to(1, fleet:route(PROMPT))
  end)

  it("books each leg of a pair apart, and tells hooks the phase", function()
    local fleet = support.fleet({ ["score.lua"] = [[return {
      split = function(decoder, request) return decoder.cached_tokens < request.prompt_tokens end,
      start = function(worker, request)
        kvroute.count(worker.role .. " starts " .. (request.phase or "")) end,
      finish = function(worker, outcome)
        kvroute.count(worker.role .. " ends " .. (outcome.phase or "")) end,
    }]] }, { workers = { { role = "prefill" }, { role = "decode" } } })

    local request = fleet:submit(PROMPT)

    assert.same({ 1, 2 }, { request.prefill_id, request.instance_id })
    assert.equal(64, fleet:worker(1):info().load.pending_prefill_tokens)
    assert.same({ active_requests = 1, active_tokens = 64, pending_prefill_tokens = 0 },
      fleet:worker(2):info().load)
    fleet:prefill_complete(request)
    assert.same({ ["prefill starts prefill"] = 1, ["decode starts decode"] = 1,
      ["prefill ends prefill"] = 1 }, fleet:counters())
    fleet:store(2, PROMPT)
    assert.is_nil(fleet:submit(PROMPT).prefill_id)
  end)
end)

describe("an engine's figures", function()
  local function showing(expression)
    return support.fleet({ ["score.lua"] = ([[return { pick = function(workers, request)
      local worker = workers[1]
      if request.dry_run then return nil, tostring(%s) end end }]]):format(expression) },
      { workers = { { max_model_len = 4096 } } })
  end

  it("come with the load that was booked while they were read", function()
    local fleet = showing("worker.engine_booked")
    assert.refuses("nil", fleet:route(PROMPT))
    fleet:load(1, { active_requests = 2 })
    fleet:finish(fleet:submit(PROMPT)) -- it ends while the poll is in flight
    fleet:load(1, {})

    fleet:report(1, { waiting = 3 })
    assert.refuses("3", fleet:route(PROMPT))

    fleet:report(1, { waiting = 3 })
    assert.refuses("0", fleet:route(PROMPT))
  end)

  it("do not make the default take its own finished request for another client's", function()
    local fleet, prompt = testing.fleet({ policy = false }), testing.prompt(256)
    fleet:store(1, prompt, { tokens = 128 })
    fleet:finish(fleet:submit(prompt))
    fleet:report(1, { running = 0, waiting = 1 })

    assert.routes_to(1, fleet:route(testing.prompt(8192, prompt)))
  end)

  it("include named series, until they are stale", function()
    local fleet = showing("(worker.metrics['a:b'] or -1) + (worker.max_model_len or 0)")
    fleet:report(1, { metrics = { ["a:b"] = 4, other = 9 } })
    assert.refuses("4100", fleet:route(PROMPT))

    fleet:advance(6)

    assert.refuses("4095", fleet:route(PROMPT))
  end)
end)
