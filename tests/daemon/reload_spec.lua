local events = require("tests.support.events")
local http = require("tests.support.http")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

local function scoring(expression)
  return ("return {\n  score = function(worker, request) return %s end,\n}\n"):format(expression)
end

local function run(...) assert.equal(0, (process.run({ ... }))) end

describe("a live edit", function()
  local directory, file, router, prompt

  local function start(path)
    router, prompt = scene.router({ "--policies", path }), events.prompt()
    scene.rank(router, 1):deliver(events.stored(prompt))
  end

  local function await_score(score)
    process.wait_for(function() return router:route({}).score == score end, "the score " .. score)
  end

  local function reloads(result)
    return router:metric("kvroute_policy_reloads_total", ('result="%s"'):format(result))
  end

  before_each(function()
    directory = process.temp_dir({ ["score.lua"] = scoring(1) })
    file = directory .. "/score.lua"
  end)
  after_each(scene.close)

  it("is seen when written in place, and leaves the index and the load alone", function()
    start(directory)
    local before = router:route(prompt.tokens, { reserve = true })

    process.write_file(file, scoring(2))
    await_score(2)
    assert.not_equal(before.policy_version, router:call("GET", "/policy").version)
    assert.equal(8, router:query(prompt.tokens)["1"].gpu)
    assert.equal(1, router:listener(1).load.active_requests)
    router:call("DELETE", "/reservations/" .. before.reservation_id)
  end)

  it("is seen when renamed into place, even with an older time", function()
    start(directory)
    process.write_file(file .. ".new", scoring(2))
    run("touch", "-t", "200001010000", file .. ".new")
    assert(os.rename(file .. ".new", file))
    await_score(2)
  end)

  it("is seen when a ConfigMap's link is swapped", function()
    local mount = process.temp_dir()
    run("ln", "-s", directory, mount .. "/..data")
    run("ln", "-s", "..data/score.lua", mount .. "/score.lua")
    start(mount)

    run("ln", "-s", process.temp_dir({ ["score.lua"] = scoring(2) }), mount .. "/..data_tmp")
    assert(os.rename(mount .. "/..data_tmp", mount .. "/..data"))
    await_score(2)
  end)

  it("is seen in a required file, and when a file goes", function()
    run("mkdir", directory .. "/lib")
    process.write_file(directory .. "/lib/price.lua", "return 3")
    process.write_file(file, 'local price = require("lib.price")\n' .. scoring("price"))
    start(directory)

    process.write_file(directory .. "/lib/price.lua", "return 4")
    await_score(4)
    os.remove(file)
    process.wait_for(function() return not router:call("GET", "/policy").hooks.score.defined end)
  end)

  it("is seen beside a folder of many files", function()
    run("mkdir", directory .. "/traces")
    for i = 1, 5000 do
      process.write_file(directory .. "/traces/" .. i, "")
    end
    start(directory)

    process.write_file(file, scoring(2))
    await_score(2)
  end)

  it("is not made by a spec or an editor's own file, and so keeps the policy's state", function()
    local shadow = process.temp_dir({ ["score.lua"] = scoring(1) })
    router = scene.router({ "--policies", directory, "--shadow", shadow })
    for _, name in ipairs({ "score_spec.lua", ".#score.lua", "score.lua~", ".score.lua.swp" }) do
      process.write_file(directory .. "/" .. name, "return {")
    end

    process.write_file(shadow .. "/score.lua", scoring(2)) -- shows when the watcher has looked
    process.wait_for(function() return router:metric("kvroute_shadow_reloads_total") > 0 end)
    assert.equal(0, router:metric("kvroute_policy_reloads_total"))
  end)

  it("that takes the directory away leaves the old policy, until it is back", function()
    start(directory)
    assert(os.rename(directory, directory .. ".away"))
    process.wait_for(function() return reloads("error") > 0 end, "the failure")
    assert.equal(1, router:route({}).score)

    process.write_file(directory .. ".away/score.lua", scoring(2))
    assert(os.rename(directory .. ".away", directory))
    await_score(2)
  end)

  it("that is broken leaves the old policy, and is reported with its line", function()
    start(directory)
    local version = router:call("GET", "/policy").version

    process.write_file(file, scoring("worker.credit_tokens +"))
    router:wait_for_log("error: [^\n]*score.lua:2:")
    local policy = router:call("GET", "/policy")
    assert.matches("score.lua:2:", policy.reload_error)
    assert.same({ version, 1 }, { policy.version, router:route({}).score })
    assert.is_true(reloads("error") >= 1)
    assert.equal(1, router:metric("kvroute_reload_failed", 'place="score.lua:2"'))

    process.write_file(file, scoring(5))
    await_score(5)
    assert.equal(http.null, router:call("GET", "/policy").reload_error)
    assert.equal(0, router:metric("kvroute_reload_failed"))
  end)

  it("that never returns is refused", function()
    start(directory)
    process.write_file(file, "return { score = function() while true do end end }")

    local reply = router:request("POST", "/reload")
    assert.equal(422, reply.status)
    assert.matches("score.lua:1:", reply.json.error)
    assert.equal(1, router:route({}).score)
  end)

  it("is in force by the time POST /reload answers", function()
    start(directory)
    for score = 2, 6 do
      process.write_file(file, scoring(score))
      local version = router:call("POST", "/reload").version
      local choice = router:route({})
      assert.same({ score, version }, { choice.score, choice.policy_version })
    end
  end)

  it("is not needed for SIGHUP to reload", function()
    start(directory)
    router:signal("HUP")
    process.wait_for(function() return reloads("ok") == 1 end, "a reload")
  end)

  it("outlives a caller that leaves before its answer", function()
    start(directory)
    for _ = 1, 20 do
      local connection = assert(http.connect(router.port))
      connection:send("POST", "/reload")
      connection:close()
    end
    assert.equal("ok", router:call("POST", "/reload").status)
  end)

  it("brings back a hook that was set aside", function()
    local runaway = [[return { score = function(_, request)
      while request.session == "spin" do end
      return 1
    end }]]
    process.write_file(file, runaway)
    start(directory)
    for _ = 1, 3 do
      router:route({}, { session = "spin" })
    end
    local policy = router:call("GET", "/policy")
    assert.same({ defined = true, set_aside = true, errors = 3 }, policy.hooks.score)
    assert.matches("score.lua", policy.last_error)
    assert.equal(1, router:metric("kvroute_policy_hook_set_aside"))

    process.write_file(file, scoring(2))
    await_score(2)
    assert.equal(3, router:metric("kvroute_policy_errors_total", 'hook="score"'))
  end)

  it("has nothing to change without a directory", function()
    router = scene.router()
    router:signal("HUP")
    router:wait_for_log("nothing to reload")
    assert.equal(http.null, router:call("POST", "/reload").directory)
  end)

  it("must be sound at the start", function()
    process.write_file(file, scoring("worker.credit"))
    local status, errors = scene.refusal({ "--policies", directory })
    assert.equal(1, status)
    assert.matches("score.lua:2:", errors)
  end)
end)

