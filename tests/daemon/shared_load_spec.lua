local Redis = require("tests.support.redis")
local process = require("tests.support.process")
local replicas = require("tests.support.replicas")
local socket = require("socket")
local tls = require("tests.support.tls")
local reserve_port = require("tests.gateways.reserve_port")

local UP, OTHERS = "kvroute_load_store_up", "kvroute_other_replicas"

describe("shared load", function()
  local engine

  before_each(function()
    engine = replicas.engine()
  end)
  after_each(replicas.stop_all)

  local function start(url)
    return replicas.ready_router({ "--worker", engine.url, "--load-store", url })
  end

  local function start_pair(arguments)
    local redis = replicas.own(Redis.start(arguments))
    local a, b = start(redis.url), start(redis.url)
    replicas.await_metric(a, 1, OTHERS)
    replicas.await_metric(b, 1, OTHERS)
    return a, b, redis
  end

  local function reserve(router, number)
    local choice = router:route(replicas.prompt(number), { reserve = true })
    return "/reservations/" .. choice.reservation_id
  end

  --- What a policy sees.
  local function load_at(router)
    return router:route(replicas.prompt(999), { explain = true }).candidates[1]
  end

  local function await_load(router, field, value)
    process.wait_for(function() return load_at(router)[field] == value end, function()
      return ("%s of %d in %s"):format(field, value, router.process:describe())
    end)
  end

  it("adds the other replica's bookings to its own, through their whole life", function()
    local a, b = start_pair()
    local reservation = reserve(a, 1)
    reserve(b, 2)
    await_load(a, "active_requests", 2)
    await_load(b, "pending_prefill_tokens", 2 * replicas.PROMPT_TOKENS)

    a:call("POST", reservation .. "/prefill_complete")
    await_load(b, "pending_prefill_tokens", replicas.PROMPT_TOKENS)
    assert.equal(2, load_at(b).active_requests)

    a:call("DELETE", reservation)
    await_load(b, "active_requests", 1)
    assert.equal(1, a:metric("kvroute_other_replicas_active_requests"))
  end)

  it("tells a new replica of the load from before it began", function()
    local a, b, redis = start_pair()
    reserve(a, 1)
    reserve(b, 2)

    await_load(start(redis.url), "active_requests", 2)
  end)

  it("lets a dead replica's load expire", function()
    local a, b = start_pair()
    reserve(a, 1)
    await_load(b, "active_requests", 1)
    a:kill()

    await_load(b, "active_requests", 0)
    assert.equal(1, b:metric("kvroute_other_replicas_expired_total"))
  end)

  local OUTAGES = {
    dies = { Redis.kill, Redis.restart },
    hangs = { function(redis) redis:signal("STOP") end, function(redis) redis:signal("CONT") end },
  }
  for verb, outage in pairs(OUTAGES) do
    it("routes by its own load while the store " .. verb .. ", and recovers", function()
      local a, b, redis = start_pair()
      reserve(a, 1)
      await_load(b, "active_requests", 1)

      outage[1](redis)
      reserve(b, 2)
      reserve(b, 3)
      await_load(b, "active_requests", 2)
      assert.equal(0, b:metric(UP))
      assert.is_true(replicas.is_ready(b))
      assert.matches("routing by this replica's own load", b:log())

      outage[2](redis)
      await_load(a, "active_requests", 3)
      await_load(b, "active_requests", 3)
      assert.equal(1, b:metric(UP))
    end)
  end

  it("starts without its store, and finds it later by name", function()
    local redis = replicas.own(Redis.start())
    redis:kill()
    local router = start("redis://localhost:" .. redis.port)
    replicas.await_metric(router, 1, "kvroute_load_store_failures_total")
    redis:restart()

    replicas.await_metric(router, 1, UP)
  end)

  it("keeps channels apart, and ignores what is no report", function()
    local a, b, redis = start_pair()
    local stranger = start(redis.url .. "/another-fleet")
    replicas.await_metric(stranger, 1, UP)
    reserve(stranger, 1)
    redis:command("PUBLISH", "kvroute", "kvroute-load 1 5 all\n1 0 -1 0 0\n")
    reserve(a, 2)

    replicas.await_metric(b, 1, "kvroute_load_reports_total", 'outcome="refused"')
    await_load(b, "active_requests", 1)
    assert.same({ 1, 0 }, { b:metric(OTHERS), stranger:metric(OTHERS) })
  end)

  it("logs in with a password or as a user", function()
    local redis = replicas.own(Redis.start({
      "--requirepass", "p@ss word",
      "--user", "kv", "on", ">sesame", "&kvroute", "+publish", "+subscribe",
    }))
    local a = start("redis://:p%40ss%20word@127.0.0.1:" .. redis.port)
    local b = start("redis://kv:sesame@127.0.0.1:" .. redis.port)
    reserve(a, 1)

    await_load(b, "active_requests", 1)
    assert.is_nil(b:log():find("sesame"))
  end)

  local REFUSALS = {
    WRONGPASS = { ":hunter2@", { "--requirepass", "other" } },
    NOAUTH = { "", { "--requirepass", "other" } },
    ERR = { ":hunter2@", { "--rename-command", "AUTH", "" } }, -- its complaint quotes the password
    NOPERM = { "", { "--user", "default", "on", "nopass", "&*", "+subscribe" } },
  }
  for code, case in pairs(REFUSALS) do
    it("reports " .. code .. ", and never the password", function()
      local redis = replicas.own(Redis.start(case[2]))
      local router = start(("redis://%s127.0.0.1:%d"):format(case[1], redis.port))

      router:wait_for_log("the load store .* failed: [^\n]*" .. code)
      assert.is_nil(router:log():find("hunter2"))
      assert.equal(0, router:metric(UP))
    end)
  end

  it("speaks TLS to a store that it can verify, and to no other", function()
    local port, cert, key = process.free_port(), tls.files()
    replicas.own(Redis.start({
      "--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key,
      "--tls-auth-clients", "no",
    }))
    local address = "127.0.0.1:" .. port
    local a = start(("rediss://%s?ca_file=%s"):format(address, cert))
    local b = start(("redis://%s/0?ssl=true&ssl_ca_certs=%s"):format(address, cert))
    reserve(a, 1)
    await_load(b, "active_requests", 1)

    local wary = start("rediss://" .. address)
    wary.process:wait_for_log("the TLS handshake failed")
    assert.equal(0, wary:metric(UP))
  end)

  it("refuses a store that has become a replica, until it is a primary again", function()
    local redis = replicas.own(Redis.start())
    local router = start(redis.url)
    replicas.await_metric(router, 1, UP)
    redis:command("REPLICAOF", "127.0.0.1", tostring(reserve_port()))
    router.process:wait_for_log("it is a replica")
    assert.equal(0, router:metric(UP))

    redis:command("REPLICAOF", "NO", "ONE")
    replicas.await_metric(router, 1, UP)
  end)

  it("drops a connection that brings a huge message, and goes on sharing", function()
    local a, b, redis = start_pair()
    redis:command("PUBLISH", "kvroute", ("x"):rep(5 * 2 ^ 20))
    b:wait_for_log("too large to be a load report")
    reserve(a, 1)

    await_load(b, "active_requests", 1)
  end)

  for _, greeting in ipairs({ "+OK hello\r\n+OK again\r\n", "*0\r\n:1\r\n", "220 ready\r\n" }) do
    it(("survives another kind of server, which says %s"):format(greeting:match("%S+")), function()
      local listener = assert(socket.bind("127.0.0.1", 0))
      finally(function() listener:close() end)
      listener:settimeout(20)
      local router = start("redis://127.0.0.1:" .. select(2, listener:getsockname()))
      for _, client in ipairs({ assert(listener:accept()), (assert(listener:accept())) }) do
        client:send(greeting)
        client:close()
      end

      replicas.await_metric(router, 1, "kvroute_load_store_failures_total")
      assert.equal(0, load_at(router).active_requests)
    end)
  end
end)
