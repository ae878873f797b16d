local events = require("tests.support.events")
local http = require("tests.support.http")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

local AWKWARD = 'a"b\\c\nd\27[0m'

describe("kvroute serve", function()
  after_each(scene.close)

  it("answers /health and /ready, and points a lost client the right way", function()
    local router = scene.router()

    assert.same(
      { 200, "" },
      { router:request("GET", "/health").status, router:request("GET", "/health").body }
    )
    assert.equal(200, router:request("HEAD", "/ready").status)
    assert.matches("did you mean /workers?", router:request("GET", "/worker").json.error, 1, true)
    assert.matches("--proxy", router:request("POST", "/v1/completions", "{}").json.error, 1, true)
  end)

  it("is not ready until its engines have answered", function()
    local engine = scene.engine()
    engine:freeze()
    local router = scene.router({ "--worker", engine.url })

    assert.matches("waiting for the engines", router:request("GET", "/ready").json.error)
    assert.equal("pending", router:worker(engine.url).status)
    engine:thaw()
    process.wait_for(function() return router:request("GET", "/ready").status == 200 end)
  end)

  it("says so when its port is taken", function()
    local address = "127.0.0.1:" .. scene.router().port
    local status, errors = scene.refusal({ "--listen", address })
    assert.equal(1, status)
    assert.matches(address, errors, 1, true)
  end)

  it("measures the loop's stalls", function()
    local source = "return { score = function(_, r) while r.session == 'spin' do end return 1 end }"
    local router = scene.router({ "--policies", process.temp_dir({ ["score.lua"] = source }) })
    scene.rank(router, 1)
    local function long_stalls()
      local count = router:metric("kvroute_loop_stall_seconds_count")
      return count - router:metric("kvroute_loop_stall_seconds_bucket", 'le="0.02"')
    end

    router:route({}, { session = "spin" }) -- until the policy's time limit, of 50 ms
    assert.is_true(router:metric("kvroute_loop_longest_stall_seconds") > 0.02)
    assert.is_true(long_stalls() >= 1)
  end)

  it("logs JSON lines on request, in which a name stays text", function()
    local router = scene.router({ "--log-format", "json" })
    local body =
      { instance_id = 1, model_name = "m", endpoint = "ipc://" .. process.temp_dir() .. "/s" }
    body.bind, body.topic = true, "known"
    router:register(body)
    scene.publisher({ connect = body.endpoint, topic = AWKWARD }):await_subscriber():send()
    router:wait_for_log("warning")
    router:stop()

    local seen = {}
    for line in router:log():gmatch("[^\n]+") do
      local entry = http.decode(line)
      assert.matches("^%d+%-%d+%-%d+T[%d:.]+Z$", entry.time)
      seen[entry.level] = entry.message
    end
    assert.matches(AWKWARD, seen.warning, 1, true)
    assert.equal("stopping", seen.info)
  end)
end)

describe("SIGTERM", function()
  after_each(scene.close)

  local function start_stream(...)
    local engine = scene.engine({ paused = true })
    local router = scene.router({ "--worker", engine.url, proxy = true, ... })
    process.wait_for(function() return router:worker(engine.url).state == "up" end)
    local client = assert(http.connect(router.proxy_port))
    client:send("POST", "/v1/completions", { model = "m", prompt = "a b", stream = true })
    process.wait_for(function() return engine:stats().running == 1 end)
    router:signal("TERM")
    router:wait_for_log("stopping once the streams end")
    return router, engine, client
  end

  it("lets a stream finish, and takes no new one", function()
    local router, engine, client = start_stream()
    assert.equal("shutting down", router:request("GET", "/ready").json.error)
    assert.is_nil((http.connect(router.proxy_port)))

    engine:set({ paused = false })
    local reply = client:read()
    assert.is_true(reply.complete)
    assert.matches("[DONE]", reply.body, 1, true)
    assert.equal(0, router:wait())
  end)

  it("cuts a stream at the deadline", function()
    local router, _, client = start_stream("--shutdown-timeout", "0.1")
    assert.equal(0, router:wait())
    assert.matches("--shutdown-timeout", router:log(), 1, true)
    assert.is_falsy((client:read() or {}).complete)
  end)

  it("cuts it at once when sent twice", function()
    local router = start_stream("--shutdown-timeout", "1000")
    router:signal("INT")
    assert.equal(0, router:wait())
  end)
end)

