local Puppet = require("tests.proxy.puppet")
local events = require("tests.support.events")
local http = require("tests.support.http")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

local stored = events.stored

local function ranks_of(router, id_or_url)
  local ranks = {}
  for rank in pairs((router:worker(id_or_url) or {}).listeners or {}) do
    ranks[#ranks + 1] = rank
  end
  table.sort(ranks)
  return table.concat(ranks, " ")
end

local function await_ranks(router, url, ranks)
  process.wait_for(function() return ranks_of(router, url) == ranks end, "ranks " .. ranks)
end

describe("membership by the API", function()
  local router

  before_each(function() router = scene.router() end)
  after_each(scene.close)

  it("refuses a bad registration by name, and changes nothing", function()
    local publisher, prompt = scene.rank(router, 1), events.prompt()
    publisher:deliver(stored(prompt))
    local labels = {}
    for i = 1, 65 do
      labels["l" .. i] = "x"
    end

    for _, case in ipairs({
      { { instance_id = 1 }, 409, "dp_rank 0" },
      { { instance_id = 1, dp_rank = 1, model_name = "other" }, 409, "model_name" },
      { { instance_id = 1, dp_rank = 1, routing_group = "other" }, 409, "routing_group" },
      { { instance_id = http.null }, 422, "instance_id" },
      { { instance_id = -1 }, 422, "instance_id" },
      { { instance_id = "2" }, 422, "instance_id" },
      { { model_name = http.null }, 422, "model_name" },
      { { model_name = "a\0b" }, 422, "model_name" },
      { { endpoint = http.null }, 422, "endpoint" },
      { { dp_rank = 2 ^ 32 }, 422, "dp_rank" },
      { { copies = "bag" }, 422, "copies: expected 'count' or 'set'" },
      { { lookahead = 1 }, 422, "lookahead" },
      { { labels = "zone" }, 422, "labels" },
      { { labels = { zone = 1 } }, 422, "labels.zone" },
      { { labels = { [('"'):rep(200)] = "x" } }, 422, "a label's name" },
      { { labels = labels }, 422, "64 labels" },
      { { expiry_s = { tape = 1 } }, 422, "expiry_s.tape" },
      { { endpoint = "tcp://127.0.0.1" }, 400, "endpoint" },
      { { replay_endpoint = "no-scheme" }, 400, "replay_endpoint" },
      { { endpoint = publisher.endpoint, bind = true }, 400, "bind" },
      { { url = "ftp://" .. scene.address() }, 400, "url" },
      { { key_file = "key" }, 400, "key_file" },
    }) do
      local body = { instance_id = 2, model_name = "m", endpoint = publisher.endpoint }
      for name, value in pairs(case[1]) do
        body[name] = value
      end
      local reply = router:request("POST", "/register", body)
      assert.equal(case[2], reply.status, reply.body)
      assert.matches(case[3], reply.json.error, 1, true)
    end
    assert.equal(400, router:request("POST", "/register", '{"instance_id":').status)
    assert.same({ 1, "0" }, { #router:workers(), ranks_of(router, 1) })
    assert.equal(8, router:query(prompt.tokens)["1"].gpu)
  end)

  it("keeps all 64 bits of an id, and ignores unknown fields", function()
    local endpoint = scene.publisher().endpoint
    local body = '{"instance_id":%s,"model_name":"m","endpoint":"%s","tenant_id":{},"novelty":3}'
    for _, id in ipairs({ "18446744073709551615", "18446744073709551614" }) do
      assert.same({ status = "ok" }, router:call("POST", "/register", body:format(id, endpoint)))
      assert.matches('"instance_id":' .. id, router:request("GET", "/workers").body)
    end
  end)

  it("warns of an ignored field that is nearly a known one", function()
    local endpoint = scene.publisher().endpoint
    for id, pair in ipairs({ { "replay", "replay_endpoint" }, { "look_ahead", "lookahead" } }) do
      local reply = router:register({ instance_id = id, endpoint = endpoint, [pair[1]] = true })
      local warning = ("ignored the field '%s'; did you mean '%s'?"):format(unpack(pair))
      assert.equal(warning, reply.warning)
    end
    router:wait_for_log("warning: worker 2: ignored the field 'look_ahead'")
  end)

  it("unregisters one rank, or the whole instance with its blocks", function()
    local prompt = events.prompt()
    scene.rank(router, 1):deliver(stored(prompt))
    scene.rank(router, 1, { dp_rank = 1 }):deliver(stored(prompt))
    for _, wrong in ipairs({ { dp_rank = 9 }, { model_name = "x" }, { routing_group = "x" } }) do
      wrong.instance_id = 1
      assert.equal(404, router:request("POST", "/unregister", wrong).status)
    end
    assert.equal(422, router:request("POST", "/unregister", { model_name = "m" }).status)

    router:call("POST", "/unregister", { instance_id = 1, dp_rank = 0 })
    assert.same({ ["1"] = 8 }, router:query(prompt.tokens)["1"].dp)
    router:call("POST", "/unregister", { instance_id = 1, model_name = "m" })
    assert.same({}, router:workers())
    process.wait_for(function() return router:metric("kvroute_index_blocks") == 0 end)
  end)

  it("drains a worker, which keeps its cache and its requests", function()
    local prompt = events.prompt(64)
    scene.rank(router, 1):deliver(stored(prompt))
    scene.rank(router, 2)
    local booked = router:route(prompt.tokens, { reserve = true })

    assert.equal(1, router:call("POST", "/drain", { instance_id = 1 }).active_requests)
    assert.equal("draining", router:worker(1).state)
    assert.equal(2, router:route(prompt.tokens).instance_id)
    assert.equal(256, router:query(prompt.tokens)["1"].gpu)
    router:call("POST", "/drain", { instance_id = 2 })
    assert.equal(503, router:request("POST", "/route", { model_name = "m", token_ids = {} }).status)

    router:call("DELETE", "/reservations/" .. booked.reservation_id)
    assert.equal(0, router:call("POST", "/undrain", { instance_id = 1 }).active_requests)
    assert.equal(1, router:route(prompt.tokens).instance_id)
    assert.equal(404, router:request("POST", "/drain", { instance_id = 3 }).status)
    assert.equal(422, router:request("POST", "/drain", { instance_id = 1, dp_rank = 0 }).status)
  end)

  it("learns an engine's model, adapters and ranks from its URL", function()
    local engine = scene.engine({ model = "big", ranks = 2, adapters = { "sql" } })
    local id = router:call("POST", "/register", { url = engine.url .. "/" }).instance_id
    await_ranks(router, engine.url, "0 1")

    local worker = router:worker(id)
    assert.same({ "big", { "sql" }, "api" }, { worker.model_name, worker.adapters, worker.origin })
    assert.same({ ["0"] = engine.events[1], ["1"] = engine.events[2] }, worker.endpoints)
    assert.equal(engine.replay[2], worker.listeners["1"].replay_endpoint)
    assert.equal(engine.url, router:route({ 1 }, { model_name = "big" }).url)
    assert.equal(409, router:request("POST", "/register", { url = engine.url }).status)
  end)

  it("gives a URL no rank 0 when its engine has only others", function()
    local figures = 'vllm:num_requests_running{engine="%d"} 0\n'
    local engine = Puppet.start({ ["/metrics"] = { Puppet.reply(figures:rep(2):format(4, 5)) } })
    finally(function() engine:stop() end)

    router:register({ url = engine.url })
    await_ranks(router, engine.url, "4 5")
  end)

  it("does not bring back a learned rank that was unregistered", function()
    local engine = scene.engine({ ranks = 3 })
    router:call("POST", "/register", { url = engine.url })
    await_ranks(router, engine.url, "0 1 2")

    router:call("POST", "/unregister", { url = engine.url, dp_rank = 0 })
    router:call("POST", "/unregister", { url = engine.url, dp_rank = 2 })
    assert.equal("1", ranks_of(router, engine.url))
    router:call("POST", "/register", { url = engine.url, dp_rank = 0 })
    assert.equal("0 1", ranks_of(router, engine.url))
  end)

  it("asks the engine for the replay endpoint that was left out", function()
    local engine = scene.engine()
    local prompt = { model = "m", prompt = ("word "):rep(40), max_tokens = 1 }
    engine:request("POST", "/v1/completions", prompt)
    router:register({ instance_id = 1, url = engine.url, endpoint = engine.events[1] })

    local tokens = engine:tokens(prompt)
    assert.equal(32, process.wait_for(function() return router:query(tokens)["1"] end).gpu)
    assert.equal(engine.replay[1], router:listener(1).replay_endpoint)
  end)

  it("takes an engine out while it is down, and follows it to another model", function()
    local engine = scene.engine()
    router:call("POST", "/register", { url = engine.url })
    await_ranks(router, engine.url, "0")

    engine:kill()
    process.wait_for(function() return router:worker(engine.url).state == "down" end)
    assert.is_string(scene.warning(router:worker(engine.url), "engine"))
    assert.equal(503, router:request("POST", "/route", { model_name = "m", token_ids = {} }).status)

    engine.settings.model = "next"
    engine:restart()
    process.wait_for(function() return router:worker(engine.url).state == "up" end)
    assert.equal(engine.url, router:route({}, { model_name = "next" }).url)
    assert.equal(404, router:request("POST", "/route", { model_name = "m", token_ids = {} }).status)
  end)
end)

describe("engines that connect out", function()
  after_each(scene.close)

  it("share a bound endpoint, and are told apart by topic", function()
    local router, prompt = scene.router(), events.prompt()
    local endpoint = "tcp://127.0.0.1:" .. process.free_port()
    router:register({ instance_id = 1, endpoint = endpoint, bind = true, topic = "a" })
    router:register({ instance_id = 2, endpoint = endpoint, bind = true, topic = "b" })
    local clash =
      { instance_id = 3, model_name = "m", endpoint = endpoint, bind = true, topic = "b" }
    assert.equal(409, router:request("POST", "/register", clash).status)

    local sender = scene.publisher({ connect = endpoint, topic = "b" }):await_subscriber()
    router:settle(2, sender:send(stored(prompt)))
    assert.same({ "2" }, { (next(router:query(prompt.tokens))) })
  end)

  it("register themselves by a topic that names their pod and model", function()
    local router, prompt = scene.router({ "--accept-events", "tcp://127.0.0.1:0" }), events.prompt()
    local endpoint = router:wait_for_log("accepting events at (%S+)")

    scene.publisher({ connect = endpoint, topic = "other" }):await_subscriber():send(stored(prompt))
    router:wait_for_log("topic 'other': it is not kv@POD@MODEL")
    assert.equal(1, router:metric("kvroute_batches_dropped_total", "unknown_sender"))

    local sender = scene.publisher({ connect = endpoint, topic = "kv@pod-7@org/m@2" })
    sender:await_subscriber():send(stored(prompt))
    local worker = process.wait_for(function() return router:workers()[1] end)
    router:settle(worker.instance_id, 0)
    assert.same({ "topic", { pod = "pod-7" } }, { worker.origin, worker.listeners["0"].labels })
    assert.equal(8, router:query(prompt.tokens, { model_name = "org/m@2" })[worker.name].gpu)
  end)
end)
