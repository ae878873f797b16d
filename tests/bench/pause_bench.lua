-- How long the daemon's loop serves no query, with ten million blocks on 16 workers. The daemon
-- times each turn of its loop, in CPU time; this counts the long turns of each phase.

local Daemon = require("tests.support.daemon")
local events = require("tests.support.events")
local process = require("tests.support.process")

local WORKERS, PROMPT_BLOCKS = 16, 736 -- as in support/traffic.h
local RESIDENT_PROMPTS, WAVE_PROMPTS = 13600, 160
local LONGEST_PROMPT_TOKENS = 126195 -- in the Mooncake conversation trace
local BOUNDS_MS = { 1, 2, 3, 5, 10 }

local policies = process.temp_dir({})
local router = Daemon.start({ "--policies", policies })
local generator = ("'%s' %d"):format(process.binary("tests/messages"), RESIDENT_PROMPTS)
local stream = assert(io.popen(generator))
local engines = {}

local function join(id, engine)
  router:register({
    instance_id = id,
    endpoint = engine.endpoint,
    replay_endpoint = engine.replay_endpoint,
  })
  engine:await_subscriber()
end

local function serve(prompts)
  for _ = 1, prompts / WAVE_PROMPTS do
    for i = 0, WAVE_PROMPTS - 1 do
      engines[i % WORKERS + 1]:send_payload(stream:read(tonumber(stream:read("*l"))))
    end
    for id, engine in ipairs(engines) do
      router:settle(id, engine.next_seq - 1)
    end
  end
end

local function await_sweep()
  local bytes
  process.wait_for(function()
    process.sleep(0.3)
    local before = bytes
    bytes = router:metric("kvroute_index_bytes")
    return bytes == before
  end, "the index to stop shrinking")
end

local function turns_over(bound_ms)
  local within = router:metric("kvroute_loop_stall_seconds_bucket", ('"%g"'):format(bound_ms / 1e3))
  return router:metric("kvroute_loop_stall_seconds_count") - within
end

local function phase(name, run)
  local before = {}
  for i, bound_ms in ipairs(BOUNDS_MS) do
    before[i] = turns_over(bound_ms)
  end
  run()
  await_sweep()
  local row = ("%-26s %9.1f"):format(name, router:metric("kvroute_index_blocks") / 1e6)
  for i, bound_ms in ipairs(BOUNDS_MS) do
    row = row .. ("%8d"):format(turns_over(bound_ms) - before[i])
  end
  print(row .. ("%12.2f"):format(router:metric("kvroute_loop_longest_stall_seconds") * 1e3))
end

local function cpu_ms()
  return process.read_file(("/proc/%d/schedstat"):format(router.pid)):match("%d+") / 1e6
end

-- The yardstick: what ten of the longest prompts cost, when a worker holds them.
local function ten_long_queries_ms()
  local prompt = events.prompt(math.floor(LONGEST_PROMPT_TOKENS / 16), 16)
  router:settle(1, engines[1]:send(events.stored(prompt)))
  router:query(prompt.tokens)
  local start_ms = cpu_ms()
  for _ = 1, 100 do
    assert(router:query(prompt.tokens)["1"].gpu == #prompt.tokens)
  end
  return (cpu_ms() - start_ms) / 10
end

local function run()
  for id = 1, WORKERS do
    engines[id] = events.publisher({ replay = true })
    join(id, engines[id])
  end
  print(("%-26s %9s   turns over %s ms %12s"):format("phase", "M blocks",
    table.concat(BOUNDS_MS, ", "), "longest yet"))
  phase("growing", function()
    serve(RESIDENT_PROMPTS)
    assert(router:metric("kvroute_index_blocks") >= RESIDENT_PROMPTS * PROMPT_BLOCKS)
  end)
  phase("churning", function()
    serve(10 * WAVE_PROMPTS)
  end)
  phase("reloading the policy", function()
    process.write_file(policies .. "/key.lua", "return { key = function() return 'all' end }")
    router:call("POST", "/reload")
  end)
  phase("clearing a worker", function()
    router:settle(2, engines[2]:send(events.CLEARED))
  end)
  phase("dropping a worker", function()
    router:call("POST", "/unregister", { instance_id = 3 })
  end)
  phase("replaying its history", function()
    join(3, engines[3])
    router:settle(3, engines[3]:send())
    assert(router:metric("kvroute_batches_missed_total") == 0)
  end)
  phase("dropping all but one", function()
    for id = 2, WORKERS do
      router:call("POST", "/unregister", { instance_id = id })
    end
  end)
  print(("ten queries of %d tokens: %.2f ms"):format(LONGEST_PROMPT_TOKENS, ten_long_queries_ms()))
  router:stop()
end

local ok, failure = xpcall(run, debug.traceback)
stream:close()
process.clean_up()
assert(ok, failure)