describe("GET /metrics", function()
  local router

  setup(function()
    local policy = process.temp_dir({
      ["gate.lua"] = ([[return { gate = function(event)
        return event.locality ~= "ODD", %q
      end }]]):format(AWKWARD),
    })
    local engine = scene.engine()
    router = scene.router({
      "--worker",
      engine.url,
      "--policies",
      policy,
      "--shadow",
      policy,
      proxy = true,
    })
    process.wait_for(function() return router:worker(engine.url).state == "up" end)
    local publisher, prompt = scene.rank(router, 1, { model_name = AWKWARD }), events.prompt(3)
    publisher:deliver(events.stored(prompt))
    publisher:restart()
    publisher:deliver(events.stored(prompt))
    publisher:lose()
    publisher:deliver(
      events.stored(prompt),
      events.stored(prompt:slice(1, 1), { medium = "CPU" }),
      events.stored(prompt, { medium = "FS" }),
      events.stored(prompt, { locality = "ODD" })
    )
    router:route({ 1 }, { model_name = AWKWARD })
    router:request("GET", "/nowhere")
    assert.equal(
      200,
      router:proxy("POST", "/v1/completions", { model = "m", prompt = "a", max_tokens = 1 }).status
    )
  end)
  teardown(scene.close)

  it("has the fixed series", function()
    assert.equal(4, router:metric("kvroute_events_total", 'outcome="applied"'))
    assert.equal(2, router:metric("kvroute_events_total", 'outcome="filtered"'))
    assert.equal(1, router:metric("kvroute_events_filtered_total", 'reason="unknown_medium"'))
    assert.equal(1, router:metric("kvroute_batches_missed_total"))
    assert.equal(1, router:metric("kvroute_engine_restarts_total"))
    assert.equal(3, router:metric("kvroute_index_blocks", 'tier="gpu"'))
    assert.equal(1, router:metric("kvroute_worker_blocks", 'worker="1"', 'tier="cpu"'))
    assert.equal(1, router:metric("kvroute_control_replies_total", 'route="other"', '"4xx"'))
    local text = router:request("GET", "/metrics").body
    assert.matches('kvroute_policy_errors_total{hook="score"} 0\n', text, 1, true)
    assert.matches('kvroute_policy_reloads_total{result="error"} 0\n', text, 1, true)
  end)

  it("gains no series from what clients send", function()
    local function count_after(word)
      router:request("GET", "/" .. word)
      router:request("GET", "/decisions/" .. word)
      router:request("POST", "/route", { model_name = word, token_ids = {} })
      router:route({ 1 }, { lora_name = word, cache_salt = word, session = word })
      router:proxy("POST", "/v1/completions", { model = word, prompt = word })
      router:proxy("POST", "/" .. word)
      router:request("GET", "/metrics")
      return select(2, router:request("GET", "/metrics").body:gsub("\n", ""))
    end
    assert.equal(count_after("one"), count_after("two"))
  end)

  it("is documented, family by family", function()
    local _, manuals = process.run({ "sh", "-c", "cat docs/*.md" })
    for family in router:request("GET", "/metrics").body:gmatch("# TYPE (%S+)") do
      assert(manuals:find(family:gsub("^kvroute_", "") .. "[`{]"), family)
    end
  end)

  local with_promtool = process.installed("promtool") and it or pending
  with_promtool("passes promtool, where that is installed", function()
    local path = process.temp_dir({ text = router:request("GET", "/metrics").body }) .. "/text"
    assert.same(
      { 0, "", "" },
      { process.run({ "promtool", "check", "metrics" }, { stdin = path }) }
    )
  end)
end)
