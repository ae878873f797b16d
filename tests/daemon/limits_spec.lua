local events = require("tests.support.events")
local http = require("tests.support.http")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

local function configured(settings, options)
  options = options or {}
  options[#options + 1] = "--config"
  options[#options + 1] = process.temp_dir({ c = "return { " .. settings .. " }" }) .. "/c"
  return scene.router(options)
end

local function refusals(router, reason)
  return router:metric("kvroute_http_refusals_total", '"control"', reason)
end

describe("the control port's limits", function()
  after_each(scene.close)

  it("let a prompt of a million tokens be stored, matched and routed, in capped memory", function()
    local router, prompt =
      scene.router({ prefix = scene.memory_cap(1024) }), events.prompt(1000, 1000)
    scene.rank(router, 1)
    scene.rank(router, 2):deliver(events.stored(prompt))
    local body = '{"model_name":"m","token_ids":[' .. table.concat(prompt.tokens, ",") .. "]}"

    assert.equal(1e6, router:call("POST", "/query", body).instances["2"].gpu)
    local choice = router:call("POST", "/route", body)
    assert.same({ 2, 1e6 }, { choice.instance_id, choice.cached_tokens })
  end)

  it("refuse a prompt past the limit, in capped memory", function()
    local router = scene.router({ prefix = scene.memory_cap(1024) })
    local body = '{"model_name":"m","token_ids":[' .. ("1,"):rep(2 ^ 24) .. "1]}"

    local reply = router:request("POST", "/query", body)
    assert.equal(413, reply.status)
    assert.matches("token_ids.*16777216", reply.json.error)
  end)

  it("refuse a body by its stated length, before it is sent", function()
    local router = scene.router()
    local reply = router:request("POST", "/query", "", { ["content-length"] = 128 * 2 ^ 20 + 1 })

    assert.equal(413, reply.status)
    assert.matches("134217728 bytes", reply.json.error)
    assert.equal(1, refusals(router, "body_too_large"))
  end)

  it("take max_body_mb to the byte", function()
    local router = configured("max_body_mb = 1")
    assert.equal(400, router:request("POST", "/query", (" "):rep(2 ^ 20)).status)
    assert.equal(413, router:request("POST", "/query", (" "):rep(2 ^ 20 + 1)).status)
  end)

  it("refuse headers that are too long or too many", function()
    local router, many = scene.router(), {}
    for i = 1, 1000 do
      many["h" .. i] = "x"
    end
    for _, headers in ipairs({ many, { long = ("x"):rep(2 ^ 20) } }) do
      assert.equal(431, http.request(router.port, "GET", "/workers", nil, headers).status)
    end
    assert.equal(2, refusals(router, "head_too_large"))
  end)

  it("refuse a connection past max_connections, and serve the others", function()
    local router = configured("max_connections = 2")
    local first, second = scene.connection(router), scene.connection(router)

    local reply = scene.connection(router):read()
    assert.equal(503, reply.status)
    assert.matches("connections", reply.json.error)
    assert.equal(200, first:request("GET", "/health").status)
    assert.matches('reason="too_many_connections"} 1\n', second:request("GET", "/metrics").body)
  end)

  it("drop an idle client", function()
    local router = configured("idle_s = 0.05")
    assert.same({ nil, "closed" }, { scene.connection(router):read() })
  end)

  it("time out a request that stops halfway", function()
    local router = configured("slow_s = 0.5")
    local head, body = scene.connection(router), scene.connection(router)
    head.socket:send("POST /query HTTP/1.1\r\nContent-Le")
    body:send("POST", "/query", "{", { ["content-length"] = 100 })

    assert.same({ 408, 408 }, { head:read().status, body:read().status })
    assert.equal(2, refusals(router, "slow_request"))
  end)

  it("drop a client that does not read", function()
    local router = configured("slow_s = 0.5")
    scene.connection(router).socket:send(("GET / HTTP/1.1\r\n\r\n"):rep(3000))
    process.wait_for(function() return refusals(router, "slow_reader") == 1 end, "the drop")
  end)

  it("refuse a worker past the limit, until one leaves", function()
    local router = scene.router({ "--config", scene.fleet_file(16384) })
    local newcomer = { instance_id = 0, model_name = "m", endpoint = scene.publisher().endpoint }

    for _, id in ipairs({ 0, 1 }) do -- a new instance, then one more rank of an old one
      newcomer.instance_id, newcomer.dp_rank = id, 1
      local reply = router:request("POST", "/register", newcomer)
      assert.equal(429, reply.status)
      assert.matches("16384", reply.json.error)
    end
    router:route({ 1 })
    assert.equal(16384, router:call("GET", "/decisions")[1].candidate_count)
    router:call("POST", "/unregister", { instance_id = 2 })
    assert.equal(201, router:request("POST", "/register", newcomer).status)
  end)

  it("refuse a rank past the limit of one instance", function()
    local file = scene.fleet_file(1024, "worker.instance_id, worker.dp_rank = 1, i")
    local router = scene.router({ "--config", file })
    local newcomer = { instance_id = 1, model_name = "m", endpoint = scene.publisher().endpoint }

    local reply = router:request("POST", "/register", newcomer)
    assert.equal(429, reply.status)
    assert.matches("1024 ranks", reply.json.error)
  end)

  it("refuse a reservation past max_reservations, until one is released", function()
    local router = configured("max_reservations = 2")
    scene.rank(router, 1)
    local body = { model_name = "m", token_ids = { 1 }, reserve = true }
    local first = router:call("POST", "/route", body)
    router:call("POST", "/route", body)

    local reply = router:request("POST", "/route", body)
    assert.equal(429, reply.status)
    assert.matches("max_reservations", reply.json.error)
    assert.same(
      { 1, 2 },
      { router:route({ 1 }).instance_id, router:metric("kvroute_reservations") }
    )
    router:call("DELETE", "/reservations/" .. first.reservation_id)
    router:call("POST", "/route", body)
  end)

  it("shed blocks at index_mb, and say so", function()
    local router, prompt = scene.router({ "--index-mb", "1" }), events.prompt(100000, 1)
    scene.rank(router, 1):deliver(events.stored(prompt))

    assert.is_true((router:query(prompt.tokens)["1"] or { gpu = 0 }).gpu < 100000)
    assert.is_true(router:metric("kvroute_index_shed_blocks_total") > 0)
    router:wait_for_log("warning: [^\n]*memory")
  end)
end)

describe("a daemon that has run out of descriptors", function()
  after_each(scene.close)

  it("serves the clients that it has, does not spin, keeps its policy, and recovers", function()
    local policy =
      process.temp_dir({ ["score.lua"] = "return { score = function() return 7 end }" })
    local router = scene.router({ "--policies", policy, prefix = { "prlimit", "--nofile=256" } })
    scene.rank(router, 1)
    local kept, crowd = scene.connection(router), {}
    local newcomer = { instance_id = 2, model_name = "m", endpoint = scene.publisher().endpoint }
    local function metric(series)
      return tonumber(kept:request("GET", "/metrics").body:match("\n" .. series .. " (%S+)"))
    end

    for i = 1, 300 do
      crowd[i] = scene.connection(router)
    end
    router:wait_for_log("no file descriptor")
    local cpu_s, until_s = metric("process_cpu_seconds_total"), process.now() + 1
    assert.equal(7, kept:request("POST", "/route", { model_name = "m", token_ids = {} }).json.score)
    process.sleep(until_s - process.now()) -- what is measured is a time in which nothing happens
    assert.is_true(metric("process_cpu_seconds_total") - cpu_s < 0.2)

    for _, connection in ipairs(crowd) do
      connection:close()
    end
    process.wait_for(function() return router:metric("kvroute_http_connections") <= 2 end)
    assert.equal(201, router:request("POST", "/register", newcomer).status)
    assert.equal(0, router:metric("kvroute_policy_reloads_total"))
  end)

  it("still takes an engine that connects to a bound endpoint", function()
    local router = scene.router({ prefix = { "prlimit", "--nofile=256" } })
    local endpoint, prompt = "ipc://" .. process.temp_dir({}) .. "/events", events.prompt()
    router:register({ instance_id = 1, endpoint = endpoint, bind = true, topic = "a" })
    local kept = scene.connection(router)
    for _ = 1, 300 do
      scene.connection(router)
    end
    router:wait_for_log("no file descriptor")

    local engine = scene.publisher({ connect = endpoint, topic = "a" })
    engine:await_subscriber():send(events.stored(prompt))
    local query = { model_name = "m", token_ids = prompt.tokens }
    local hit = process.wait_for(function()
      return kept:request("POST", "/query", query).json.instances["1"]
    end)
    assert.equal(#prompt.tokens, hit.gpu)
  end)
end)
