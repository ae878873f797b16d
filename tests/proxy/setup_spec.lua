local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")

local CHAT = Rig.CHAT
local OK = { Puppet.reply({}) }

describe("setting a worker up by its URL", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local function advice(engine)
    return rig.router:wait_for_log(engine.port .. ": routing is ([^\n]+)")
  end

  --- Waits until the policy sees the figure for the rank, and returns all that it sees.
  local function await_figure(rank, name, value)
    return process.wait_for(function()
      for _, candidate in ipairs(rig.router:route({ 1 }, { explain = true }).candidates) do
        if candidate.dp_rank == rank and candidate[name] == value then
          return candidate
        end
      end
    end, name)
  end

  local function listed()
    local names = {}
    for i, model in ipairs(rig.router:proxy("GET", "/v1/models").json.data) do
      names[i] = model.id
    end
    table.sort(names)
    return names
  end

  it("learns the model, adapters, ranks and event endpoints", function()
    local engine = rig:fleet(1, { model = "base", adapters = { "sql" }, ranks = 2 })
    local worker = rig.router:worker(engine.url)

    assert.same({ "base", { "sql" } }, { worker.model_name, worker.adapters })
    assert.same({ ["0"] = engine.events[1], ["1"] = engine.events[2] }, worker.endpoints)
    assert.equal(engine.replay[2], worker.listeners["1"].replay_endpoint)
  end)

  it("keeps trying while the engine starts", function()
    local engine = rig:engine()
    engine:kill()
    rig:serve({ no_wait = true }):wait_for_log("is not ready %(Connection refused%)")
    assert.equal(503, rig:post(Rig.chat("Hi")).status)

    engine:restart()
    rig:await_health(engine, "up")
    assert.equal(200, rig:post(Rig.chat("Hi")).status)
  end)

  it("holds a request that comes before the engine has been asked", function()
    local engine = rig:puppet({ ["/health"] = { Puppet.HOLD, OK[1] }, [CHAT] = OK })
    rig:serve({ no_wait = true })
    local client = rig:open(Rig.chat("Hi"))
    engine:await("/health")
    engine:set({ ["/health"] = OK })
    engine:release()
    assert.equal(200, client:read().status)
  end)

  it("says whether routing is exact, and which flag would make it so", function()
    local exact, no_render = rig:engine(), rig:engine({ render = false })
    local no_events = rig:engine({ events = false })
    local sglang = rig:puppet({ ["/v1/models"] = Puppet.models("sglang", "m") })
    local outward = rig:puppet({
      ["/kv_event_sources"] = { Puppet.reply({ ["0"] = { endpoint = "tcp://127.0.0.1:1" } }) },
    })
    rig:serve()

    assert.equal("exact, from its KV events; prompts are learned from their tags, or from /render "
      .. "if it echoes none", advice(exact))
    assert.matches("^exact.*learned from their tags.*/tokenize", advice(no_render))
    assert.matches("^guessed.*%-%-kv%-events%-config '{\"enable_kv_cache_events", advice(no_events))
    assert.matches("^guessed.*%-%-kv%-events%-config '{\"publisher", advice(sglang))
    assert.matches("^guessed.*connects out", advice(outward))
  end)

  it("takes events from the flag for an engine that names none", function()
    local engine = rig:engine({ discovery = false })
    engine.spec = ",events=" .. engine.events[1]
    rig:serve()
    assert.matches("^exact", advice(engine))
  end)

  it("avoids an engine while it is unhealthy", function()
    local sick, well = rig:fleet(2)
    sick:set({ healthy = false })
    rig:await_health(sick, "down")
    for i = 1, 6 do
      assert.equal(well, select(2, rig:post(Rig.chat(Rig.words(i, 20)))))
    end
    sick:set({ healthy = true })
    rig:await_health(sick, "up")
  end)

  it("avoids an engine while it sleeps", function()
    local state = 'vllm:engine_sleep_state{engine="0",sleep_state="awake"} %d.0\n'
    local engine = rig:puppet()
    rig:serve()
    engine:set({ ["/metrics"] = { Puppet.reply(state:format(0)) } })
    rig:await_health(engine, "down")
    engine:set({ ["/metrics"] = { Puppet.reply(state:format(1)) } })
    rig:await_health(engine, "up")
  end)

  it("polls the engine's load, and takes a stale figure to be unknown", function()
    local engine = rig:fleet(1, { paused = true }, { config = "{ engine_report_s = 2 }" })
    local direct = assert(http.connect(engine.port))
    finally(function() direct:close() end)
    direct:send("POST", CHAT, Rig.chat("Hi"))

    local seen = await_figure(0, "engine_waiting", 1)
    assert.same({ 0, 4096 * 16 }, { seen.active_requests, seen.capacity_tokens })
    engine:set({ metrics = false })
    await_figure(0, "engine_waiting", http.null)
  end)

  it("uses key_file for its own calls, and the client's key for the client's", function()
    local key_file = process.temp_dir({ key = "sesame\r\n" }) .. "/key"
    for _ = 1, 2 do
      rig:engine({ api_key = "sesame" }).spec = ",key_file=" .. key_file
    end
    rig:serve()

    local allowed = rig:post(Rig.chat("Hi"), CHAT, { authorization = "Bearer sesame" })
    assert.same({ 200, http.null }, { allowed.status, rig:decision(allowed).blind })
    local refused = rig:post(Rig.chat("Hi"))
    assert.equal(401, refused.status)
    assert.is_nil(refused.headers["x-kvroute-cached-tokens"])
    assert.is_nil(rig.router:log():find("sesame"))
  end)

  it("says that an engine wants a key, and works once it has been replaced", function()
    local key_file = process.temp_dir({ key = "old" }) .. "/key"
    rig:engine({ api_key = "new" })
    rig:engine({ api_key = "new" }).spec = ",key_file=" .. key_file
    rig:serve({ no_wait = true })
    rig.router:wait_for_log("wants an API key: add key_file=")
    rig.router:wait_for_log("refuses the key in")

    process.write_file(key_file, "new")
    process.wait_for(function() return listed()[1] == "m" end)
  end)

  it("asks for tokens in the client's name if it has no key", function()
    for _ = 1, 2 do
      local engine = rig:engine({ api_key = "k" })
      engine.spec = ",model=m"
    end
    rig:serve()
    local reply = rig:post(Rig.chat("Hi"), CHAT, { authorization = "Bearer k" })
    assert.same({ 200, http.null }, { reply.status, rig:decision(reply).blind })
  end)

  it("merges the engines' models", function()
    rig:engine({ adapters = { "sql" } })
    rig:engine({ adapters = { "sql", "poems" } })
    rig:engine({ model = "org/other" })
    rig:serve()

    assert.same({ "m", "org/other", "poems", "sql" }, listed())
    assert.equal("m", rig.router:proxy("GET", "/v1/models/sql").json.parent)
    assert.equal("org/other", rig.router:proxy("GET", "/v1/models/org%2Fother").json.id)
    assert.equal(404, rig.router:proxy("GET", "/v1/models/none").status)
    assert.equal(rig.engines[3], select(2, rig:post(Rig.chat("Hi", { model = "org/other" }))))
    assert.equal(400, rig:post({ messages = {} }).status)
  end)

  it("lists them to a web page only after a preflight, which an engine answers", function()
    local engine = rig:puppet()
    rig:serve()
    local page = { origin = "http://127.0.0.1:1" }
    local function allowed()
      return rig.router:proxy("GET", "/v1/models", nil, page).headers["access-control-allow-origin"]
    end

    assert.is_nil(allowed())
    assert.equal(engine, rig:engine_of(rig.router:proxy("OPTIONS", "/v1/models", nil, page)))
    page.authorization = "Bearer k"
    assert.equal("*", allowed())
  end)

  it("serves an adapter as soon as an engine has loaded it", function()
    local _, holder = rig:fleet(2)
    holder:set({ adapters = { "fresh" } })
    assert.equal(holder, select(2, rig:post(Rig.chat("Hi", { model = "fresh" }))))
  end)

  it("reaches an engine behind a path", function()
    local models = Puppet.models("vllm", "m")
    local engine = rig:puppet({ ["/a/v1/models"] = models, ["/a" .. CHAT] = OK })
    engine.url = engine.url .. "/a"
    rig:serve()
    assert.equal(200, rig:post(Rig.chat("Hi")).status)
  end)

  it("names a vLLM rank by its place behind the URL", function()
    local engine = rig:puppet({
      ["/metrics"] = { Puppet.reply('vllm:num_requests_running{engine="4"} 0\n'
        .. 'vllm:num_requests_running{engine="5"} 0\n') },
      [CHAT] = OK,
    })
    rig:serve({ score = "return { score = function(worker) return worker.dp_rank end }" })

    local reply = rig:post(Rig.chat("Hi"))
    assert.equal("5", reply.headers["x-kvroute-dp-rank"])
    assert.equal("1", engine:await(CHAT).headers["x-data-parallel-rank"])
    assert.equal(2, rig:decision(reply).candidate_count)
  end)

  it("says so when an engine's answer makes no sense, and serves it all the same", function()
    rig:puppet({ ["/kv_event_sources"] = { Puppet.reply("<html>") }, [CHAT] = OK })
    rig:serve():wait_for_log("its /kv_event_sources makes no sense")
    assert.equal(200, rig:post(Rig.chat("Hi")).status)
  end)

  describe("for SGLang", function()
    local function sglang(routes, ...)
      routes["/v1/models"], routes[CHAT] = Puppet.models("sglang", "m", ...), OK
      return rig:puppet(routes)
    end

    it("reads the ranks and their events from /server_info", function()
      local publisher = rig:engine()
      local port = tonumber(publisher.events[1]:match("%d+$"))
      local events = { endpoint_host = "*", endpoint_port_base = port, dp_size = 1 }
      local engine = sglang({ ["/server_info"] = { Puppet.reply({ kv_events = events }) } })
      rig:serve()
      assert.same({ ["0"] = publisher.events[1] }, rig.router:worker(engine.url).endpoints)
      publisher:await_subscribers(2)
    end)

    it("reads its load from /v1/loads", function()
      local loads = {
        { dp_rank = 0, num_running_reqs = 3 },
        { dp_rank = 1, num_running_reqs = 7, token_usage = 0.5, max_total_num_tokens = 900 },
      }
      sglang({
        ["/server_info"] = { Puppet.reply({ dp_size = 2, kv_events = http.null }) },
        ["/v1/loads"] = { Puppet.reply({ loads = loads }) },
      })
      rig:serve()
      local seen = await_figure(1, "engine_running", 7)
      assert.same({ 0.5, 900 }, { seen.engine_kv_usage, seen.capacity_tokens })
    end)

    it("or else from /metrics", function()
      sglang({ ["/metrics"] = { Puppet.reply('sglang:num_queue_reqs{model_name="m"} 4.0\n') } })
      rig:serve()
      await_figure(0, "engine_waiting", 4)
    end)

    it("takes any model name, and finds adapters in both of its spellings", function()
      sglang({})
      local holder = sglang({}, { id = "sql", parent = "m" })
      rig:serve()

      assert.equal(http.null, rig:decision((rig:post(Rig.chat("Hi", { model = "any" })))).lora_name)
      local spellings = { { model = "m:sql" }, { model = "any:sql" }, { lora_path = "sql" } }
      for _, fields in ipairs(spellings) do
        local reply, engine = rig:post(Rig.chat("Hi", fields))
        assert.same({ holder.url, "sql" }, { engine.url, rig:decision(reply).lora_name })
      end
    end)
  end)

  it("serves Ollama, which has no /health and completes a model's name", function()
    local models = Puppet.models("library", "big:latest", "small:1b")
    rig:puppet({ ["/health"] = false, ["/v1/models"] = models, [CHAT] = OK })
    rig:serve()
    for _, model in ipairs({ "big", "big:latest", "small:1b" }) do
      assert.equal(200, rig:post(Rig.chat("Hi", { model = model })).status)
    end
  end)
end)
