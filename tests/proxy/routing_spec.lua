local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")

local CHAT, words = Rig.CHAT, Rig.words
local OK = { Puppet.reply({}) }

local BODIES = {
  [CHAT] = function(text) return Rig.chat(text) end,
  ["/v1/completions"] = function(text) return { model = "m", prompt = text, max_tokens = 2 } end,
  ["/v1/responses"] = function(text) return { input = text, max_output_tokens = 2 } end,
  ["/v1/messages"] = function(text)
    return { model = "m", messages = { { role = "user", content = text } }, max_tokens = 2 }
  end,
}

local function cached(reply)
  return tonumber(reply.headers["x-kvroute-cached-tokens"])
end

local function reported(reply)
  return reply.json.usage.prompt_tokens_details.cached_tokens
end

describe("the proxy's routing", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  --- Caches a prompt behind the router's back, so that only events can tell of it.
  local function warm(engine, body, path, headers)
    assert.equal(200, engine:request("POST", path or CHAT, body, headers).status)
    if rig.router then
      rig:settle()
    end
  end

  --- Leaves requests in flight on paused engines, and returns how many each has.
  local function burst(count, body_of, path)
    for i = 1, count do
      rig:open(body_of(i), path)
    end
    return process.wait_for(function()
      local running, total = {}, 0
      for i, engine in ipairs(rig.engines) do
        running[i] = engine:stats().running
        total = total + running[i]
      end
      table.sort(running)
      return total == count and running
    end, "the burst to reach the engines")
  end

  local function blindness(body, path)
    return rig:decision((rig:post(body, path))).blind
  end

  for path, body_of in pairs(BODIES) do
    it("sends " .. path .. " to the engine that holds its prefix", function()
      for i, engine in ipairs({ rig:fleet(3) }) do
        warm(engine, body_of(words(i, 100)), path)
      end
      for i, engine in ipairs(rig.engines) do
        local body = body_of(words(i, 100) .. " and more")
        local truth = engine:hit(body)
        local reply, chosen = rig:post(body, path)
        assert.same({ engine.url, truth }, { chosen.url, cached(reply) })
        assert.same({ 96, 96 }, { truth, rig:decision(reply).delivered_tokens })
      end
    end)
  end

  it("asks no engine about a prompt of token ids", function()
    local first, second = rig:fleet(2)
    local body = { prompt = second:tokens({ prompt = words("a", 64) }), max_tokens = 1 }
    warm(second, body, "/v1/completions")

    local reply, chosen = rig:post(body, "/v1/completions")
    assert.equal(second, chosen)
    assert.same({ 48, 48 }, { cached(reply), reported(reply) }) -- the last token is computed
    assert.equal(0, rig.router:metric("kvroute_proxy_tokenizations_total"))
    assert.equal(0, first:stats().requests)
  end)

  it("sends the chosen rank in its header", function()
    local engine = rig:fleet(1, { ranks = 3 })
    for rank = 0, 2 do
      warm(engine, Rig.chat(words(rank, 100)), CHAT, { ["x-data-parallel-rank"] = rank })
    end
    for rank = 0, 2 do
      local reply = rig:post(Rig.chat(words(rank, 100)))
      assert.equal(tostring(rank), engine:stats().last_request.headers["x-data-parallel-rank"])
      assert.same({ tostring(rank), 96 }, { reply.headers["x-kvroute-dp-rank"], reported(reply) })
    end
  end)

  it("keeps adapters and salts apart", function()
    local kinds = { {}, { model = "sql" }, { cache_salt = "a" }, { cache_salt = "b" } }
    for i, engine in ipairs({ rig:fleet(#kinds, { adapters = { "sql" } }) }) do
      warm(engine, Rig.chat(words("a", 100), kinds[i]))
    end
    for i, engine in ipairs(rig.engines) do
      local reply, chosen = rig:post(Rig.chat(words("a", 100), kinds[i]))
      assert.same({ engine.url, 96, 96 }, { chosen.url, cached(reply), reported(reply) })
    end
    assert.equal(0, cached((rig:post(Rig.chat(words("a", 100), { cache_salt = "c" })))))
  end)

  it("sends other inference paths by load", function()
    rig:fleet(2, { paused = true })
    burst(1, function() return Rig.chat(words("a", 100)) end)

    for _ = 1, 4 do
      local reply, chosen = rig:post({ model = "m", input = words("a", 100) }, "/v1/embeddings")
      assert.same({ 200, 0 }, { reply.status, chosen:stats().running })
    end
  end)

  it("reads a body that starts with a byte order mark", function()
    rig:puppet({ [CHAT] = OK })
    rig:puppet({ [CHAT] = OK, ["/v1/models"] = Puppet.models("vllm", "other") })
    rig:serve()
    local body = "\239\187\191" .. http.encode(Rig.chat("Hi", { model = "other" }))
    rig:post(body)
    assert.equal(body, rig.engines[2]:await(CHAT).body)
  end)

  it("finds the model of an upload", function()
    local path = "/v1/audio/transcriptions"
    rig:puppet()
    local ears = rig:puppet({ ["/v1/models"] = Puppet.models("vllm", "ears"), [path] = OK })
    rig:serve()
    local form = '--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nears\r\n--b--\r\n'

    local reply = rig:post(form, path, { ["content-type"] = "multipart/form-data; boundary=b" })
    assert.equal(200, reply.status)
    assert.equal(form, ears:await(path).body)
  end)

  describe("of stored responses", function()
    local function follow(id)
      return rig:post({ input = "And?", previous_response_id = id }, "/v1/responses")
    end

    for _, stream in ipairs({ false, true }) do
      it("keeps a previous_response_id with its worker, stream = " .. tostring(stream), function()
        rig:fleet(3)
        for i = 1, 4 do
          local first, home = rig:post({ input = words(i, 5), stream = stream }, "/v1/responses")
          local reply, chosen = follow(first.body:match('"(resp_%x+)"'))
          assert.same({ 200, home.url }, { reply.status, chosen.url })
        end
        assert.equal(0, rig.router:metric("kvroute_proxy_retries_total"))
      end)
    end

    it("searches for one that it did not relay", function()
      for _, home in ipairs({ rig:fleet(3) }) do
        local first = home:request("POST", "/v1/responses", { input = "Hi" })
        local reply, chosen = follow(first.json.id)
        assert.same({ 200, home.url }, { reply.status, chosen.url })
      end
      assert.equal(404, follow("resp_none").status)
    end)

    it("says so when its worker is down", function()
      rig:fleet(2)
      local first, home = rig:post({ input = "Hi" }, "/v1/responses")
      home:kill()
      rig:await_health(home, "down")
      assert.matches("holds the earlier response is down", follow(first.json.id).json.error.message)
    end)

    it("fetches and cancels one where it is", function()
      local path, stored = "/v1/responses/resp_1", { Puppet.reply({ id = "resp_1" }) }
      rig:puppet()
      local home = rig:puppet({ [path] = stored, [path .. "/cancel"] = stored })
      rig:serve()
      assert.equal(home, rig:engine_of(rig.router:proxy("GET", path)))
      assert.equal(home, select(2, rig:post("", path .. "/cancel")))
    end)
  end)

  describe("with --tokens ask", function()
    local function fleet(settings, ...)
      return rig:fleet(2, settings, { "--tokens", "ask", ... })
    end

    local function tokenizations(source)
      return rig.router:metric("kvroute_proxy_tokenizations_total", source)
    end

    it("asks /render once, and remembers the answer", function()
      fleet()
      rig:post(Rig.chat("Hi"))
      rig:post(Rig.chat("Hi", { temperature = 1, stream = true }))
      assert.same({ 1, 1 }, { tokenizations("render"), tokenizations("memory") })
      rig:post(Rig.chat("Hi", { chat_template_kwargs = { thinking = true } }))
      assert.equal(2, tokenizations("render"))
    end)

    it("asks /tokenize only about what it handles faithfully", function()
      fleet({ render = false })
      assert.equal(http.null, blindness(Rig.chat("Hi")))
      assert.equal(1, tokenizations('"tokenize"'))

      local past = Rig.chat({ "Be brief.", "Hi", "Hello", "Why?" })
      past.messages[3].reasoning_content = "Hm."
      for _, body in ipairs({
        past,
        Rig.chat("Hi", { reasoning_effort = "low" }),
        Rig.chat("Hi", { documents = { { text = "a" } } }),
        Rig.chat("Hi", { truncate_prompt_tokens = 3 }),
      }) do
        assert.equal("needs_render", blindness(body))
      end
      assert.equal("needs_render", blindness({ input = "Hi" }, "/v1/responses"))
      assert.equal(5, rig.router:metric("kvroute_proxy_blind_requests_total", "needs_render"))
      rig.router:wait_for_log("placed by its text %(needs_render%).*%-%-enable%-scale%-out")
    end)

    it("falls back to /tokenize when /render goes away", function()
      for _, engine in ipairs({ fleet() }) do
        engine:set({ render = false })
      end
      assert.equal(http.null, blindness(Rig.chat("Hi")))
      assert.equal(1, tokenizations('"tokenize"'))
    end)

    it("does not ask where they could not change the choice, or match", function()
      local first = fleet()
      local picture = { { type = "image_url", image_url = { url = "data:,x" } } }
      assert.equal("media", blindness(Rig.chat({ "Be brief.", picture })))
      first:kill()
      rig:await_health(first, "down")
      assert.equal("one_worker", blindness(Rig.chat("Hi")))
      assert.equal(0, tokenizations())
    end)

    it("lets a hung tokenizer delay no other request", function()
      for _, engine in ipairs({ fleet() }) do
        engine:set({ tokenize_ms = 60000 })
      end
      rig:open(Rig.chat("Hi"))
      rig:await_active(1)
      assert.equal(200, rig:post({ prompt = { 1, 2, 3 } }, "/v1/completions").status)

      for _, engine in ipairs(rig.engines) do
        engine:set({ tokenize_ms = 0 })
      end
      assert.equal(http.null, blindness(Rig.chat("Another")))
      assert.equal(1, rig.router:metric("kvroute_proxy_active_requests"))
    end)

    it("waits only until the deadline, places by text, and then stops asking", function()
      for _, engine in ipairs({ fleet(nil, "--tokenize-timeout", "0.05") }) do
        engine:set({ tokenize_ms = 60000 })
      end
      local first, home = rig:post(Rig.chat(words("a", 100)))
      assert.same({ 200, "tokenizer_timeout" }, { first.status, rig:decision(first).blind })
      for _ = 1, 6 do
        assert.equal(home, select(2, rig:post(Rig.chat(words("a", 100)))))
      end
      assert.equal("tokenizer_busy", blindness(Rig.chat("Hi")))
    end)

    it("turns from a tokenizer that was late to one that is not", function()
      fleet(nil, "--tokenize-timeout", "2"):set({ tokenize_ms = 60000 })
      for i = 1, 8 do
        rig:post(Rig.chat(words(i, 5)))
      end
      assert.equal(7, tokenizations())
      assert.equal(1, rig.router:metric("kvroute_proxy_blind_requests_total"))
    end)
  end)

  for name, settings in pairs({
    ["no events"] = { events = false },
    ["no tokenizer"] = { render = false, tokenize = false },
  }) do
    it("follows each chat's own history with " .. name, function()
      rig:fleet(3, settings, { "--tokens", "ask" })
      local system = words("system", 300)
      local function set(action, engine)
        rig.router:call("POST", action, { instance_id = rig.router:worker(engine.url).instance_id })
      end
      local homes = {}
      for i = 1, 3 do -- one chat for each engine, all under the one system prompt
        homes[i] = select(2, rig:post(Rig.chat({ system, "Question " .. i })))
        set("/drain", homes[i])
      end
      for _, home in ipairs(homes) do
        set("/undrain", home)
      end

      for i, home in ipairs(homes) do
        local reply, chosen = rig:post(Rig.chat({ system, "Question " .. i, "Answer", "Why?" }))
        assert.same({ home.url, 0 }, { chosen.url, cached(reply) })
        assert.is_true(tonumber(reply.headers["x-kvroute-guessed-tokens"]) > 300)
      end
    end)
  end

  it("keeps its guesses within their memory", function()
    rig:puppet({ [CHAT] = OK })
    rig:serve({ config = "{ guess_mb = 1 }" })
    local client, turns = rig:connect(), {}
    for i = 1, 60 do
      for turn = 1, 500 do
        turns[turn] = i .. "." .. turn
      end
      assert.equal(200, client:request("POST", CHAT, Rig.chat(turns)).status)
    end
    local bytes = rig.router:metric("kvroute_guess_bytes")
    assert.is_true(bytes > 2 ^ 19 and bytes <= 2 ^ 20, bytes)
  end)

  it("keeps its guesses on joining a warm fleet with no replay", function()
    local system = words("system", 200)
    for _ = 1, 2 do
      warm(rig:engine({ replay = false }), Rig.chat({ system, "Hi" }))
    end
    rig:serve({ config = "{ confirm_s = 0.05 }" })
    for _, engine in ipairs(rig.engines) do
      engine:request("POST", CHAT, Rig.chat({ system, words("orphan", 40) }))
    end
    rig:settle()
    local homes = {}
    for i = 1, 6 do
      homes[i] = select(2, rig:post(Rig.chat({ system, words(i, 64) })))
    end
    rig:settle()
    process.wait_for(function() -- for several times the life of a guess that events could confirm
      return rig.router:call("GET", "/decisions")[1].age_s > 0.5
    end)

    for i, home in ipairs(homes) do
      local reply, chosen = rig:post(Rig.chat({ system, words(i, 64), "Yes", "Why?" }))
      assert.same({ home.url, 0 }, { chosen.url, cached(reply) })
      assert.is_true(reported(reply) >= 256)
      assert.is_true(rig:decision(reply).guessed_tokens >= 256)
    end
  end)

  it("otherwise lets a guess go, once events have had time to confirm it", function()
    rig:fleet(2, { blocks = 16 }, { "--tokens", "ask", config = "{ confirm_s = 0.05 }" })
    local _, home = rig:post(Rig.chat(words("a", 200)))
    warm(home, Rig.chat({ words("b", 250), "Hi" }))
    process.wait_for(function() return rig.router:metric("kvroute_guesses") == 1 end) -- of its text

    local decision = rig:decision((rig:post(Rig.chat(words("a", 200)))))
    assert.same({ 0, 0 }, { decision.cached_tokens, decision.guessed_tokens })
  end)

  describe("under load", function()
    it("books at the pick, eases at the first output, and releases at the end", function()
      local HOLD, event = Puppet.HOLD, Puppet.chunk("data: {}\n\n")
      local path = "/v1/completions"
      local steps = { Puppet.STREAM_HEAD, HOLD, event, HOLD, Puppet.STREAM_END }
      local engine = rig:puppet({ [path] = steps })
      local function load()
        local total = rig:load()
        return { total.active_requests, total.active_tokens, total.pending_prefill_tokens }
      end
      rig:serve()
      local client = rig:open({ prompt = { 1, 2, 3, 4, 5 }, stream = true }, path)
      engine:await(path)
      assert.same({ 1, 5, 5 }, load())

      engine:release()
      local head = client:read_head()
      assert.same({ 1, 5, 0 }, load())

      engine:release()
      client:read_body(head)
      assert.same({ 0, 0, 0 }, load())
    end)

    it("spreads a burst of unrelated prompts evenly", function()
      rig:fleet(4, { paused = true })
      local running = burst(32, function(i) return Rig.chat({ words(i, 200), "Hi" }) end)
      assert.same({ 8, 8, 8, 8 }, running)
    end)

    for name, settings in pairs({ tokens = {}, text = { events = false } }) do
      it("keeps siblings with one long new prefix together, by " .. name, function()
        settings.paused = true
        rig:fleet(4, settings)
        local served = {} -- by each worker, since the default hands work to one that has had none
        for i = 1, 4 do
          served[i] = rig.router:route({ i }, { reserve = true }).reservation_id
        end
        for _, id in ipairs(served) do
          rig.router:call("DELETE", "/reservations/" .. id)
        end
        local shared = words("shared", 4000)
        local running = burst(6, function(i) return Rig.chat({ shared, words(i, 20) }) end)
        assert.same({ 0, 0, 0, 6 }, running)
      end)
    end

    it("spills a hot prefix to other workers", function()
      local hot = words("hot", 500)
      warm(rig:fleet(3), Rig.chat({ hot, "Hi" }))
      for _, engine in ipairs(rig.engines) do
        engine:set({ paused = true })
      end
      local running = burst(60, function(i) return Rig.chat({ hot, words(i, 100) }) end)
      assert.is_true(running[1] >= 10, table.concat(running, " "))
    end)
  end)
end)
