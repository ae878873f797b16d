local events = require("tests.support.events")
local http = require("tests.support.http")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

local function with_policy(source)
  return scene.router({ "--policies", process.temp_dir({ ["score.lua"] = source }) })
end

describe("POST /route", function()
  after_each(scene.close)

  it("chooses the holder, and books nothing unless asked", function()
    local router, prompt = scene.router(), events.prompt(64)
    scene.rank(router, 1)
    scene.rank(router, 2):deliver(events.stored(prompt))

    local choice = router:route(prompt.tokens)
    assert.same({ 2, 0, 256 }, { choice.instance_id, choice.dp_rank, choice.cached_tokens })
    assert.same({ http.null }, { choice.url, choice.reservation_id, choice.candidates })
    assert.equal(router:call("GET", "/policy").version, choice.policy_version)
    assert.equal(0, router:listener(2).load.active_requests)
    assert.equal(0, router:metric("kvroute_guesses"))
  end)

  it("explains itself with every candidate, then and later", function()
    local router = with_policy("return { score = function(w) return w.credit_tokens end }")
    local prompt = events.prompt()
    scene.rank(router, 1, { labels = { zone = "east" } })
    scene.rank(router, 2):deliver(events.stored(prompt, { medium = "CPU" }))

    local choice = router:route(prompt.tokens, { explain = true })
    local a, b = unpack(choice.candidates)
    assert.same({ 1, false, 0, { zone = "east" } }, { a.instance_id, a.chosen, a.score, a.labels })
    assert.same({ 2, true, 6, 8 }, { b.instance_id, b.chosen, b.score, b.cpu_tokens })
    assert.equal(http.null, b.engine_running)

    router:call("POST", "/unregister", { instance_id = 2 })
    local kept = router:call("GET", "/decisions/" .. choice.decision_id)
    assert.same(
      { "route", 2, 8, 2 },
      { kept.via, kept.instance_id, kept.cached_tokens, #kept.candidates }
    )
  end)

  it("has its like in the proxy, whose decisions also tell how the request ended", function()
    local engine = scene.engine()
    local router =
      scene.router({ "--worker", engine.url, "--worker", scene.engine().url, proxy = true })
    process.wait_for(function() return router:request("GET", "/ready").status == 200 end)

    local reply = router:proxy("POST", "/v1/completions", { model = "m", prompt = "a b c" })
    local decision = router:call("GET", "/decisions/" .. reply.headers["x-kvroute-request-id"])
    assert.same(
      { "/v1/completions", 200, 2 },
      { decision.via, decision.status, #decision.candidates }
    )
    assert.same(
      { reply.headers["x-kvroute-worker"], 0 },
      { decision.worker, decision.delivered_tokens }
    )
  end)

  it("keeps the last kept_decisions, and lists the newest first", function()
    local files = process.temp_dir({ ["kvroute.lua"] = "return { kept_decisions = 4 }" })
    local router, ids = scene.router({ "--config", files .. "/kvroute.lua" }), {}
    scene.rank(router, 1)
    for i = 1, 5 do
      ids[i] = router:route({ i }).decision_id
    end

    local listed = router:call("GET", "/decisions?limit=2")
    assert.same({ ids[5], ids[4], 2 }, { listed[1].id, listed[2].id, #listed })
    assert.equal(200, router:request("GET", "/decisions/" .. ids[2]).status)
    assert.equal(404, router:request("GET", "/decisions/" .. ids[1]).status)
    assert.equal(404, router:request("GET", "/decisions/nonsense").status)
    assert.equal(400, router:request("GET", "/decisions?limit=many").status)
  end)

  it("books a reservation, eases it and releases it once", function()
    local router, prompt = scene.router(), events.prompt(8)
    scene.rank(router, 1)
    local function load()
      local booked = router:listener(1).load
      return { booked.active_requests, booked.pending_prefill_tokens }
    end

    local path = "/reservations/" .. router:route(prompt.tokens, { reserve = true }).reservation_id
    assert.same({ 1, 32 }, load())
    assert.same({}, router:query(prompt.tokens)) -- a guess is no fact
    router:call("POST", path .. "/prefill_complete")
    assert.same({ 1, 0 }, load())
    assert.equal(422, router:request("DELETE", path, { ok = "yes" }).status)
    router:call("DELETE", path)
    assert.same({ 0, 0 }, load())
    assert.equal(404, router:request("DELETE", path).status)
    assert.equal(404, router:request("POST", path .. "/prefill_complete").status)
  end)

  it("lets time release a forgotten reservation", function()
    local files = process.temp_dir({ ["kvroute.lua"] = "return { reservation_s = 0.05 }" })
    local router = scene.router({ "--config", files .. "/kvroute.lua" })
    scene.rank(router, 1)

    router:route({ 1 }, { reserve = true })
    process.wait_for(function() return router:metric("kvroute_reservations_expired_total") == 1 end)
    assert.equal(0, router:listener(1).load.active_requests)
  end)

  it("gives the policy the request's fields and headers, and the outcome", function()
    local router = with_policy([[
      local told = 0
      return {
        score = function(_, request)
          local known = request.session == "s" and request.headers["x-tier"] == "gold"
          return known and not request.headers.authorization and request.max_tokens + told or -1
        end,
        finish = function(_, outcome) told = outcome.ok and 0 or outcome.output_tokens end,
      }]])
    scene.rank(router, 1)
    local function ask()
      local body =
        { model_name = "m", token_ids = {}, session = "s", max_tokens = 7, reserve = true }
      local headers = { ["X-Tier"] = "gold", Authorization = "x" }
      return router:request("POST", "/route", body, headers).json
    end

    local first = ask()
    assert.equal(7, first.score)
    router:call(
      "DELETE",
      "/reservations/" .. first.reservation_id,
      { ok = false, output_tokens = 30 }
    )
    assert.equal(37, ask().score)
  end)

  it("passes on the policy's refusal, with its candidates", function()
    local router = with_policy([[return {
      pick = function(workers, request)
        if request.session == "late" then return nil, "closed" end
        return workers[1]
      end }]])
    scene.rank(router, 1)

    local body = { model_name = "m", token_ids = { 1 }, session = "late", explain = true }
    local reply = router:request("POST", "/route", body)
    assert.same({ 503, "closed", 1 }, { reply.status, reply.json.refusal, #reply.json.candidates })
    assert.equal("closed", router:call("GET", "/decisions")[1].refusal)
    assert.equal(1, router:metric("kvroute_decisions_refused_total"))
  end)
end)
