local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")

local CHAT, words = Rig.CHAT, Rig.words

local function messages(turns)
  local list = {}
  for i, content in ipairs(turns) do
    list[i] = { role = i % 2 == 1 and "user" or "assistant", content = content }
  end
  return list
end

--- A body for each API, from the user's and the assistant's words in turn.
local BODIES = {
  [CHAT] = function(turns) return { messages = messages(turns), max_tokens = 2 } end,
  ["/v1/responses"] = function(turns) return { input = messages(turns), max_output_tokens = 2 } end,
  ["/v1/messages"] = function(turns) return { messages = messages(turns), max_tokens = 2 } end,
}

--- The chat on `topic` at its turn `number`.
local function chat(topic, number, fields, path)
  local turns = { words(topic, 400) }
  for i = 2, number do
    table.insert(turns, "Yes")
    table.insert(turns, words(topic .. "t" .. i, 50))
  end
  local body = BODIES[path or CHAT](turns)
  for name, value in pairs(fields or {}) do
    body[name] = value
  end
  return body
end

local function promised(reply)
  return tonumber(reply.headers["x-kvroute-cached-tokens"])
end

local function source(reply)
  return reply.headers["x-kvroute-tokens"]:match("^(%l+);wait_ms=%d+$")
end

describe("learning from tags", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local function post(...)
    local reply, engine = rig:post(...)
    assert.equal(200, reply.status)
    rig:settle()
    return reply, engine
  end

  --- Starts two engines, and lets the router see how each behaves.
  local function fleet(settings, options)
    rig:fleet(2, settings, options)
    local seen, count = {}, 0
    process.wait_for(function()
      count = count + 1
      seen[select(2, post(chat("warm" .. count, 1)))] = true
      return seen[rig.engines[1]] and seen[rig.engines[2]]
    end, "a request on each engine")
    return unpack(rig.engines)
  end

  local function calls(reason)
    return rig.router:metric("kvroute_proxy_tokenizer_calls_total", reason)
  end

  local function session_at(engine)
    return engine:stats().last_request.headers["x-session-id"]
  end

  --- Sends a turn, which must go to `home` and be promised what the engine holds.
  local function follow(home, body, path, headers)
    local truth = home:hit(body)
    local reply, chosen = post(body, path, headers)
    assert.same({ home.url, "learned", truth }, { chosen.url, source(reply), promised(reply) },
      http.encode(rig:decision(reply)))
    assert.is_true(truth >= 400)
    return reply
  end

  for path in pairs(BODIES) do
    it("places each turn on " .. path .. " exactly, and asks no tokenizer", function()
      fleet({ render = false })
      local before = calls()
      local first, home = post(chat("a", 1, nil, path), path)
      assert.equal("new", source(first))
      for turn = 2, 4 do
        local reply = follow(home, chat("a", turn, { stream = turn == 3 }, path), path)
        assert.equal("learned;wait_ms=0", reply.headers["x-kvroute-tokens"])
      end
      assert.equal(before, calls())
    end)
  end

  it("follows a text completion that grows", function()
    fleet()
    local path, text = "/v1/completions", words("a", 2000)
    local _, home = post({ prompt = text, max_tokens = 1 }, path)
    local body = { prompt = text .. " " .. words("b", 50), max_tokens = 1 }
    local truth = home:hit(body)
    local reply, chosen = post(body, path)
    assert.equal(home, chosen)
    assert.is_true(promised(reply) <= truth)
    assert.near(truth, promised(reply) + reply.headers["x-kvroute-guessed-tokens"], 0.15 * truth)
  end)

  it("follows a chat's blocks to another engine", function()
    local first, second = fleet({ blocks = 64 })
    local _, home = post(chat("a", 1))
    local other = home == first and second or first
    other:request("POST", CHAT, chat("a", 1))
    rig:settle() -- a place is forgotten once no engine is known to hold it
    home:request("POST", CHAT, BODIES[CHAT]({ words("evictor", 1010) }))
    rig:settle()
    assert.is_true(home:hit(chat("a", 2)) < 50)
    process.wait_for(function()
      return rig.router:metric("kvroute_guesses") == 0
    end, "the guess that the first engine has the chat to lapse")
    follow(other, chat("a", 2))
  end)

  it("promises nothing under another salt or other template arguments", function()
    fleet(nil, { "--tokens", "never" })
    post(chat("a", 1))
    assert.equal(0, promised((post(chat("a", 2, { cache_salt = "s" })))))
    assert.equal(0, promised((post(chat("a", 2, { chat_template_kwargs = { a = 1 } })))))
  end)

  it("asks first about a history that it has not seen, and says so", function()
    local home = fleet()
    home:request("POST", CHAT, chat("a", 1))
    rig:settle()
    local before = calls("unknown_text")
    local reply, chosen = post(chat("a", 2))

    local decision = rig:decision(reply)
    assert.same({ home.url, "render" }, { chosen.url, source(reply) })
    assert.same({ "render", true }, { decision.token_source, decision.tokenize_s > 0 })
    assert.equal(before + 1, calls("unknown_text"))
    follow(home, chat("a", 3))
    assert.equal(1, rig.router:metric("kvroute_proxy_token_wait_seconds_count", "learned"))
  end)

  it("asks an engine that echoes no tag behind the request, which does not wait", function()
    fleet({ echo_session = false })
    local _, home = post(chat("a", 1))
    for turn = 2, 3 do
      local before = rig.router:metric("kvroute_proxy_tokenizations_total")
      follow(home, chat("a", turn, { stream = turn == 2 }))
      process.wait_for(function()
        return rig.router:metric("kvroute_proxy_tokenizations_total") > before
      end, "the tokens")
    end
    for _, engine in ipairs(rig.engines) do
      engine:set({ tokenize_ms = 60000 })
    end
    local before = calls("behind")
    follow(home, chat("a", 4))
    assert.equal(before + 1, calls("behind"))
  end)

  it("sees a stream's hit with no usage in the reply", function()
    fleet()
    local function hits(kind)
      return rig.router:metric("kvroute_proxy_cached_tokens_total", kind)
    end
    local _, home = post(chat("a", 1))
    local reply = follow(home, chat("a", 2, { stream = true }))
    assert.is_nil(reply.body:find("cached_tokens"))

    process.wait_for(function() return hits("reported") > 0 end, "the hit")
    local hit = promised(reply)
    assert.same({ hit, hit, hit }, { hits("observed"), hits("reported"), hits("predicted") })
    assert.equal(hit, rig:decision(reply).delivered_tokens)
  end)

  it("ends an unstreamed request's prefill when its stores arrive", function()
    for _, engine in ipairs({ fleet() }) do
      engine:set({ token_ms = 60000 })
    end
    rig:open(chat("a", 1))
    process.wait_for(function()
      local load = rig:load()
      return load.active_requests == 1 and load.pending_prefill_tokens == 0
    end, "the prefill's end")
  end)

  describe("and a client's session id", function()
    for place, case in pairs({
      header = { headers = { ["x-session-id"] = "mine" }, header = "mine" },
      body = { fields = { session_id = "mine" } },
    }) do
      it("keeps its own in the " .. place .. ", and still learns", function()
        local function set_pace(token_ms)
          for _, engine in ipairs(rig.engines) do
            engine:set({ token_ms = token_ms })
          end
        end
        fleet()
        -- A store that is read long after its reply teaches nothing, so the reply waits for it.
        set_pace(100)
        local first = chat("a", 1, case.fields)
        first.max_tokens = 300
        local connection = rig:open(first, CHAT, case.headers)
        process.wait_for(function()
          return rig.router:metric("kvroute_learned_total", 'from="session"') == 1
        end, "the prompt's store")
        set_pace(0)
        assert.equal(200, connection:read().status)
        rig:settle()

        local home = rig.engines[rig.engines[1]:hit(first) > 0 and 1 or 2]
        assert.equal(case.header, session_at(home))
        follow(home, chat("a", 2, case.fields), CHAT, case.headers)
      end)
    end

    it("does not outrank the one in vllm_xargs", function()
      fleet()
      local _, home = post(chat("a", 1, { vllm_xargs = { session_id = "mine" } }))
      assert.is_nil(session_at(home))
    end)

    for _, mode in ipairs({ "learn", "ask" }) do
      it("never passes one that looks like a tag, with --tokens " .. mode, function()
        local tag = session_at(fleet())
        rig:stop()
        fleet(nil, { "--tokens", mode })

        local _, engine = post(chat("a", 1), CHAT, { ["x-session-id"] = tag })
        assert.not_equal(tag, session_at(engine))
        local escaped = ('{"sessio\\u006e_id":"\\u%04x%s",'):format(tag:byte(), tag:sub(2))
        _, engine = post(escaped .. http.encode(chat("b", 1)):sub(2))
        assert.same(chat("b", 1), http.decode(engine:stats().last_request.body))
        _, engine = post(chat("c", 1, { vllm_xargs = { session_id = tag } }))
        assert.is_string(session_at(engine))
        assert.equal(3, rig.router:metric("kvroute_proxy_replaced_tags_total"))
      end)
    end
  end)

  it("sends no tag with --tokens ask, and asks about each turn", function()
    fleet(nil, { "--tokens", "ask" })
    local _, home = post(chat("a", 1))
    local reply, chosen = post(chat("a", 2))
    assert.same({ home.url, "render" }, { chosen.url, source(reply) })
    assert.is_nil(session_at(home))
  end)

  it("learns with --tokens never, and asks about nothing", function()
    fleet(nil, { "--tokens", "never" })
    local reply, home = post(chat("a", 2))
    assert.equal("never_asks", rig:decision(reply).blind)
    follow(home, chat("a", 3))
    assert.equal(0, calls())
  end)

  it("learns from both legs of a pair", function()
    local prefiller, decoder = rig:engine({ nixl = true }), rig:engine({ nixl = true })
    prefiller.spec, decoder.spec = ",role=prefill", ",role=decode"
    rig:serve({ "--tokens", "never", score = "return { split = function() return true end }" })
    post(chat("a", 1))
    local reply = follow(decoder, chat("a", 2))

    assert.equal(prefiller.url, reply.headers["x-kvroute-prefill-worker"])
    assert.not_equal(session_at(prefiller), session_at(decoder))
    local tries = rig:decision(reply).tries
    assert.same({ 400, 400 }, { tries[1].cached_tokens, tries[2].cached_tokens })
  end)
end)
