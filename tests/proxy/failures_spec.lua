local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local process = require("tests.support.process")

local CHAT, HEAD, HOLD, chunk = Rig.CHAT, Puppet.STREAM_HEAD, Puppet.HOLD, Puppet.chunk
local EVENT = 'data: {"choices":[]}\n\n'
local SHUTDOWN = 'data: {"error":{"message":"stopping","code":500}}\n\ndata: [DONE]\n\n'
local OK = { Puppet.reply({ ok = true }) }

--- Leaves a connection to each engine in the proxy's pool.
local function warm_pool(rig)
  local function set_all(path)
    for _, worker in ipairs(rig.router:workers()) do
      rig.router:call("POST", path, { url = worker.url })
    end
  end
  for _, engine in ipairs(rig.engines) do
    set_all("/drain")
    rig.router:call("POST", "/undrain", { url = engine.url })
    local reply, used = rig:post({ model = "m" }, "/v1/embeddings")
    assert(used == engine or reply.json.error.code == "policy_refused", reply.body)
  end
  set_all("/undrain")
end

local function failures(is_warm)
  local rig = Rig.new()
  function rig:serve(options)
    Rig.serve(self, options)
    if is_warm then
      warm_pool(self)
    end
  end
  after_each(function() rig:stop() end)

  --- Serves the rig's engines under a policy that prefers them in order.
  local function serve_in_order()
    for i, engine in ipairs(rig.engines) do
      engine.spec = ",labels.place=" .. i
    end
    rig:serve({ score = "return { score = function(w) return -(w.labels.place or 0) end }" })
  end

  local function pair(first_steps)
    local first, second = rig:puppet({ [CHAT] = first_steps }), rig:puppet({ [CHAT] = OK })
    serve_in_order()
    return first, second
  end

  local function assert_error(status, code, reply)
    assert.equal(status, reply.status, reply.body)
    assert.equal(code, reply.json.error.code)
    assert.equal(status >= 500 and "server_error" or "invalid_request_error", reply.json.error.type)
    assert.is_string(reply.json.error.message)
    assert.equal(status == 503 and "1" or nil, reply.headers["retry-after"])
  end

  it("goes to the next best worker when a connection is refused", function()
    local engines = { rig:engine(), rig:engine(), rig:engine() }
    serve_in_order()
    engines[1]:kill()

    assert.equal(engines[2], select(2, rig:post({ prompt = { 1, 2 } }, "/v1/completions")))
    assert.equal("down", rig.router:worker(engines[1].url).health)
  end)

  for name, steps in pairs({
    ["closes without a word"] = { Puppet.CLOSE },
    ["resets"] = { Puppet.RESET },
    ["speaks no HTTP"] = { "SSH-2.0\r\n\r\n" },
    ["dies after a stream's head"] = { HEAD, Puppet.CLOSE },
    ["answers 503"] = { Puppet.reply({}, 503) },
    ["opens its stream with a server error"] = { HEAD .. chunk(SHUTDOWN) .. Puppet.STREAM_END },
  }) do
    it("tries another worker when the first " .. name, function()
      local first, second = pair(steps)
      local reply, engine = rig:post(Rig.chat("Hi"))

      assert.same({ ok = true }, reply.json)
      assert.equal(second, engine)
      assert.equal(first:await(CHAT).body, second:await(CHAT).body)
      assert.equal(1, rig.router:metric("kvroute_proxy_retries_total"))
    end)
  end

  for name, steps in pairs({
    ["a chunked stream"] = { HEAD, chunk(EVENT), HOLD, Puppet.CLOSE },
    ["a stream that is reset"] = { HEAD, chunk(EVENT), HOLD, Puppet.RESET },
    ["a stream with a bad chunk"] = { HEAD, chunk(EVENT), HOLD, "zz\r\n" },
    ["a stream with no framing"] = {
      "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" .. EVENT, HOLD, Puppet.CLOSE,
    },
    ["a reply with a length"] = {
      "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n" .. EVENT, HOLD, Puppet.CLOSE,
    },
  }) do
    it("neither completes nor repeats " .. name .. ", cut after its output began", function()
      local first, second = pair(steps)
      local client = rig:open(Rig.chat("Hi"))
      local head = client:read_head()
      first:release()

      local reply = client:read_body(head)
      assert.same({ EVENT, false }, { reply.body, reply.complete })
      assert.same({}, second:seen(CHAT))
      assert.equal(1, rig.router:metric("kvroute_proxy_requests_total", '"truncated"'))
    end)
  end

  it("relays an error in the middle of a stream, and counts it", function()
    local first = pair({ HEAD, chunk(EVENT), HOLD, chunk(SHUTDOWN), Puppet.STREAM_END })
    local client = rig:open(Rig.chat("Hi"))
    local head = client:read_head()
    first:release()

    assert.equal(EVENT .. SHUTDOWN, client:read_body(head).body)
    assert.equal(1, rig.router:metric("kvroute_proxy_requests_total", '"engine_error"'))
  end)

  it("relays a 4xx, and ejects nobody", function()
    local first, second = pair(OK)
    for _, status in ipairs({ 400, 401, 404, 422, 400, 400, 400 }) do
      first:set({ [CHAT] = { Puppet.reply('{"error":"no"}', status, "Retry-After: 3\r\n") } })
      local reply = rig:post(Rig.chat("Hi"))
      assert.same({ status, '{"error":"no"}' }, { reply.status, reply.body })
      assert.equal("3", reply.headers["retry-after"])
    end
    assert.same({}, second:seen(CHAT))
    assert.equal("up", rig.router:worker(first.url).health)
  end)

  it("lets one request break at most three engines", function()
    for _ = 1, 5 do
      rig:puppet({ [CHAT] = { Puppet.CLOSE } })
    end
    rig:serve()

    local before = rig.router:metric("kvroute_proxy_requests_total")
    assert_error(502, "engine_failed", rig:post(Rig.chat("Hi")))
    assert.equal(before + 3, rig.router:metric("kvroute_proxy_requests_total"))
    local seen = 0
    for _, engine in ipairs(rig.engines) do
      seen = seen + #engine:seen(CHAT)
    end
    assert.equal(3, seen)
  end)

  it("relays the last engine's own server error", function()
    rig:puppet({ [CHAT] = { Puppet.reply('{"error":"mine"}', 500) } })
    rig:serve()
    local reply = rig:post(Rig.chat("Hi"))
    assert.same({ 500, '{"error":"mine"}' }, { reply.status, reply.body })
  end)

  it("moves a request off an engine that freezes", function()
    local first, second = rig:engine(), rig:engine()
    serve_in_order()
    first:freeze()

    local client = rig:open({ prompt = { 1, 2 }, stream = true }, "/v1/completions")
    client.socket:settimeout(60)
    assert.equal(second, rig:engine_of(client:read()))
  end)

  it("leaves a request with an engine that is finishing its work before an exit", function()
    local first, second = pair({ HOLD, Puppet.reply({}) })
    local client = rig:open(Rig.chat("Hi"))
    first:await(CHAT)
    first:set({ ["/health"] = { Puppet.reply({}, 503) } })
    rig:await_health(first, "down")
    first:await("/health", #first:seen("/health") + 6) -- several rounds of upkeep
    first:release()

    assert.equal(first, rig:engine_of(client:read()))
    assert.same({}, second:seen(CHAT))
  end)

  it("fails no request whose output had not begun when an engine is killed", function()
    local first, second = rig:fleet(2, { paused = true })
    local clients = {}
    for i = 1, 12 do
      clients[i] = rig:open(Rig.chat(Rig.words(i, 40), { stream = i % 2 == 0 }))
    end
    process.wait_for(function() return first:stats().running + second:stats().running == 12 end)
    assert.is_true(first:stats().running > 0)
    first:kill()
    second:set({ paused = false })

    for _, client in ipairs(clients) do
      local reply = client:read()
      assert.same({ 200, true }, { reply.status, reply.complete })
    end
  end)

  for name, settings in pairs({
    ["with replay"] = {},
    ["without replay"] = { replay = false },
    ["without events"] = { events = false },
  }) do
    it("gives a restarted engine's dead cache no credit, " .. name, function()
      rig:fleet(2, settings)
      local body = Rig.chat(Rig.words("a", 200))
      local _, home = rig:post(body)
      rig:settle()
      home:kill()
      rig:await_health(home, "down")
      home:restart()
      rig:await_health(home, "up")

      for _, candidate in ipairs(rig:decision((rig:post(body))).candidates) do
        assert.same({ 0, 0 }, { candidate.cached_tokens, candidate.guessed_tokens })
      end
    end)
  end

  it("answers in OpenAI's shape when no worker is left", function()
    local engine = rig:fleet(1)
    engine:kill()
    assert_error(503, "no_worker", rig:post(Rig.chat("Hi")))
    assert_error(503, "no_worker", rig:post(Rig.chat("Hi")))
    assert.equal(2, rig.router:metric("kvroute_proxy_errors_total", '"no_worker"'))
  end)

  it("answers likewise when there never was one", function()
    rig:serve()
    assert_error(503, "no_worker", rig:post(Rig.chat("Hi")))
  end)

  it("passes on a policy's refusal, with its reason and its decision", function()
    rig:fleet(1, nil, { score = [[return { pick = function() return nil, 'too "busy"' end }]] })
    local reply = rig:post(Rig.chat("Hi"))

    assert_error(503, "policy_refused", reply)
    assert.matches('too "busy"', reply.json.error.message)
    assert.equal('too "busy"', rig:decision(reply).refusal)
  end)

  it("names what is wrong with a request, and goes on", function()
    rig:fleet(1)
    local broken = rig:post('{"model":"m","messages":[{"content":"Hi",}]}')
    assert_error(400, "invalid_body", broken)
    assert.matches("messages[0]", broken.json.error.message, 1, true)
    assert_error(400, "invalid_body", rig:post("[]"))
    assert_error(400, "invalid_body", rig:post(""))
    assert_error(404, "model_not_found", rig:post(Rig.chat("Hi", { model = 'a"\r\nb' })))
    assert_error(405, "method_not_allowed", rig.router:proxy("GET", CHAT))
    assert.equal(200, rig:post(Rig.chat("Hi")).status)
  end)

  it("leaves what Python would read as JSON to the engine", function()
    rig:puppet({ [CHAT] = OK })
    rig:serve()
    local reply = rig:post('{"logit_bias":{"5":-Infinity},"model":"m"}')
    assert.same({ ok = true }, reply.json)
  end)

  it("leaves a compressed body to the engine", function()
    rig:behind(OK)
    local reply = rig:post("\31\139", CHAT, { ["content-encoding"] = "gzip" })
    assert.equal("unreadable_body", rig:decision(reply).blind)
  end)
end

describe("the proxy's handling of failures on new connections", function() failures(false) end)
describe("the proxy's handling of failures on pooled connections", function() failures(true) end)
