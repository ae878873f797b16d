-- Mistakes that get past the samples, in the real daemon: with the JIT on, under the watchdog.

local events = require("tests.support.events")
local process = require("tests.support.process")
local scene = require("tests.support.scene")
local support = require("tests.support.policy")

local OWN_SCORE = 12345

--- By the prompt length that sets each off: the code, and what its error says.
local MISTAKES = {
  { "error('no')", "score.lua:%d+: no$" },
  { "error({})", "no string" },
  { "return 0 / 0", "it returned NaN" },
  { "return 'high'", "it returned a string" },
  { "return worker.cached_token", "did you mean 'cached_tokens'" },
  { "total = 1", "would be a global" },
  { "os.exit(1)", "global 'os'" },
  { "while true do end", "time limit of 50 ms", runaway = true },
  { "while true do pcall(function() while true do end end) end", "time limit", runaway = true },
  { "local function f() return 1 + f() end f()", "stack overflow", runaway = true },
  { "('a'):rep(200):find(('a-'):rep(12) .. 'b')", "slow pattern", runaway = true },
  { "kept = ('x'):rep(2 ^ 27)", "memory limit of 64 MiB", runaway = true, capped = true },
}

local function score_file()
  local lines = { "local kept", "return { score = function(worker, request)" }
  for length, mistake in ipairs(MISTAKES) do
    lines[#lines + 1] = ("if request.prompt_tokens == %d then %s end"):format(length, mistake[1])
  end
  lines[#lines + 1] = "if request.prompt_tokens == 50 then"
  lines[#lines + 1] = "  kept = { kept, ('x'):rep(2 ^ 19) .. math.random() } end"
  lines[#lines + 1] = ("kvroute.count('scored') return %d end }"):format(OWN_SCORE)
  return table.concat(lines, "\n")
end

local function tokens(count)
  local list = {}
  for i = 1, count do
    list[i] = i
  end
  return list
end

describe("in the daemon", function()
  local router

  local function start(files, worker_count)
    local directory = support.directory(files)
    router = scene.router({ "--policies", directory })
    for id = 1, worker_count do
      scene.rank(router, id)
    end
    return directory
  end

  local function errors(hook)
    return router:metric("kvroute_policy_errors_total", ('hook="%s"'):format(hook))
  end

  local function own_score_answers(length)
    return router:route(tokens(length or 100)).score == OWN_SCORE
  end

  after_each(scene.close)

  for length, mistake in ipairs(MISTAKES) do
    local it = mistake.capped and process.with_gc64(it, pending) or it
    it(("`%s` costs one fallback and a counter"):format(mistake[1]), function()
      start({ ["score.lua"] = score_file() }, 4)
      for _ = 1, 30 do -- enough to compile
        assert.is_true(own_score_answers())
      end

      assert.is_false(own_score_answers(length))

      assert.is_true(own_score_answers())
      assert.equal(1, errors("score"))
      assert.matches(mistake[2], router:call("GET", "/policy").last_error)
      router:wait_for_log("policy hook score failed, so the default answered.*fix score.lua:%d")

      own_score_answers(length)
      own_score_answers(length)
      assert.equal(not mistake.runaway, own_score_answers())
      assert.equal(3, errors("score"))
    end)
  end

  it("a leak costs one fallback, and its memory comes back", function()
    start({ ["score.lua"] = score_file() }, 1)
    local routed = 0
    while own_score_answers(50) do
      routed = routed + 1
      assert.is_true(routed < 200)
    end

    assert.is_true(own_score_answers())
    assert.equal(1, errors("score"))
    assert.is_true(router:metric("kvroute_policy_memory_bytes") < 2 ^ 22)
    assert.is_true(router:metric("kvroute_policy_custom_total", 'name="scored"') > routed)
  end)

  it("a hook that is set aside comes back with the next edit", function()
    local directory = start({ ["score.lua"] = score_file() }, 1)
    for _ = 1, 3 do
      own_score_answers(8)
    end
    assert.is_false(own_score_answers())

    process.write_file(directory .. "/score.lua", score_file() .. "\n")

    process.wait_for(own_score_answers, "the edit")
  end)

  for hook, body in pairs({
    key = "function(s) if s.lora_name == 'bad' then %s end return 'k' end",
    weight = "function(_, worker) if worker.labels.bad then %s end return 1 end",
    pick = "function(_, request) if request.lora_name == 'bad' then %s end end",
    finish = "function(worker) if worker.labels.bad then %s end end",
  }) do
    it(("a runaway %s is set aside alone"):format(hook), function()
      local hooks = { ["score.lua"] = ("score = function() return %d end, "):format(OWN_SCORE) }
      local file = (hook == "key" or hook == "weight") and hook .. ".lua" or "score.lua"
      hooks[file] = (hooks[file] or "") .. hook .. " = " .. body:format("while true do end")
      for name, text in pairs(hooks) do
        hooks[name] = "return { " .. text .. " }"
      end
      start(hooks, 0)
      scene.rank(router, 1, { labels = { bad = "1" } })

      for _ = 1, 5 do
        local choice = router:route({ 1 }, { lora_name = "bad", reserve = true })
        assert.equal(OWN_SCORE, choice.score)
        router:call("DELETE", "/reservations/" .. choice.reservation_id)
      end

      assert.same({ 3, 3 }, { errors(hook), router:metric("kvroute_policy_errors_total") })
      assert.equal(1, router:metric("kvroute_policy_hook_set_aside", hook))
      assert.equal(1, router:metric("kvroute_policy_hook_set_aside"))
    end)
  end

  it("a runaway gate costs one event its opinion, and strands no block", function()
    start({
      ["gate.lua"] = [[return { gate = function(event)
        while event.locality == "LOCAL" and event.type == "removed" do end
        return event.lora_name ~= "banned", "banned"
      end }]],
    }, 0)
    local engine = scene.rank(router, 1)
    local gone, kept, banned = events.prompt(), events.prompt(), events.prompt()

    engine:deliver(events.stored(gone), events.removed(gone, { locality = "LOCAL" }),
      events.stored(banned, { lora_name = "banned" }), events.stored(kept))

    assert.same({}, router:query(gone.tokens))
    assert.same({}, router:query(banned.tokens, { lora_name = "banned" }))
    assert.equal(#kept.tokens, router:query(kept.tokens)["1"].gpu)
    assert.equal(1, errors("gate"))
    assert.equal(1, router:metric("kvroute_events_filtered_total", 'reason="banned"'))
  end)
end)
