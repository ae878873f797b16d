-- Other specs take the mock engine's word for what an engine does, so it is held to account here.

local Engine = require("tests.support.engine")
local http = require("tests.support.http")
local process = require("tests.support.process")

local RECORDING = "../shared/recordings/vllm-http.jsonl"
local SYSTEM = ("Answer briefly. "):rep(40)

local function chat(fields)
  local body = { messages = { { role = "system", content = SYSTEM } }, max_tokens = 8 }
  for name, value in pairs(fields or {}) do
    body[name] = value
  end
  return body
end

describe("the mock engine", function()
  local engine

  after_each(function() engine:stop() end)

  local function cached(body, headers)
    local reply = engine:request("POST", "/v1/chat/completions", body, headers)
    return reply.json.usage.prompt_tokens_details.cached_tokens
  end

  it("caches whole blocks, apart by salt, adapter and rank", function()
    engine = Engine.start({ ranks = 2, adapters = { "sql" } })
    local whole = #engine:tokens(chat()) - #engine:tokens(chat()) % 16

    assert.same({ 0, whole }, { cached(chat()), cached(chat()) })
    assert.same({ whole, 0 }, { engine:hit(chat(), 0), (engine:hit(chat(), 1)) })
    assert.equal(0, cached(chat({ cache_salt = "a" })))
    assert.equal(0, cached(chat({ model = "sql" })))
    assert.equal(0, cached(chat(), { ["X-data-parallel-rank"] = 1 }))
  end)

  it("caches its output, for the next turn", function()
    engine = Engine.start({ block_size = 1 })
    local body = chat()
    local reply = engine:request("POST", "/v1/chat/completions", body).json
    table.insert(body.messages, reply.choices[1].message)

    assert.equal(reply.usage.total_tokens, cached(body))
  end)

  it("overlooks reasoning_effort in /tokenize, but not in /render", function()
    engine = Engine.start()
    local body = chat({ reasoning_effort = "low" })

    assert.same(engine:tokens(chat()), engine:request("POST", "/tokenize", body).json.tokens)
    assert.are_not.same(engine:tokens(chat()), engine:tokens(body))
    assert.same(engine:tokens(body),
      engine:request("POST", "/v1/chat/completions/render", body).json.token_ids)
  end)

  it("sends a stream's head before its prefill, and aborts when the client leaves", function()
    engine = Engine.start({ paused = true })
    local connection = http.connect(engine.port)
    connection:send("POST", "/v1/chat/completions", chat({ stream = true }))

    assert.equal(200, connection:read_head().status)
    assert.same({ -1 }, engine:stats().last_seq)
    assert.is_false(engine:request("POST", "/reset_prefix_cache", "").json.success)
    connection:close()
    process.wait_for(function() return engine:stats().aborted == 1 end)
    assert.equal(0, engine:stats().running)
  end)

  it("restarts on the same ports, with nothing cached", function()
    engine = Engine.start()
    local before = { engine.url, engine.events, engine.replay }
    cached(chat())
    engine:restart()

    assert.same(before, { engine.url, engine.events, engine.replay })
    assert.equal(0, cached(chat()))
  end)

  it("fails or hangs on demand, while its health check passes", function()
    engine = Engine.start({ fail_status = 429 })
    assert.equal(429, engine:request("POST", "/v1/chat/completions", chat()).status)
    engine:set({ fail_status = 500, fail_in_stream = true })
    local reply = engine:request("POST", "/v1/chat/completions", chat({ stream = true }))
    assert.equal(200, reply.status)
    assert.matches('"role":"assistant".*data: {"error".*%[DONE%]', reply.body)

    engine:set({ fail_status = 0, hang = true })
    local connection = http.connect(engine.port)
    connection:send("POST", "/v1/chat/completions", chat())
    process.wait_for(function() return engine:stats().running == 1 end)
    assert.equal(200, engine:request("GET", "/health").status)
    assert.same({ 2, 0 }, { engine:stats().failed, engine:stats().completed })
    engine:set({ hang = false })
    assert.equal(200, connection:read_head().status)
    connection:close()
  end)

  describe("as a decoder", function()
    local prefiller

    before_each(function()
      engine, prefiller = Engine.start({ nixl = true }), Engine.start({ nixl = true })
    end)
    after_each(function() prefiller:stop() end)

    local function prefill()
      local body = chat({ max_tokens = 1, kv_transfer_params = { do_remote_decode = true } })
      return prefiller:request("POST", "/v1/chat/completions", body).json.kv_transfer_params
    end

    local function decode(handle, fields)
      local body = chat(fields)
      body.kv_transfer_params = handle
      return engine:request("POST", "/v1/chat/completions", body)
    end

    it("pulls a handle's blocks once, and reports the prefill worker's hit", function()
      local handle = prefill()
      assert.equal(1, prefiller:stats().leases)
      assert.equal(0, decode(handle).json.usage.prompt_tokens_details.cached_tokens)
      assert.same({ 0, 0 }, { prefiller:stats().leases, engine:stats().corruptions })
      assert.is_true(engine:hit(chat()) > 0)
      assert.equal(200, decode(handle).status)
      assert.equal(1, engine:stats().corruptions)
    end)

    it("frees the blocks of a call that it refuses", function()
      assert.equal(404, decode(prefill(), { model = "other" }).status)
      process.wait_for(function() return prefiller:stats().leases == 0 end)
    end)

    it("fails a call whose prefill worker has restarted", function()
      local handle = prefill()
      prefiller:restart()
      assert.equal(500, decode(handle).status)
      assert.equal(0, engine:stats().corruptions)
    end)

    it("fails a call whose prefill worker died, and exits on half a handle", function()
      local handle = prefill()
      prefiller:kill()
      assert.equal(500, decode(handle).status)
      assert.equal(0, engine:hit(chat()))
      assert.equal(500, decode({ do_remote_prefill = true }).status)
      engine.process:wait()
      engine:kill() -- so that it is not asked to stop
    end)
  end)

  local function assert_fields_within(ours, real, place)
    if ours == http.null or real == http.null then
      return
    end
    assert.equal(type(real), type(ours), place)
    for name, value in pairs(type(ours) == "table" and ours or {}) do
      -- Lists differ in length, so each item is held to the first.
      assert_fields_within(value, real[type(name) == "number" and 1 or name], place .. "." .. name)
    end
  end

  local function documents(body)
    local list = {}
    for data in body:gmatch("data: (%b{})\n") do
      table.insert(list, http.decode(data))
    end
    return list[1] and list or { body:find("^[%[{]") and http.decode(body) or nil }
  end

  local function replay(exchange)
    local request = exchange.request ~= http.null and exchange.request or nil
    if type(request) == "table" then
      request.model = request.model == "tiny" and "smol" or request.model
    end
    engine:set({ render = exchange.status ~= 403 })
    local reply = engine:request(exchange.method, exchange.path, request, exchange.request_headers)
    assert.equal(exchange.status, reply.status, exchange.about)
    local ours = documents(reply.body)
    local real = documents(exchange.body or table.concat(exchange.chunks))
    assert.equal(#real, #ours, exchange.about)
    for i = 1, #real do
      assert_fields_within(ours[i], real[i], exchange.about)
    end
  end

  local recording = process.read_file(RECORDING)
  local title = "answers with a real vLLM's statuses, fields and number of chunks"
  if not recording then
    return pending(title .. " (needs " .. RECORDING .. ")")
  end
  it(title, function()
    engine = Engine.start({ model = "smol", adapters = { "sql" }, max_model_len = 2048 })
    local replayed = 0
    for line in recording:gmatch("[^\n]+") do
      local exchange = http.decode(line)
      if not (exchange.path:find("count_tokens") or exchange.about:find("tool parser")) then
        replay(exchange)
        replayed = replayed + 1
      end
    end
    assert.is_true(replayed > 40)
  end)
end)
