local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local process = require("tests.support.process")

local CHAT, HEAD, HOLD, chunk = Rig.CHAT, Puppet.STREAM_HEAD, Puppet.HOLD, Puppet.chunk
local EVENT = 'data: {"choices":[]}\n\n'

describe("the proxy's relaying", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  it("passes bodies byte for byte, both ways", function()
    local answer = '{ "z":1.50,\t"a" : "\\u00e9é", "n":18446744073709551616 }\n'
    local question = '\n{"messages" : [{"content":"\\ud83d\\ude00 é"}], "model":"\\u006d","x":1e0} '
    local engine = rig:behind({ Puppet.reply(answer, 201, "X-Engine: yes\r\n") })

    local reply = rig:post(question, CHAT .. "?api-version=1&x=%20")

    assert.same({ 201, answer, "yes" }, { reply.status, reply.body, reply.headers["x-engine"] })
    local seen = engine:await(CHAT)
    assert.same({ question, CHAT .. "?api-version=1&x=%20" }, { seen.body, seen.path })
  end)

  it("passes a client's headers on, but not those of its connection", function()
    local engine = rig:behind({ Puppet.reply({}) })
    rig:post(Rig.chat("Hi"), CHAT, {
      authorization = "Bearer k",
      traceparent = "00-1-2-01",
      connection = "x-hop",
      ["x-hop"] = "1",
      ["x-data-parallel-rank"] = "7",
    })

    local headers = engine:await(CHAT).headers
    assert.same({ "Bearer k", "00-1-2-01" }, { headers.authorization, headers.traceparent })
    assert.equal("127.0.0.1:" .. engine.port, headers.host)
    assert.same({}, { headers.connection, headers["x-hop"], headers["x-data-parallel-rank"] })
  end)

  it("takes a chunked body after 100 Continue", function()
    local engine = rig:behind({ Puppet.reply({}) })
    local headers = { expect = "100-continue", ["transfer-encoding"] = "chunked" }
    local client = rig:open(nil, CHAT, headers)
    assert.equal(100, client:read_head().status)
    client.socket:send(chunk('{"model"') .. chunk(':"m"}') .. Puppet.STREAM_END)

    assert.equal(200, client:read().status)
    assert.equal('{"model":"m"}', engine:await(CHAT).body)
  end)

  it("holds nothing of a stream back, even in the middle of an event or a chunk", function()
    local engine = rig:behind({
      HEAD, "9\r\nda", HOLD, "ta: {}\n\r\n", HOLD, chunk("\n"), HOLD, Puppet.STREAM_END,
    })
    local client = rig:open(Rig.chat("Hi"))

    assert.equal("text/event-stream", client:read_head().headers["content-type"])
    for _, piece in ipairs({ "da", "ta: {}\n", "\n" }) do
      assert.equal(piece, client:read_chunk())
      engine:release()
    end
    assert.equal("", client:read_chunk())
  end)

  it("relays a stream that only the connection's close ends", function()
    local body = EVENT .. "data: [DONE]\n\n"
    rig:behind({ "HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n", body, Puppet.CLOSE })
    local reply = rig:post(Rig.chat("Hi"))
    assert.same({ body, true }, { reply.body, reply.complete })
  end)

  it("makes the engine wait for a slow reader, and loses nothing", function()
    local PIECE, TIMES = ("x"):rep(2 ^ 15), 2048
    local engine = rig:behind({ HEAD, { bytes = chunk(PIECE), times = TIMES }, Puppet.STREAM_END })
    local client = rig:open(Rig.chat("Hi"))
    client:read_head()

    local sent, since = -1, nil
    process.wait_for(function()
      local now = engine:state().sent
      sent, since = now, now == sent and since or process.now()
      return process.now() - since > 0.3
    end, "the engine to be held up")
    assert.is_true(sent < #PIECE * TIMES / 4, sent) -- what the sockets themselves hold

    local received = 0
    repeat
      local piece = assert(client:read_chunk())
      received = received + #piece
    until piece == ""
    assert.equal(#PIECE * TIMES, received)
  end)

  for name, steps in pairs({
    ["before the head"] = { HOLD },
    ["before the first byte"] = { HEAD, HOLD },
    ["in the middle of a stream"] = { HEAD, chunk(EVENT), HOLD },
  }) do
    it("cancels the engine's work if the client leaves " .. name, function()
      local engine = rig:behind(steps)
      local client = rig:open(Rig.chat("Hi"))
      engine:await(CHAT)
      client:close()

      process.wait_for(function() return engine:state().left == 1 end, "the engine to see it")
      assert.equal(1, rig.router:metric("kvroute_proxy_requests_total", '"cancelled"'))
    end)
  end

  it("cancels the tokenizer's work too", function()
    local engines = { rig:fleet(2, nil, { "--tokens", "ask" }) }
    for _, engine in ipairs(engines) do
      engine:set({ tokenize_ms = 60000 })
    end
    local client = rig:open(Rig.chat("Hi"))
    rig:await_active(1)
    client:close()

    rig:await_active(0)
    assert.equal(0, engines[1]:stats().requests + engines[2]:stats().requests)
  end)

  it("reuses a connection to the engine, and then closes it by itself", function()
    local engine = rig:behind({ Puppet.reply({}) })
    local client = rig:connect() -- each I/O thread has its own pool
    client:request("POST", CHAT, Rig.chat("One"))
    client:request("POST", CHAT, Rig.chat("Two"))

    local seen = engine:seen(CHAT)
    assert.equal(seen[1].connection, seen[2].connection)
    process.wait_for(function() return engine:state().closed[tostring(seen[1].connection)] end)
  end)

  it("sends a request again if its pooled connection was stale", function()
    local engine = rig:behind({ Puppet.reply({}), Puppet.CLOSE_AT_NEXT_REQUEST })
    local client = rig:connect()
    for _ = 1, 3 do
      assert.equal(200, client:request("POST", CHAT, Rig.chat("Hi")).status)
    end
    assert.equal("up", rig.router:worker(engine.url).health)
  end)

  it("answers requests that share a connection in order", function()
    rig:fleet(2)
    local client = rig:connect()
    for count = 1, 4 do
      client:send("POST", CHAT, Rig.chat("Hi", { max_tokens = count }))
    end
    for count = 1, 4 do
      assert.equal(count, client:read().json.usage.completion_tokens)
    end
  end)

  it("lets a stream finish after SIGTERM", function()
    local engine = rig:behind({ HEAD, chunk(EVENT), HOLD, chunk(EVENT), Puppet.STREAM_END })
    local client = rig:open(Rig.chat("Hi"))
    local head = client:read_head()

    rig.router:signal("TERM")
    process.wait_for(function() return not pcall(rig.connect, rig) end, "the port to close")
    engine:release()

    local reply = client:read_body(head)
    assert.same({ EVENT .. EVENT, true }, { reply.body, reply.complete })
    assert.equal(0, rig.router:wait())
  end)

  it("cuts a stream that outlasts the shutdown's deadline", function()
    rig:behind({ HEAD, chunk(EVENT), HOLD }, { "--shutdown-timeout", "0.1" })
    local client = rig:open(Rig.chat("Hi"))
    local head = client:read_head()
    rig.router:signal("TERM")

    assert.is_false(client:read_body(head).complete)
    assert.equal(0, rig.router:wait())
  end)

  it("lets a stream finish on a worker that is removed", function()
    local engine = rig:behind({ HEAD, chunk(EVENT), HOLD, chunk(EVENT), Puppet.STREAM_END })
    local client = rig:open(Rig.chat("Hi"))
    local head = client:read_head()

    local id = rig.router:worker(engine.url).instance_id
    rig.router:call("POST", "/unregister", { instance_id = id, model_name = "m" })
    assert.same({}, rig.router:workers())
    engine:release()

    assert.is_true(client:read_body(head).complete)
  end)
end)
