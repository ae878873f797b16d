local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")

local CHAT, words = Rig.CHAT, Rig.words
local OK = { Puppet.reply({}) }

describe("the name that a request gives as its model", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local function engine(owner, ...)
    return rig:puppet({ ["/v1/models"] = Puppet.models(owner, ...), [CHAT] = OK })
  end

  local function candidates(model)
    local reply = rig:post(Rig.chat("Hi", { model = model }))
    assert.equal(200, reply.status)
    return rig:decision(reply).candidate_count
  end

  it("reaches every worker that lists it, in any position", function()
    engine("vllm", "v1", "prod")
    engine("vllm", "v2", "prod")
    engine("vllm", "prod", "v2")
    rig:serve()
    assert.same({ 3, 2, 1 }, { candidates("prod"), candidates("v2"), candidates("v1") })
  end)

  it("is completed as Ollama does, whichever model each host lists first", function()
    engine("library", "new:latest", "one:latest")
    engine("library", "one:latest", "two:1b")
    rig:serve()
    assert.same({ 2, 2, 1 }, { candidates("one"), candidates("one:latest"), candidates("new") })
    assert.equal(404, rig:post(Rig.chat("Hi", { model = "two" })).status)
  end)

  it("finds the SGLang that has just loaded an adapter", function()
    engine("sglang", "m")
    local holder = engine("sglang", "m")
    rig:serve()
    holder:set({ ["/v1/models"] = Puppet.models("sglang", "m", { id = "new", parent = "m" }) })
    assert.equal(1, candidates("m:new"))
    assert.equal(1, #holder:seen(CHAT))
  end)

  it("reaches a resolver, and then any worker of the model may load the adapter", function()
    local holder = engine("vllm", "m")
    engine("vllm", "m")
    rig:serve({ score = "return { score = function(w) return w.has_adapter and 1 or 0 end }" })
    assert.equal(2, candidates("lazy"))

    holder:set({ ["/v1/models"] = Puppet.models("vllm", "m", { id = "lazy", parent = "m" }) })
    process.wait_for(function()
      rig:post(Rig.chat("Hi", { model = "other" .. os.clock() })) -- has the lists read again
      return rig.router:proxy("GET", "/v1/models/lazy").status == 200
    end, "the adapter's listing")
    local decision = rig:decision((rig:post(Rig.chat("Hi", { model = "lazy" }))))
    assert.same({ holder.url, 2, 1 }, { decision.worker, decision.candidate_count, decision.score })
  end)

  it("is tried on one engine alone if it is misspelt", function()
    for _ = 1, 3 do
      rig:puppet({ [CHAT] = { Puppet.reply({ error = { message = "no such model" } }, 404) } })
    end
    rig:serve()
    assert.equal("model_not_found", rig:post(Rig.chat("Hi", { model = "typo" })).json.error.code)
    local tries = 0
    for _, puppet in ipairs(rig.engines) do
      tries = tries + #puppet:seen(CHAT)
    end
    assert.equal(1, tries)
  end)
end)

describe("a training job's requests", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  --- Two SGLangs. The second publishes a mock engine's events, and holds `prompt`.
  local function sglang_fleet(prompt)
    local cache = rig:engine()
    local tokens = cache:tokens({ prompt = prompt })
    local routes = {
      ["/v1/models"] = Puppet.models("sglang", "m"),
      ["/tokenize"] = { Puppet.reply({ tokens = tokens }) },
      ["/generate"] = OK,
      [CHAT] = OK,
    }
    rig:puppet(routes)
    local holder = rig:puppet(routes)
    holder.spec, cache.spec = ",events=" .. cache.events[1], ",routing_group=unused"
    rig:serve()
    cache:await_subscribers(2)
    cache:request("POST", "/v1/completions", { prompt = prompt, max_tokens = 1 })
    rig.router:settle(holder.url, cache:stats().last_seq[1], 0)
    return holder, tokens
  end

  local function last_question()
    local seen = {}
    for i = 2, 3 do
      for _, request in ipairs(rig.engines[i]:seen("/tokenize")) do
        seen[#seen + 1] = request.body:find("ax1") and http.decode(request.body) or nil
      end
    end
    assert.equal(1, #seen)
    return seen[1]
  end

  local function assert_hit(holder, body, path)
    local reply, chosen = rig:post(body, path)
    assert.same({ holder.url, "96" }, { chosen.url, reply.headers["x-kvroute-cached-tokens"] })
  end

  it("go to the cache of their token ids, or of a list's first text", function()
    local holder, tokens = sglang_fleet(words("a", 100))
    assert_hit(holder, { input_ids = tokens }, "/generate")
    assert_hit(holder, { input_ids = { tokens, { 1 } } }, "/generate")
    assert_hit(holder, { text = { words("a", 100), "another" } }, "/generate")
    assert.same({ prompt = words("a", 100) }, last_question())
  end)

  it("are tokenized without `stream`, which SGLang's /tokenize refuses", function()
    local holder = sglang_fleet(words("a", 100))
    local streamed = { stream = true, stream_options = { include_usage = true } }
    assert_hit(holder, Rig.chat(words("a", 100), streamed))
    assert.same(Rig.chat(words("a", 100)), last_question())
  end)

  it("are booked whole", function()
    local path = "/inference/v1/generate"
    local engine = rig:puppet({ [path] = { Puppet.HOLD }, ["/v1/completions"] = { Puppet.HOLD } })
    rig:serve()
    rig:open({ prompt = { { 1, 2, 3 }, { 4, 5 } }, n = 3 }, "/v1/completions")
    engine:await("/v1/completions")
    assert.same({ 6, 5 }, { rig:load().active_requests, rig:load().pending_prefill_tokens })
    rig:open({ token_ids = { 6, 7 }, sampling_params = { n = 4 } }, path)
    engine:await(path)
    assert.same({ 10, 7 }, { rig:load().active_requests, rig:load().pending_prefill_tokens })
  end)
end)
