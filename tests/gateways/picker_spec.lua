-- The picker's protocol, with what Envoy never sends. recipes_spec.lua has the real Envoy.

local Gateway = require("tests.gateways.gateway")
local Rig = require("tests.proxy.rig")
local grpc = require("tests.gateways.grpc")
local http = require("tests.support.http")
local process = require("tests.support.process")
local socket = require("socket")

local field, dig = grpc.field, grpc.dig
local DESTINATION = "x-gateway-destination-endpoint"
local SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3
local NONE, BUFFERED, PARTIAL, DUPLEX = 0, 2, 3, 4
local CHAT = http.encode(Rig.chat("hi"))

local function header_map(headers)
  local list = {}
  for name, value in pairs(headers) do
    list[#list + 1] = field(1, field(1, name), field(3, value))
  end
  return field(1, table.concat(list))
end

local function request_head(path, headers)
  headers = headers or {}
  headers[":method"], headers[":path"] = "POST", path or Rig.CHAT
  return field(2, header_map(headers))
end

local REPLY_HEAD = field(3, header_map({ [":status"] = "200" }))

local function modes(request) return field(11, field(1, request), field(2, DUPLEX)) end
local function http_body(bytes, ends) return field(1, bytes), field(2, ends and 1 or 0) end
local function request_body(...) return field(4, http_body(...)) end
local function reply_body(...) return field(5, http_body(...)) end

local function metadata(namespace, key, value)
  return field(8, field(1, field(1, namespace), field(2, field(1, field(1, key), field(2, value)))))
end

local function subset(list)
  local items = {}
  for i, item in ipairs(list) do
    items[i] = field(1, field(3, item))
  end
  return metadata("envoy.lb.subset_hint", DESTINATION .. "-subset", field(6, table.concat(items)))
end

local function headers_set(response)
  local headers = {}
  for _, option in ipairs(grpc.values(dig(response, 1, 1, 2), 1)) do
    headers[dig(option, 1, 1)] = dig(option, 1, 3)
  end
  return headers
end

--- The endpoints of a response, or else the status of its refusal.
local function choice(response)
  local noted = dig(response, 8, 1, 2, 5, 1, 2, 3)
  assert.equal(noted, noted and headers_set(response)[DESTINATION])
  return noted or dig(response, 7, 1, 1)
end

local function address(engine)
  return "127.0.0.1:" .. engine.port
end

describe("the picker", function()
  local rig = Rig.new()
  local client, port

  local function serve(options, window)
    options = options or {}
    table.insert(options, "--picker=127.0.0.1:0")
    port = Gateway.port_of(rig:serve(options), "picker")
    client = grpc.connect(port, window)
  end

  after_each(function()
    client:close()
    rig:stop()
  end)

  local function ask(body, extra, path, headers)
    return client:call():send(request_head(path, headers), extra or "")
      :send(request_body(body or CHAT, true))
  end

  local function warm(engine, words)
    engine:request("POST", Rig.CHAT, Rig.chat(Rig.words("topic", words or 600)))
    rig:settle()
    return http.encode(Rig.chat(Rig.words("topic", 600)))
  end

  local function active(engine)
    return rig.router:listener(engine.url).load.active_requests
  end

  local function errors(reason)
    return rig.router:metric("kvroute_picker_errors_total", ('reason="%s"'):format(reason))
  end

  local function health(name, to)
    local call = (to or client):call("/grpc.health.v1.Health/Check"):send(field(1, name))
    return dig(call:half_close():read(), 1)
  end

  it("reads messages that are cut anywhere, and skips unknown fields", function()
    local engine = rig:engine()
    serve()
    local bytes = grpc.framed(request_head() .. field(99, "new"))
      .. grpc.framed(request_body(CHAT, true))

    for _, frame_bytes in ipairs({ 1, 3, 7, #bytes }) do
      local call = client:call():write(bytes, frame_bytes)
      assert.equal(address(engine), choice(call:read()))
      assert.equal(CHAT, dig(call:read(), 3, 1, 3, 3, 1))
    end
  end)

  it("keeps to a subset, in which a bare IP is all of its ports", function()
    local best, other = rig:engine(), rig:engine({ host = "127.0.0.2" })
    serve()
    local body = warm(best)
    local function among(list) return choice(ask(body, subset(list)):read()) end

    assert.equal("127.0.0.2:" .. other.port, among({ "nonsense", "127.0.0.1:1", "127.0.0.2" }))
    assert.equal(address(best), among({ "127.0.0.2, " .. address(best) }))
    assert.equal(503, among({ "127.0.0.1:1" }))
    assert.equal(503, among({}))
  end)

  it("lists fallbacks, books the first, and moves that to the one that served", function()
    local second, cold, best = rig:engine(), rig:engine(), rig:engine()
    serve({ "--picker-endpoints", "3" })
    warm(second, 300)
    local call = ask(warm(best))

    assert.equal(table.concat({ address(best), address(second), address(cold) }, ","),
      choice(call:read()))
    assert.same({ 1, 0 }, { active(best), active(second) })
    call:send(REPLY_HEAD, metadata("envoy.lb", DESTINATION .. "-served", field(3, address(second))))
    client:sync()
    assert.same({ 0, 1 }, { active(best), active(second) })
  end)

  it("gives an address for a worker that has a name", function()
    local engine = rig:engine()
    engine.url = engine.url:gsub("127.0.0.1", "localhost")
    serve()

    process.wait_for(function() return choice(ask():read()) == address(engine) end, "its address")
  end)

  it("names a pair's prefiller in the sidecar's header", function()
    local prefiller, decoder = rig:engine(), rig:engine()
    prefiller.spec, decoder.spec = ",role=prefill", ",role=decode"
    serve()
    local body = http.encode(Rig.chat(Rig.words("long", 6000)))
    local call = ask(body)
    local response = call:read()

    assert.equal(address(decoder), choice(response))
    assert.equal(address(prefiller), headers_set(response)["x-prefiller-host-port"])
    assert.equal(body, dig(call:read(), 3, 1, 3, 3, 1))
    assert.same({ 1, 1 }, { active(prefiller), active(decoder) })
    call:send(REPLY_HEAD):send(reply_body("{"))
    client:sync()
    assert.same({ 0, 1 }, { active(prefiller), active(decoder) })
  end)

  it("finds a route behind a gateway's prefix, and places any other by load", function()
    local engines = { rig:engine(), rig:engine(), rig:engine() }
    serve()
    local body = warm(engines[2])
    local call = ask(body, "", "/llama" .. Rig.CHAT .. "?a=b")
    assert.equal(address(engines[2]), choice(call:read()))
    call:read()

    assert.is_true(tonumber(headers_set(field(1, dig(call:send(REPLY_HEAD):read(), 2)))
      ["x-kvroute-cached-tokens"]) > 500)
    assert.matches("^127", choice(ask(body, "", "/v2/new"):read()))
    assert.matches("^127", choice(ask("{"):read()))
  end)

  it("serves NGINX, which sends no path and half-closes at once", function()
    local _, engine = rig:engine(), rig:engine()
    serve()
    local head = field(2, field(1, field(1, field(1, "Accept"), field(2, "application/json"))))
    local call = client:call():send(head):send(request_body(warm(engine), true)):half_close()

    assert.equal(address(engine), choice(call:read()))
    assert.equal(0, call:status())
  end)

  it("marks no piece as the last before trailers, and drops a repeated last piece", function()
    rig:engine()
    serve()
    local call = client:call():send(request_head()):send(request_body(CHAT)):send(field(6, ""))
    call:read()
    assert.equal(field(1, CHAT), dig(call:read(), 3, 1, 3, 3))
    assert.equal(field(5, ""), call:read())

    call:send(request_body(CHAT, true)):send(REPLY_HEAD):send(field(7, ""))
    assert.truthy(dig(call:read(), 2))
    assert.equal(field(6, ""), call:read())
    rig:await_active(0)
  end)

  it("answers at the headers when it will see no body, and never as an observer", function()
    local engine = rig:engine()
    serve()
    assert.equal(address(engine), choice(client:call():send(request_head(), modes(NONE)):read()))
    assert.equal(1, rig.router:metric("kvroute_picker_unseen_bodies_total"))

    assert.is_nil(client:call():send(request_head(), field(10, 1)):half_close():read())
    assert.equal(1, active(engine))
  end)

  it("checks the client's key, and holds a request in the queue", function()
    local engine = rig:engine()
    local files = process.temp_dir({ keys = "the-key-of-a-tenant alice\n" })
    local policy = process.temp_dir({
      ["queue.lua"] = "return { hold = function(worker) return worker.active_requests > 0 end }" })
    serve({ "--keys", files .. "/keys", "--policies", policy })
    local function with_key()
      return ask(CHAT, "", nil, { authorization = "Bearer the-key-of-a-tenant" })
    end
    assert.equal(401, choice(ask():read()))

    local first = with_key()
    local removed = grpc.values(dig(first:read(), 1, 1, 2), 2)
    assert.matches("authorization", table.concat(removed, " "))
    local leaver, second = with_key(), with_key()
    rig:await_active(3)
    leaver:reset()
    rig:await_active(2)
    assert.equal("", second.unread)
    first:reset()
    assert.equal(address(engine), choice(second:read()))
  end)

  it("ends only the stream that has a bad message", function()
    local engine = rig:engine()
    serve()
    for cause, bytes in pairs({
      ["not valid protobuf"] = grpc.framed("\18\255"),
      ["too many fields"] = grpc.framed(field(2, field(1, ("\10\0"):rep(100000)))),
      ["compressed"] = "\1" .. grpc.framed(request_head()):sub(2),
      ["out of order"] = grpc.framed(request_body(CHAT, true)),
      ["ends inside a message"] = "\0\0\0",
    }) do
      local status, message = client:call():write(bytes):half_close():status()
      assert.equal(3, status)
      assert.matches(cause, message)
    end

    assert.equal(5, errors("bad_message"))
    assert.equal(12, client:call("/Other/Method"):status())
    assert.equal(address(engine), choice(ask():read()))
  end)

  it("refuses a body or a head over its limit, in either mode", function()
    rig:engine()
    serve({ config = "{ max_body_mb = 1 }" })
    local half = ("a"):rep(600000)
    local function second_response(mode, piece)
      local call = client:call():send(request_head(), modes(mode)):send(piece)
      return call:read() and call:read()
    end

    local call = client:call():send(request_head())
      :send(request_body(half)):send(request_body(half))
    assert.equal(413, choice(call:read()))
    assert.equal(413, choice(second_response(BUFFERED, request_body(half:rep(4), true))))
    assert.equal(413, choice(second_response(PARTIAL, request_body("{"))))
    assert.equal(431, choice(ask(CHAT, "", nil, { long = ("a"):rep(70000) }):read()))
    assert.equal(4, errors("too_large"))
  end)

  it("gives no window to a stream whose echoes are unread, and serves the others", function()
    rig:engine()
    serve({}, 2000)
    local call = ask()
    call:read()
    call:send(REPLY_HEAD)
    local piece, sent = grpc.framed(reply_body(("a"):rep(16000))), 0
    while call.window >= #piece and sent < 1000 do
      call:write(piece)
      sent = sent + 1
      client:sync()
    end

    assert.is_true(sent < 40)
    assert.is_true(rig.router:metric("kvroute_picker_buffered_bytes") < 2 ^ 20)
    assert.equal(SERVING, health("liveness"))
    call:grant_window()
    call:write(piece):send(reply_body("", true))
    local echoed = 0
    repeat
      local echo = dig(call:read(), 4, 1, 3, 3) or ""
      echoed = echoed + #(dig(echo, 1) or "")
    until dig(echo, 2)
    assert.equal(16000 * (sent + 1), echoed)
  end)

  it("keeps a connection through thousands of resets, and frees their memory", function()
    rig:engine()
    serve()
    for _ = 1, 3000 do
      client:call():send(request_head()):reset()
    end

    assert.equal(SERVING, health("liveness"))
    assert.is_false(client.must_reconnect)
    assert.equal(0, rig.router:metric("kvroute_picker_buffered_bytes"))
  end)

  it("gives up on a request, and on a connection, that stall", function()
    rig:engine()
    serve({ config = "{ slow_s = 1 }" })
    local silent = assert(socket.connect("127.0.0.1", port))
    silent:settimeout(20)

    assert.equal(408, choice(client:call():send(request_head()):read()))
    assert.equal("closed", select(2, silent:receive(1)))
    assert.equal(2, errors("too_slow"))
  end)

  it("says so when a client speaks something else", function()
    serve()
    assert.is_nil(http.request(port, "GET", "/a/path/longer/than/the/preface"))
    rig.router:wait_for_log("does not speak HTTP/2")
  end)

  it("does not count a TCP health check as a failed handshake", function()
    rig:engine()
    rig:serve({ "--picker=127.0.0.1:0", "--tls", "picker" })
    port = Gateway.port_of(rig.router, "picker")
    client = assert(socket.connect("127.0.0.1", port))
    client:settimeout(30)
    client:shutdown("send")
    assert.is_not.equal("timeout", select(2, client:receive("*a")))
    assert.equal(0, errors("bad_tls"))

    http.request(port, "GET", "/")
    assert.equal(1, errors("bad_tls"))
  end)

  it("stops being ready at SIGTERM, and serves until its last stream ends", function()
    local engine = rig:engine()
    serve({ "--picker-health", "127.0.0.1:0" })
    local probe = grpc.connect(Gateway.port_of(rig.router, "picker health"))
    process.wait_for(function() return health("readiness", probe) == SERVING end, "readiness")
    assert.equal(SERVICE_UNKNOWN, health("other"))
    assert.equal(12, probe:call():status())
    local old = ask()
    old:read()

    rig.router:signal("TERM")
    process.wait_for(function() return health("") == NOT_SERVING end, "the end of readiness")
    assert.equal(SERVING, health("liveness", probe))
    local new = ask()
    assert.equal(address(engine), choice(new:read()))
    assert.is_true(client.must_reconnect)
    old:reset()
    new:reset()
    assert.equal(0, rig.router:wait())
  end)
end)
