-- What kvroute asks of each kind of engine, and what it makes of the answers.

local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local events = require("tests.support.events")
local process = require("tests.support.process")

local CHAT = Rig.CHAT
local OK = { Puppet.reply({}) }

local function page(body, status)
  return { Puppet.reply(body, status) }
end

describe("asking an engine about itself", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local function await_metric(value, name, ...)
    local labels = { ... }
    process.wait_for(function() return rig.router:metric(name, unpack(labels)) == value end, name)
  end

  local function guessed_tokens(body)
    return tonumber(rig:post(body).headers["x-kvroute-guessed-tokens"])
  end

  it("follows vLLM's events at the address that it got for port 0", function()
    local publisher = events.publisher()
    finally(function() publisher:close() end)
    rig:puppet({ ["/kv_event_sources"] = page({ ["0"] = { endpoint = publisher.endpoint } }) })
    rig:serve()
    publisher:await_subscriber()
    rig.router:wait_for_log("routing is exact, from its KV events; prompts are learned")
  end)

  it("knows vLLM by its other routes when a key hides its models", function()
    local engine = rig:puppet({
      ["/v1/models"] = page({}, 401),
      ["/metrics"] = page('vllm:num_requests_running{engine="2"} 0\n'),
      [CHAT] = OK,
    })
    engine.spec = ",model=m"
    rig:serve()
    assert.equal("2", rig:post(Rig.chat("Hi")).headers["x-kvroute-dp-rank"])
    assert.equal("0", engine:await(CHAT).headers["x-data-parallel-rank"])
  end)

  it("avoids a paused vLLM, unless every one is paused", function()
    local paused, other = rig:puppet({ [CHAT] = OK }), rig:puppet({ [CHAT] = OK })
    for _, engine in ipairs(rig.engines) do
      engine:set({ ["/is_paused"] = page({ is_paused = false }) })
    end
    rig:serve()
    paused:set({ ["/is_paused"] = page({ is_paused = true }) })
    rig:await_health(paused, "down")
    for i = 1, 6 do
      assert.equal(other, select(2, rig:post(Rig.chat(Rig.words(i, 20)))))
    end

    other:set({ ["/is_paused"] = page({ is_paused = true }) })
    rig:await_health(other, "down")
    assert.equal(200, rig:post(Rig.chat("Hi")).status)
    paused:set({ ["/is_paused"] = page({ is_paused = false }) })
    rig:await_health(paused, "up")
  end)

  it("reads TensorRT-LLM's load at its own path, and exports it by model", function()
    for waiting = 2, 3 do
      rig:puppet({
        ["/v1/models"] = Puppet.models("tensorrt_llm", "m"),
        ["/metrics"] = page("[]"),
        ["/prometheus/metrics"] = page(("trtllm_num_requests_waiting %d\n"):format(waiting)),
      })
    end
    rig:serve()
    await_metric(5, "kvroute_engine_waiting_requests", 'model="m"')
  end)

  for name, metrics in pairs({
    ["has no metrics"] = page({}, 501),
    ["is idle"] = page("llamacpp:requests_processing 0\n"),
  }) do
    it("lets a llama.cpp sleep that " .. name, function()
      local models = Puppet.models("llamacpp", "m")
      local engine = rig:puppet({ ["/v1/models"] = models, ["/metrics"] = metrics })
      rig:serve()
      engine:await("/health", 4)
      assert.equal(1, #engine:seen("/metrics"))
      for _, request in ipairs(engine:state().seen) do
        assert.equal("GET", request.method)
      end
    end)
  end

  it("keeps an engine's model while it is listed in any position", function()
    local engine = rig:puppet({ ["/v1/models"] = Puppet.models("library", "one:latest") })
    rig:serve()
    engine:set({ ["/v1/models"] = Puppet.models("library", "two:latest", "one:latest") })
    process.wait_for(function()
      return rig.router:proxy("GET", "/v1/models/two:latest").status == 200
    end, "the new model", 30)
    assert.equal("one:latest", rig.router:worker(engine.url).model_name)
  end)

  it("takes away the credit of an adapter that is reloaded from another path", function()
    local function listing(root)
      local kept = { id = "kept", parent = "m", root = "/kept" }
      return Puppet.models("vllm", "m", kept, { id = "tuned", parent = "m", root = root })
    end
    local publisher, prompt = events.publisher(), events.prompt()
    finally(function() publisher:close() end)
    local engine = rig:puppet({ ["/v1/models"] = listing("/step-1") })
    engine.spec = ",instance_id=1,events=" .. publisher.endpoint
    rig:serve()
    publisher:await_subscriber()
    for _, name in ipairs({ "tuned", "kept" }) do
      local fields = { lora_name = name, lora_id = 1, block_hashes = events.prompt().hashes }
      rig.router:settle(1, publisher:send(events.stored(prompt, fields)))
    end
    assert.equal(8, rig.router:query(prompt.tokens, { lora_name = "tuned" })["1"].gpu)

    engine:set({ ["/v1/models"] = listing("/step-2") })
    await_metric(1, "kvroute_adapters_forgotten_total")
    assert.is_nil(rig.router:query(prompt.tokens, { lora_name = "tuned" })["1"])
    assert.equal(8, rig.router:query(prompt.tokens, { lora_name = "kept" })["1"].gpu)
  end)

  it("tells SGLang's restart from another of its HTTP processes", function()
    local function started(at)
      return page({ process_start_time = at, loads = { { num_running_reqs = 0 } } })
    end
    local engine = rig:puppet({
      ["/v1/models"] = Puppet.models("sglang", "m"),
      ["/server_info"] = page({ dp_size = 1, tokenizer_worker_num = 4 }),
      ["/v1/loads"] = started(1000),
      [CHAT] = OK,
    })
    rig:serve()
    local body = Rig.chat(Rig.words("w", 300))
    rig:post(body)

    engine:await("/v1/loads")
    engine:set({ ["/v1/loads"] = started(1002) })
    engine:await("/v1/loads", #engine:seen("/v1/loads") + 2)
    assert.is_true(guessed_tokens(body) > 0)

    engine:set({ ["/v1/loads"] = started(2000) })
    process.wait_for(function() return guessed_tokens(body) == 0 end, "its guesses to go")
  end)

  it("asks for the models less than once a second, however many names are misspelt", function()
    local engine = rig:puppet({ ["/v1/models"] = Puppet.models("vllm", "m") })
    rig:puppet({ ["/v1/models"] = Puppet.models("vllm", "other") })
    rig:serve()
    local before, began = #engine:seen("/v1/models"), process.now()
    for i = 1, 3 do
      assert.equal(404, rig:post(Rig.chat("Hi", { model = "typo" .. i })).status)
    end
    local asked = #engine:seen("/v1/models") - before
    assert.is_true(asked >= 1 and asked <= 1 + process.now() - began)
  end)

  it("shows policies the length limit, and the series that engine_metrics names", function()
    rig:puppet({
      ["/v1/models"] = Puppet.models("vllm", { id = "m", owned_by = "vllm", max_model_len = 900 }),
      ["/metrics"] = page([[
vllm:num_requests_running{engine="0"} 0
vllm:num_requests_running{engine="1"} 0
preempted{engine="1",why="a"} 20
preempted{engine="1",why="b"} 30
temperature 7
]]),
    })
    rig:serve({
      config = '{ engine_metrics = { "preempted", "temperature" } }',
      score = [[return { score = function(worker)
        local metrics = worker.metrics
        return (worker.max_model_len or 0) + (metrics.preempted or 0) + (metrics.temperature or 0)
      end }]],
    })
    local scores = process.wait_for(function()
      local found = {}
      for _, candidate in ipairs(rig.router:route({ 1 }, { explain = true }).candidates) do
        found[candidate.dp_rank + 1] = candidate.score
      end
      return found[1] > 900 and found
    end, "the series")
    assert.same({ 907, 957 }, scores)
  end)

  it("learns SGLang's role, and follows a switch", function()
    local engine = rig:puppet({
      ["/v1/models"] = Puppet.models("sglang", "m", { id = "lora", parent = "m" }),
      ["/server_info"] = page({ dp_size = 1, disaggregation_mode = "prefill" }),
    })
    rig:serve()
    local worker = rig.router:worker(engine.url)
    assert.same({ "prefill", "sglang" }, { worker.role, worker.connector })

    engine:set({ ["/model_info"] = page({ disaggregation_mode = "decode" }) })
    process.wait_for(function()
      return rig.router:worker(engine.url).role == "decode"
    end, "the switch")
  end)

  it("asks Mooncake's bootstrap server for each rank's id, and warns until it has it", function()
    local bootstrap = Puppet.start({ ["/query"] = page("{}") })
    finally(function() bootstrap:stop() end)
    local engine = rig:puppet()
    engine.spec = ",role=prefill,connector=mooncake,bootstrap_port=" .. bootstrap.port
    rig:serve():wait_for_log("gave no engine ids %(it lists no rank%)")
    await_metric(1, "kvroute_worker_warnings", "no_engine_id")

    bootstrap:set({ ["/query"] = page({ ["0"] = { worker_addr = {}, engine_id = "e0" } }) })
    await_metric(0, "kvroute_worker_warnings", "no_engine_id")
  end)

  it("names a role or a connector that does not exist", function()
    rig:serve()
    for field, words in pairs({ role = "both, prefill or decode", connector = "nixl, mooncake" }) do
      local body = { url = "http://127.0.0.1:1", [field] = "x" }
      local reply = rig.router:request("POST", "/register", body)
      assert.matches(field .. ": expected " .. words, reply.json.error)
    end
    assert.equal(0, #rig.router:workers())
  end)
end)
