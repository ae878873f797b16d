local events = require("tests.support.events")
local process = require("tests.support.process")
local replicas = require("tests.support.replicas")

local cache, hit, settle = replicas.cache, replicas.hit, replicas.settle
local FULL, RANKS = replicas.PROMPT_TOKENS, "kvroute_snapshot_ranks_total"
local SAVES, OK = "kvroute_snapshot_saves_total", 'result="ok"'

describe("the state file", function()
  local directory, path

  before_each(function()
    directory = process.temp_dir()
    path = directory .. "/state"
  end)
  after_each(replicas.stop_all)

  local function start(...)
    return replicas.router({ "--state", path, ... })
  end

  local function register(router, engine)
    local endpoint, replay_endpoint = engine.events[1], engine.replay[1]
    router:register({ instance_id = 1, endpoint = endpoint, replay_endpoint = replay_endpoint })
  end

  --- Saves a state that has prompts 1 to 10. The engine keeps too few batches to rebuild it.
  local function saved_engine(settings)
    local engine, router = replicas.engine(settings or { replay_batches = 4 }), start()
    register(router, engine)
    replicas.warm(router, engine, 10, { id = 1 })
    router:stop()
    return engine
  end

  local function restart(...)
    return replicas.await_ready(start(...))
  end

  describe("after a restart", function()
    it("gives back registrations and caches, and replays what was missed", function()
      local engine = saved_engine()
      cache(engine, 11)
      local router = restart()

      assert.same({ FULL, FULL, 0 }, { hit(router, 1), hit(router, 11), hit(router, 12) })
      assert.equal(1, router:metric(RANKS, 'outcome="kept"'))
      assert.equal(0, router:metric("kvroute_batches_missed_total"))
    end)

    it("keeps the cache of an engine that has been idle", function()
      saved_engine()

      assert.equal(FULL, hit(restart(), 1))
    end)

    it("never credits a block that was evicted meanwhile", function()
      local engine = saved_engine({ blocks = 48 })
      for number = 11, 30 do
        cache(engine, number)
      end
      local router = start()

      process.wait_for(function()
        assert.equal(0, hit(router, 10))
        return replicas.is_ready(router)
      end)
      assert.same({ 0, FULL }, { hit(router, 10), hit(router, 30) })
    end)

    it("credits nothing, and is not ready, until the engine has answered", function()
      local engine = saved_engine()
      engine:freeze()
      local router = start()
      assert.equal(0, hit(router, 1))
      assert.equal(503, router:request("GET", "/ready").status)

      engine:thaw()
      assert.equal(FULL, hit(replicas.await_ready(router), 1))
    end)

    it("drops the cache of an engine that restarted, even past its old number", function()
      local engine = saved_engine({})
      engine:restart()
      for number = 21, 40 do
        cache(engine, number)
      end
      local router = restart()
      settle(router, engine, 1)

      assert.same({ 0, FULL }, { hit(router, 1), hit(router, 21) })
      assert.truthy(router:log():find("dropped its saved cache: the engine has restarted"))
    end)

    it("drops the cache of an engine that restarted and is idle", function()
      saved_engine():restart()

      assert.equal(0, hit(restart(), 1))
    end)

    it("drops a cache that replay no longer reaches", function()
      local engine = saved_engine()
      for number = 11, 20 do
        cache(engine, number)
      end
      local router = restart()

      assert.equal(0, hit(router, 1))
      assert.equal(1, router:metric(RANKS, 'outcome="unproved"'))
    end)

    it("drops the cache of an engine that is gone, and becomes ready", function()
      saved_engine():kill()

      assert.equal(0, hit(restart(), 1))
    end)

    it("keeps a cache without replay if the next batch follows on", function()
      local engine = saved_engine({ replay = false })
      process.wait_for(function() return engine:stats().ranks[1].subscribers == 0 end)
      local router = start()
      engine:await_subscribers()
      assert.equal(0, hit(router, 1))
      cache(engine, 11)
      replicas.await_metric(router, 1, RANKS, 'outcome="kept"')

      assert.equal(FULL, hit(router, 1))
    end)

    it("drops a cache without replay if a batch was missed", function()
      local engine = saved_engine({ replay = false })
      cache(engine, 11)
      local router = start()
      engine:await_subscribers()
      cache(engine, 12)
      router:wait_for_log("dropped its saved cache.*give it a replay endpoint")

      assert.same({ 0, FULL }, { hit(router, 1), hit(router, 12) })
    end)

    it("keeps the cache of an engine that connects out, once its next batch follows on", function()
      local endpoint, prompt = "ipc://" .. directory .. "/events", events.prompt()
      local router = start("--accept-events", endpoint)
      local sender = events.publisher({ connect = endpoint, topic = "kv@pod@m" })
      finally(function() sender:close() end)
      sender:await_subscriber():send(events.stored(prompt))
      local worker = process.wait_for(function() return router:workers()[1] end)
      router:settle(worker.instance_id, 0)
      router:stop()
      router = start("--accept-events", endpoint)
      sender:await_subscriber():send(events.stored(events.prompt()))
      replicas.await_metric(router, 1, RANKS, 'outcome="kept"')

      assert.equal(#prompt.tokens, router:query(prompt.tokens)[worker.name].gpu)
    end)

    it("keeps salts apart, and the file from other users", function()
      local engine, router = replicas.engine({ replay_batches = 2 }), start()
      register(router, engine)
      replicas.warm(router, engine, 5, { id = 1, fields = { cache_salt = "tenant" } })
      router:stop()
      router = restart()

      assert.same({ FULL, 0 }, { hit(router, 1, { cache_salt = "tenant" }), hit(router, 1) })
      assert.equal("600\n", select(2, process.run({ "stat", "-c", "%a", path })))
    end)

    it("reads a version 1 file that an earlier release wrote", function()
      process.write_file(path, assert(process.read_file("tests/release/0.1.0/version-1.snapshot")))
      local router = start()

      assert.equal("east", router:listener(7).labels.zone)
    end)
  end)

  describe("beside --worker", function()
    local engine

    before_each(function()
      engine = replicas.engine({ ranks = 2, replay_batches = 2 })
      local router = restart("--worker", engine.url)
      replicas.warm(router, engine, 12)
      router:stop()
    end)

    it("restores the ranks that the engine turns out to have", function()
      local router = restart("--worker", engine.url)

      for number = 1, 12 do
        assert.equal(FULL, hit(router, number))
      end
    end)

    it("does not bring back a worker whose flag was removed", function()
      assert.same({}, start():workers())
    end)

    it("drops a cache that was built with other settings", function()
      local router = restart("--worker", engine.url .. ",copies=set")

      assert.equal(0, hit(router, 1))
      assert.is_true(router:metric(RANKS, 'outcome="changed"') >= 1)
    end)

    it("carries over a cache that no worker has claimed yet", function()
      start():stop()

      assert.equal(FULL, hit(restart("--worker", engine.url), 1))
    end)
  end)

  describe("under kill -9", function()
    it("has a new registration long before the interval is up", function()
      local router = start("--state-interval", "3600")
      register(router, replicas.engine())
      replicas.await_metric(router, 1, SAVES, OK)
      router:kill()

      assert.truthy(start():worker(1))
    end)

    it("opens at whatever moment the process died", function()
      local engine = saved_engine({})
      for round = 1, 12 do
        local router = restart("--state-interval", "0.001")
        assert.equal(1, router:metric(RANKS, 'outcome="kept"'))
        cache(engine, 100 + round)
        process.sleep(round * 0.0013)
        router:kill()
      end
      local router = restart()

      assert.same({ FULL, FULL }, { hit(router, 1), hit(router, 112) })
    end)
  end)

  describe("when it cannot be read", function()
    local DAMAGE = {
      ["checksum does not match"] = function(bytes) return bytes:sub(1, -20) end,
      ["is not a kvroute snapshot"] = function() return ("something else\n"):rep(9) end,
      ["has only 0 bytes"] = function() return "" end,
      ["has format version 2"] = function(bytes) return "KVRSTATE\2" .. bytes:sub(10) end,
    }
    for message, damage in pairs(DAMAGE) do
      it("is set aside, saying that it " .. message, function()
        saved_engine()
        local damaged = damage(process.read_file(path))
        process.write_file(path, damaged)
        process.write_file(path .. ".unreadable-1", "an earlier one")
        local router = start()
        assert.same({}, router:workers())
        router:stop()

        assert.truthy(router:log():find(message .. ".*set aside as %S+/state.unreadable%-2"))
        assert.equal(damaged, process.read_file(path .. ".unreadable-2"))
        assert.equal("an earlier one", process.read_file(path .. ".unreadable-1"))
      end)
    end
  end)

  describe("when it cannot be written", function()
    local function refusal(state)
      local status, _, log = process.run({
        process.binary("kvroute"), "serve", "--listen", "127.0.0.1:0", "--state", state,
      })
      assert.not_equal(0, status)
      return log
    end

    it("stops the start, with the cause", function()
      assert.matches("missing/state: No such file", refusal(directory .. "/missing/state"))
      assert.matches("is not a regular file", refusal(directory))
    end)

    it("is not shared with a second process", function()
      start()

      assert.matches("another kvroute uses the state file", refusal(path))
    end)

    it("keeps the last good one, says so, and recovers", function()
      saved_engine()
      local before = process.read_file(path)
      process.run({ "mkdir", path .. ".tmp" })
      local router = restart("--state-interval", "0.02")
      replicas.await_metric(router, 1, SAVES, 'result="error"')
      assert.matches("the state was not saved.*cannot create", router:log())
      assert.equal(before, process.read_file(path))

      os.remove(path .. ".tmp")
      replicas.await_save(router)
      assert.not_equal(before, process.read_file(path))
    end)
  end)
end)
