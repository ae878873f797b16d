-- Two replicas in front of four engines, as a fleet would run them.

local Redis = require("tests.support.redis")
local http = require("tests.support.http")
local process = require("tests.support.process")
local replicas = require("tests.support.replicas")

local ENGINES, CHATS, TURN_TOKENS = 4, 12, 32
local OUTSIDE = "kvroute_other_replicas_active_requests"

describe("two replicas and four engines", function()
  local engines, redis, routers, ports, directory

  local function start(number, ...)
    local options = { proxy = true, listen = "127.0.0.1:" .. ports[number], ... }
    for _, engine in ipairs(engines) do
      table.insert(options, "--worker")
      table.insert(options, engine.url)
    end
    routers[number] = replicas.router(options)
  end

  local function start_sharing(number, ...)
    start(number, "--load-store", redis.url, "--state", directory .. "/" .. number, ...)
  end

  local function await_ready()
    for _, router in ipairs(routers) do
      replicas.await_ready(router)
    end
    for _, engine in ipairs(engines) do
      engine:await_subscribers(#routers)
    end
  end

  local function start_both()
    start_sharing(1, "--state-interval", "0.02")
    start_sharing(2, "--state-interval", "0.02")
    await_ready()
    replicas.await_metric(routers[1], 1, "kvroute_other_replicas")
    replicas.await_metric(routers[2], 1, "kvroute_other_replicas")
  end

  before_each(function()
    engines, routers, directory = {}, {}, process.temp_dir()
    for i = 1, ENGINES do
      engines[i] = replicas.engine({ blocks = 65536, replay_batches = 64 })
    end
    redis = replicas.own(Redis.start())
    ports = { process.free_port(), process.free_port() }
  end)
  after_each(replicas.stop_all)

  local function completion(tokens)
    return { model = "m", prompt = tokens, max_tokens = 1 }
  end

  local function settle(router)
    for _, engine in ipairs(engines) do
      replicas.settle(router, engine)
    end
  end

  describe("with a burst", function()
    local connections

    before_each(function()
      connections = {}
      for _, engine in ipairs(engines) do
        engine:set({ paused = true })
      end
    end)

    local function running()
      local counts, total = {}, 0
      for i, engine in ipairs(engines) do
        counts[i] = engine:stats().running
        total = total + counts[i]
      end
      table.sort(counts)
      return counts, total
    end

    local function send(router)
      local connection = assert(http.connect(router.proxy_port))
      connections[#connections + 1] = connection
      connection:send("POST", "/v1/completions", completion(replicas.prompt(#connections)))
    end

    local function arrived()
      process.wait_for(function() return select(2, running()) == #connections end, "the burst")
      return (running())
    end

    local function hang_up()
      for _, connection in ipairs(connections) do
        connection:close()
      end
    end

    it("spread it as one does, at every step", function()
      finally(hang_up)
      start_both()
      for i = 1, 6 * ENGINES do
        send(routers[i % 2 + 1])
        local counts = arrived()
        assert.is_true(counts[ENGINES] - counts[1] <= 1, table.concat(counts, " "))
        replicas.await_metric(routers[2 - i % 2], math.ceil(i / 2), OUTSIDE)
      end
    end)

    it("spread it evenly when it comes all at once", function()
      finally(hang_up)
      start_both()
      for i = 1, 16 * ENGINES do
        send(routers[i % 2 + 1])
      end
      local counts = arrived()

      assert.is_true(counts[1] >= 14 and counts[ENGINES] <= 18, table.concat(counts, " "))
    end)
  end)

  describe("with chats", function()
    local turns, next_chat

    before_each(function()
      turns, next_chat = {}, 0
    end)

    local function history(chat)
      return replicas.prompt(chat, TURN_TOKENS * turns[chat])
    end

    --- Sends some chat's next turn, which must find all of that chat's history cached.
    local function talk(router)
      next_chat = next_chat % CHATS + 1
      local earlier = turns[next_chat] or 0
      turns[next_chat] = earlier + 1
      settle(router)
      -- The other's last turn can still count as load, and a busy fleet may move a chat.
      process.wait_for(function() return router:metric(OUTSIDE) == 0 end, "an idle fleet")
      local reply = router:proxy("POST", "/v1/completions", completion(history(next_chat)))
      assert.equal(200, reply.status)
      assert.equal(TURN_TOKENS * earlier, reply.json.usage.prompt_tokens_details.cached_tokens)
      assert.equal(TURN_TOKENS * earlier, tonumber(reply.headers["x-kvroute-cached-tokens"]))
    end

    local function talk_to_both(count)
      for i = 1, count do
        talk(routers[i % 2 + 1])
      end
    end

    local function assert_agreement()
      settle(routers[1])
      settle(routers[2])
      for chat = 1, CHATS do
        local answer = routers[1]:query(history(chat))
        assert.same(answer, routers[2]:query(history(chat)))
        assert.equal(#history(chat), select(2, next(answer)).gpu)
      end
    end

    --- The engines forget their first batches, so that replay alone cannot rebuild an index.
    local function outrun_replay()
      for _, engine in ipairs(engines) do
        for number = 1001, 1070 do
          replicas.cache(engine, number)
        end
      end
    end

    local function restart_under_load(number, ending, ...)
      local other = routers[3 - number]
      routers[number][ending](routers[number])
      for _ = 1, 5 do
        talk(other)
      end
      start_sharing(number, ...)
      process.wait_for(function()
        talk(other)
        return replicas.is_ready(routers[number])
      end)
      assert_agreement()
      talk_to_both(2 * CHATS + 1)
    end

    it("agree, and lose no hit when either restarts", function()
      start_both()
      talk_to_both(2 * CHATS + 1)
      assert_agreement()
      outrun_replay()
      settle(routers[2])
      replicas.await_save(routers[2])

      restart_under_load(2, "kill")
      restart_under_load(1, "stop")
      routers[2]:kill()
      os.remove(directory .. "/2")
      restart_under_load(2, "kill", "--peer", routers[1].url)
    end)
  end)
end)
