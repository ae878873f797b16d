-- Requests that a healthy engine cannot serve go to one that can.

local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local process = require("tests.support.process")

local CHAT, HEAD, HOLD, chunk = Rig.CHAT, Puppet.STREAM_HEAD, Puppet.HOLD, Puppet.chunk
local OK = { Puppet.reply({ ok = true }) }
local ROLE = 'data: {"choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}\n\n'
local WORD = 'data: {"choices":[{"index":0,"delta":{"content":"Hi"}}]}\n\n'
local START = 'event: message_start\ndata: {"type":"message_start"}\n\n'

local function refusal(status, message)
  return { Puppet.reply({ error = { message = message or "no" } }, status, "Retry-After: 7\r\n") }
end

describe("a request that its engine cannot serve", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  --- Starts a puppet for each table of routes, under a policy that prefers them in order.
  local function serve(routes, config)
    for i, own in ipairs(routes) do
      rig:puppet(own[1] and { [CHAT] = own } or own).spec = ",labels.place=" .. i
    end
    rig:serve({ score = "return { score = function(w) return -(w.labels.place or 0) end }",
      config = config })
    return unpack(rig.engines)
  end

  local function tries()
    local counts = {}
    for i, engine in ipairs(rig.engines) do
      counts[i] = #engine:seen(CHAT)
    end
    return counts
  end

  it("moves past any number of 429s to the worker that has room", function()
    local full = refusal(429)
    serve({ full, full, full, full, full, OK })
    assert.same({ ok = true }, rig:post(Rig.chat("Hi")).json)
    assert.same({ 1, 1, 1, 1, 1, 1 }, tries())
  end)

  it("gets the engine's own 429 when all are full", function()
    serve({ refusal(429), refusal(429, "last") })
    local reply = rig:post(Rig.chat("Hi"))
    assert.same({ 429, "7", "last" },
      { reply.status, reply.headers["retry-after"], reply.json.error.message })
  end)

  it("moves on a 404 for an adapter, but not on one for its base", function()
    local models = Puppet.models("vllm", "m", { id = "a", owned_by = "vllm", parent = "m" })
    serve({ { [CHAT] = refusal(404), ["/v1/models"] = models },
      { [CHAT] = OK, ["/v1/models"] = models } })
    assert.equal(200, rig:post(Rig.chat("Hi", { model = "a" })).status)
    assert.equal(404, rig:post(Rig.chat("Hi")).status)
    assert.same({ 2, 1 }, tries())
  end)

  it("moves on a 400 only to a longer context", function()
    local function engine(max_model_len, steps)
      return { [CHAT] = steps, ["/v1/models"] = Puppet.models("vllm",
        { id = "m", owned_by = "vllm", max_model_len = max_model_len }) }
    end
    local _, _, _, long =
      serve({ engine(2048, refusal(400)), engine(2048, OK), engine(1024, OK), engine(8192, OK) })
    assert.equal(200, rig:post(Rig.chat("Hi")).status)
    long:set({ [CHAT] = refusal(400, "too long here too") })
    assert.equal("too long here too", rig:post(Rig.chat("Hi")).json.error.message)
    assert.same({ 2, 0, 0, 2 }, tries())
  end)

  local ERROR = 'event: error\ndata: {"type":"error","error":{"type":"internal_error"}}\n\n'
  for name, steps in pairs({
    ["keep-alive comments"] = { HEAD, chunk(": keep-alive\n\n"), HOLD, Puppet.CLOSE },
    ["a role"] = { HEAD, chunk(ROLE), HOLD, Puppet.RESET },
    ["message_start"] = { HEAD, chunk(START), HOLD, chunk(ERROR), Puppet.STREAM_END },
  }) do
    it("moves when a stream fails after only " .. name, function()
      local first = serve({ steps, OK }, "{ preamble_s = 600 }")
      local client = rig:open(Rig.chat("Hi", { stream = true }))
      first:await(CHAT)
      first:release()
      assert.same({ ok = true }, client:read().json)
    end)
  end

  it("has its preamble relayed whole with the first output", function()
    local first =
      serve({ { HEAD, chunk(": a\n\n"), chunk(ROLE), chunk(WORD), HOLD, Puppet.STREAM_END } },
      "{ preamble_s = 600 }")
    local client = rig:open(Rig.chat("Hi", { stream = true }))
    client:read_head()
    assert.equal(": a\n\n" .. ROLE .. WORD, client:read_chunk())
    first:release()
  end)

  it("has its keep-alives relayed after preamble_s, and is still counted as in prefill", function()
    local first =
      serve({ { HEAD, chunk(": a\n\n"), HOLD, chunk(WORD), HOLD } }, "{ preamble_s = 0.05 }")
    local client = rig:open(Rig.chat("Hi", { stream = true }))
    client:read_head()
    assert.equal(": a\n\n", client:read_chunk())
    assert.is_true(rig:load().pending_prefill_tokens > 0)
    first:release()
    assert.equal(WORD, client:read_chunk())
    process.wait_for(function() return rig:load().pending_prefill_tokens == 0 end)
  end)

  it("moves after first_output_s, and gets 504 when every engine is as slow", function()
    local first, second = serve({ { HEAD, HOLD }, OK }, "{ first_output_s = 1 }")
    assert.equal(second, select(2, rig:post(Rig.chat("Hi"))))
    process.wait_for(function() return first:state().left == 1 end, "the slow engine's cancel")

    second:set({ [CHAT] = { HOLD } })
    local reply = rig:post(Rig.chat("Hi"))
    assert.same({ 504, "engine_timeout" }, { reply.status, reply.json.error.code })
  end)

  it("has succeeded if its client leaves at [DONE]", function()
    serve({ { HEAD, chunk(WORD .. "data: [DONE]\n\n"), HOLD } })
    local client = rig:open(Rig.chat("Hi", { stream = true }))
    client:read_head()
    client:read_chunk()
    client:close()
    rig:await_active(0)
    assert.same({ 1, 0 }, { rig.router:metric("kvroute_proxy_requests_total", '"ok"'),
      rig.router:metric("kvroute_proxy_requests_total", '"cancelled"') })
  end)
end)
