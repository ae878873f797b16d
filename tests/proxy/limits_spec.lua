local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local process = require("tests.support.process")
local socket = require("socket")

local CHAT = Rig.CHAT
local OK = { Puppet.reply({}) }

describe("the proxy's limits", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  it("has no control route, and forwards no administrative one", function()
    local engine = rig:behind(OK)
    for _, path in ipairs({
      "/", "/register", "/workers", "/route", "/metrics", "/snapshot", "/reload", "/decisions",
      "/reset_prefix_cache", "/flush_cache", "/sleep", "/update_weights", "/server_info",
      "/kv_event_sources", "/v1/load_lora_adapter", "/v1/loads", CHAT .. "/render",
      "/v1/responses/render", CHAT .. "/../../../sleep", "/v1/responses/../../sleep",
      "/v1/responses/a%2F..%2F..%2F..%2Fsleep", "/v1/responses/a/../../../sleep", "//sleep",
    }) do
      for _, method in ipairs({ "GET", "POST" }) do
        local reply = rig.router:proxy(method, path, "{}", { ["x-from"] = "client" })
        assert.same({ path, 404, "unknown_path" }, { path, reply.status, reply.json.error.code })
      end
    end
    for _, request in ipairs(engine:state().seen) do
      assert.is_nil(request.headers["x-from"])
    end
    assert.equal(200, rig.router:proxy("GET", "/health").status)
  end)

  it("routes a prompt of a million tokens, as text and as ids", function()
    if process.binary("kvroute"):find("build-tsan/", 1, true) then
      pending("a million tokens (under ThreadSanitizer, the engine misses its health checks)")
    end
    local settings = { blocks = 70000, max_model_len = 2000000 }
    rig:fleet(2, settings)
    local body = { prompt = ("a b c d "):rep(250000), max_tokens = 1 }
    local first, home = rig:post(body, "/v1/completions")
    assert.is_true(first.json.usage.prompt_tokens >= 1e6)
    rig:settle()

    body.prompt = home:tokens(body)
    local reply, chosen = rig:post(body, "/v1/completions")
    assert.equal(home, chosen)
    assert.equal("1000000", reply.headers["x-kvroute-cached-tokens"])
  end)

  it("refuses a body over the limit before it is sent, in OpenAI's shape", function()
    rig:behind(OK, { config = "{ max_body_mb = 1 }" })
    local reply = rig:open(nil, CHAT, { ["content-length"] = 2 ^ 20 + 1 }):read()
    assert.equal(413, reply.status)
    assert.matches("over the limit of 1048576 bytes", reply.json.error.message)
  end)

  it("refuses long heads, deep nesting and long names", function()
    rig:behind(OK)
    assert.equal(431, rig:post("{}", CHAT, { cookie = ("x"):rep(2 ^ 16) }).status)
    assert.matches("nest", rig:post('{"messages":' .. ("["):rep(1e6)).json.error.message)
    local salted = rig:post(Rig.chat("Hi", { cache_salt = ("x"):rep(4097) }))
    assert.matches("cache_salt: is longer than 4096 bytes", salted.json.error.message)
  end)

  it("takes a chat with more messages than it tells apart", function()
    rig:behind(OK)
    local messages = ('{"content":"a"},'):rep(100000)
    assert.equal(200, rig:post('{"messages":[' .. messages .. '{"content":"b"}]}').status)
  end)

  it("times out idle and slow clients, but not one whose engine is slow", function()
    local engine = rig:behind({ Puppet.HOLD, OK[1] }, { config = "{ idle_s = 0.5, slow_s = 0.5 }" })
    local patient = rig:open(Rig.chat("Hi"))
    engine:await(CHAT)
    local idle, slow = rig:connect(), rig:open(nil, CHAT, { ["content-length"] = 10 })

    assert.equal(408, slow:read().status)
    assert.same({ nil, "closed" }, { idle:read_head() })
    engine:release()
    assert.equal(200, patient:read().status)
  end)

  it("drops a client that stops reading, and frees its engine", function()
    local flood = { bytes = Puppet.chunk(("x"):rep(2 ^ 15)), times = 1e6 }
    local engine = rig:behind({ Puppet.STREAM_HEAD, flood }, { config = "{ slow_s = 0.5 }" })
    rig:open(Rig.chat("Hi"))

    local connection = tostring(engine:await(CHAT).connection)
    process.wait_for(function() return engine:state().closed[connection] end)
    rig.router:wait_for_log("a client stopped reading")
  end)

  it("outlives running out of descriptors, and blames no engine", function()
    local engine = rig:behind(OK, { prefix = { "prlimit", "--nofile=64" } })
    local clients = { rig:connect() }
    for i = 2, 80 do
      clients[i] = assert(socket.connect("127.0.0.1", rig.router.proxy_port))
    end
    rig.router:wait_for_log("no file descriptor for another connection")

    local reply = clients[1]:request("POST", CHAT, Rig.chat("Hi"))
    assert.same({ 503, "overloaded" }, { reply.status, reply.json.error.code })
    for _, client in ipairs(clients) do
      client:close()
    end
    process.wait_for(function() return rig:post(Rig.chat("Hi")).status == 200 end)
    assert.is_nil(rig.router:log():find(engine.port .. " is down"))
  end)
end)
