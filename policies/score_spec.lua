local testing = require("kvroute.testing")

describe("the default score", function()
  local fleet

  before_each(function()
    fleet = testing.fleet({ workers = 4 })
  end)

  --- Reserves `count` prompts from `make`. Returns each worker's share, and the decisions.
  local function burst(count, make)
    local shares, decisions = { 0, 0, 0, 0 }, {}
    for i = 1, count do
      decisions[i] = fleet:route(make(), { reserve = true })
      shares[decisions[i].instance_id] = shares[decisions[i].instance_id] + 1
    end
    return shares, decisions
  end

  local function prompts(tokens, prefix)
    return function()
      return testing.prompt(tokens, prefix)
    end
  end

  --- Serves `count` requests on one worker, each with `tokens` to prefill.
  local function serve_on(id, count, tokens)
    for _ = 1, count do
      local prefix = testing.prompt(16384)
      fleet:store(id, prefix)
      local decision = fleet:route(testing.prompt(tokens, prefix), { reserve = true })
      assert.routes_to(id, decision)
      fleet:finish(decision)
    end
  end

  --- Gives each worker a cache that is in use.
  local function warm_up(count)
    for id = 1, count or 4 do
      serve_on(id, 1, 16)
    end
  end

  local function keep_busy()
    for id = 1, 4 do
      fleet:load(id, { active_requests = 2, active_tokens = 2000 })
    end
  end

  it("takes the longest prefix on an idle fleet, whatever was served before", function()
    keep_busy()
    serve_on(3, 10, 8000)
    for id = 1, 4 do
      fleet:load(id, { active_requests = 0, active_tokens = 0 })
    end
    local prompt = testing.prompt(4096)
    fleet:store(2, prompt, { tokens = 64 })
    fleet:store(3, prompt, { tokens = 80 })

    assert.routes_to(3, fleet:route(prompt))
  end)

  it("prefers the GPU to the host, and the host to nothing", function()
    local prompt = testing.prompt(1024)
    fleet:store(4, prompt, { tier = "cpu" })
    assert.routes_to(4, fleet:route(prompt))
    fleet:store(2, prompt)
    assert.routes_to(2, fleet:route(prompt))
  end)

  for _, tokens in ipairs({ 4, 300, 20000 }) do
    it(("spreads a burst of unrelated %d-token prompts evenly"):format(tokens), function()
      serve_on(1, 5, 4000)
      local shares, decisions = burst(20, prompts(tokens))
      assert.same({ 5, 5, 5, 5 }, shares)

      for _, decision in ipairs(decisions) do
        fleet:prefill_complete(decision)
      end
      assert.same({ 2, 2, 2, 2 }, (burst(8, prompts(tokens))))
    end)
  end

  it("keeps siblings with one long new prefix together", function()
    warm_up()
    local shares = burst(8, prompts(32, testing.prompt(4096)))

    assert.equal(8, math.max(unpack(shares)))
  end)

  it("keeps siblings together on two workers too", function()
    fleet = testing.fleet({ workers = 2 })
    warm_up(2)

    assert.equal(8, math.max(unpack((burst(8, prompts(32, testing.prompt(2048)))))))
  end)

  it("spills a hot prefix under load", function()
    warm_up()
    local prefix = testing.prompt(4096)
    fleet:store(1, prefix)

    assert.same({ 8, 0, 0, 0 }, (burst(8, prompts(32, prefix))))
    assert.is_true(burst(16, prompts(32, prefix))[1] < 12)
  end)

  it("brings a hot prefix to workers that would stay idle, at a light load", function()
    warm_up()
    local prefix = testing.prompt(4096)
    fleet:store(1, prefix)
    local open, used = {}, { 0, 0, 0, 0 }
    for i = 1, 300 do
      open[i] = fleet:route(testing.prompt(64, prefix), { reserve = true })
      used[open[i].instance_id] = 1
      fleet:prefill_complete(open[i])
      if i > 8 then
        fleet:finish(open[i - 8])
      end
    end

    assert.is_true(used[1] + used[2] + used[3] + used[4] >= 3)
  end)

  it("keeps a short chat on its worker beside a few other requests", function()
    warm_up()
    local system = testing.prompt(96)
    local chat = testing.prompt(160, system)
    fleet:store(1, chat)
    fleet:store(2, system)
    fleet:load(1, { active_requests = 3, active_tokens = 1000, pending_prefill_tokens = 250 })

    assert.routes_to(1, fleet:route(testing.prompt(64, chat)))
  end)

  it("keeps a chat on its idle worker, though a second is busy and a third is unused", function()
    fleet = testing.fleet({ workers = 3 })
    warm_up(3)
    serve_on(1, 40, 16)
    local chat = testing.prompt(1424)
    fleet:store(1, chat)
    fleet:load(2, { active_requests = 1, active_tokens = 1500 })

    assert.routes_to(1, fleet:route(testing.prompt(250, chat)))
    assert.routes_to(3, fleet:route(testing.prompt(20000, chat)))
    fleet:load(1, { active_requests = 1, active_tokens = 1500 })
    assert.routes_to(3, fleet:route(testing.prompt(250, chat)))
  end)

  it("keeps a long prefill away from many requests, and a short one from long prompts", function()
    fleet = testing.fleet({ workers = 2 })
    fleet:load(1, { active_requests = 10, active_tokens = 5000 })
    fleet:load(2, { active_requests = 1, active_tokens = 40000 })

    assert.routes_to(2, fleet:route(testing.prompt(30000)))
    assert.routes_to(1, fleet:route(testing.prompt(500)))
  end)

  describe("with two agents that share a system prompt", function()
    local system = testing.prompt(11520)

    --- Starts a turn of each, and returns whether they went to different workers.
    local function are_apart(outcome)
      local first = fleet:route(testing.prompt(200, system), { reserve = true })
      fleet:prefill_complete(first)
      local second = fleet:route(testing.prompt(200, system), { reserve = true })
      fleet:finish(first, outcome)
      fleet:finish(second, outcome)
      return first.instance_id ~= second.instance_id
    end

    before_each(function()
      fleet = testing.fleet({ workers = 2 })
      fleet:store(1, system)
    end)

    it("uses a cold second worker at once", function()
      assert.is_true(are_apart())
    end)

    it("does not take a full cache for a cold one, after a restart or an edit", function()
      fleet:store(2, testing.prompt(16384))
      assert.is_false(are_apart())
    end)

    it("uses a warm one once it has sat idle for a while", function()
      warm_up(2)
      local turns = 1
      while not are_apart() and turns < 100 do
        turns = turns + 1
      end
      assert.equal(12, turns)
    end)

    it("learns nothing from requests that fail, or that only ask", function()
      warm_up(2)
      fleet:spread(system, 100)
      for _ = 1, 30 do
        assert.is_false(are_apart({ ok = false }))
      end
    end)

    it("keeps apart the histories of ranks 16 apart", function()
      fleet = testing.fleet({ workers = 1 })
      warm_up(1)
      fleet:store(1, system)
      fleet:load(1, { active_requests = 1, active_tokens = 12000 })
      local model = fleet.configs[1].model
      assert(fleet.router:add_worker({ instance_id = 1, dp_rank = 16, model = model }))

      local request = { model = model, prompt = { tokens = testing.prompt(200, system) } }
      assert.equal(16, fleet.router:route(request).chosen.dp_rank)
    end)
  end)

  it("does not take its own request, once ended, for another client's", function()
    local prefix = testing.prompt(64)
    fleet:store(1, prefix, { tokens = 16 })
    local decision = fleet:route(prefix, { reserve = true })
    fleet:report(1, { waiting = 1 })
    fleet:finish(decision)

    assert.routes_to(1, fleet:route(testing.prompt(4096, prefix)))
  end)

  it("prefills remotely, unless the decoder holds nearly all of the prompt", function()
    fleet = testing.fleet({ workers = { { role = "decode" }, { role = "prefill" } } })
    local history = testing.prompt(8192)
    fleet:store(1, history)

    assert.equal(2, fleet:submit(testing.prompt(2000, history)).prefill_id)
    assert.is_nil(fleet:submit(testing.prompt(100, history)).prefill_id)
  end)

  it("avoids a queue that other clients made, while the engine's report is fresh", function()
    local prompt = testing.prompt(1024)
    fleet:store(1, prompt)
    fleet:report(1, { waiting = 2 })
    assert.routes_to(1, fleet:route(prompt))
    fleet:report(1, { waiting = 20 })
    assert.not_equal(1, fleet:route(prompt).instance_id)

    fleet:advance(10)
    assert.routes_to(1, fleet:route(prompt))
  end)

  describe("on workers of different sizes", function()
    local prompt = testing.prompt(4096)

    before_each(function()
      fleet = testing.fleet({ workers = 0 })
      fleet:add({ capacity_tokens = 2000 })
      fleet:add({ capacity_tokens = 100000 })
      fleet:add()
      fleet:store(1, prompt, { tokens = 64 })
    end)

    it("avoids one whose requests would not fit in its memory together", function()
      for id = 1, 3 do
        fleet:load(id, { active_requests = 1, active_tokens = 1500 })
      end

      local shares = fleet:spread(prompt, 40)
      assert.equal(0, shares[1])
      assert.is_true(shares[3] > 0) -- an unknown size is no handicap
    end)

    it("holds no size against an idle one", function()
      assert.routes_to(1, fleet:route(prompt))
    end)
  end)
end)