describe("--shadow", function()
  after_each(scene.close)

  it("reports what a second policy would have done, since its last edit", function()
    local shadow = process.temp_dir({ ["score.lua"] = scoring("-worker.cached_tokens") })
    local router, prompt = scene.router({ "--shadow", shadow }), events.prompt(64)
    scene.rank(router, 1):deliver(events.stored(prompt))
    scene.rank(router, 2)
    local function trial()
      assert.equal(1, router:route(prompt.tokens).instance_id)
      local seen = router:call("GET", "/policy").shadow
      return { seen.decisions, seen.disagreements, seen.live_cached_tokens, seen.cached_tokens }
    end

    assert.same({ 1, 1, 256, 0 }, trial())
    process.write_file(shadow .. "/score.lua", scoring("worker.cached_tokens"))
    router:wait_for_log("loaded the shadow policy.*loaded the shadow policy")
    assert.same({ 1, 0, 256, 256 }, trial())
    assert.equal(2, router:metric("kvroute_shadow_decisions_total"))
    assert.equal(1, router:metric("kvroute_shadow_disagreements_total"))
    assert.equal(512, router:metric("kvroute_shadow_cached_tokens_total", 'policy="live"'))
  end)

  it("changes no choice and no load when it fails, or when its edit is broken", function()
    local shadow =
      process.temp_dir({ ["score.lua"] = scoring("request.session == 'x' and {} or 1") })
    local router = scene.router({ "--shadow", shadow })
    scene.rank(router, 1)

    assert.equal(1, router:route({ 1 }, { session = "x", reserve = true }).instance_id)
    assert.equal(1, router:listener(1).load.active_requests)
    process.write_file(shadow .. "/score.lua", "return {")
    local state = router:request("POST", "/reload").json
    assert.matches("score.lua:1:", state.shadow.reload_error)
    assert.same({ 1, 0 }, { state.shadow.hooks.score.errors, state.hooks.score.errors })
    assert.equal(http.null, state.reload_error)
    assert.equal(0, router:metric("kvroute_policy_errors_total"))
  end)
end)

describe("the configuration's policies", function()
  after_each(scene.close)

  it("change on a reload, so that a shadow can be tried and then promoted", function()
    local function prefers(id)
      local source = "return { score = function(w) return w.instance_id == %d and 1 or 0 end }"
      return process.temp_dir({ ["score.lua"] = source:format(id) })
    end
    local first, second = prefers(1), prefers(2)
    local path = process.temp_dir({ ["kvroute.lua"] = "return {}" }) .. "/kvroute.lua"
    local router = scene.router({ "--config", path })
    scene.rank(router, 1)
    scene.rank(router, 2)
    local function configure(settings, ...)
      process.write_file(path, ("return { %s }"):format(settings:format(...)))
      return router:request("POST", "/reload").json
    end

    local state = configure("policies = %q, shadow = %q", first, second)
    assert.same({ first, second }, { state.directory, state.shadow.directory })
    assert.equal(1, router:route({ 1 }).instance_id)
    assert.equal(1, router:call("GET", "/policy").shadow.disagreements)

    state = configure("policies = %q", second)
    assert.same({ second, http.null }, { state.directory, state.shadow })
    assert.equal(http.null, state.config.needs_restart)
    assert.equal(2, router:route({ 1 }).instance_id)
    process.write_file(second .. "/score.lua", process.read_file(first .. "/score.lua"))
    process.wait_for(function() return router:route({ 1 }).instance_id == 1 end, "an edit there")

    state = configure("policies = %q", first .. "/absent")
    assert.matches("absent", state.error)
    assert.equal(second, state.directory)
    assert.equal("ok", configure("").status)
  end)
end)
