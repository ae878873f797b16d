-- Prints the tables of docs/simulator.md: the default policy beside the best of the library.
-- From the project's root:  luajit tests/sim/compare.lua TRACE_DIRECTORY [reference]
-- It fails if the default misses its goals in the reference settings.

package.path = "./?.lua;" .. package.path
local sim = require("tests.sim.sim")

local MOST_TTFT_RATIO, MOST_MEAN_LATENCY_RATIO = 1.05, 0.92

local SHORT = "--systems 1 --system-tokens 1024 --message-tokens 100 --output-tokens 150 "
  .. "--chats 3000 --turns 3 --turn-gap-s 10 "

-- Each is a workload and more flags.
local REFERENCE = {
  { "conversation", "" },
  { "conversation", "--speedup 2" },
  { "conversation", "--workers 16 --speedup 4" },
  { "synthetic", "" },
  { "synthetic", "--speedup 2.5" },
}
local OTHERS = {
  { "conversation", "--workers 4" },
  { "synthetic", "--workers 4" },
  { "conversation", "--workers 64 --speedup 16" },
  { "synthetic", "--workers 64 --speedup 16" },
  { "conversation", "--slowdown 3" },
  { "synthetic", "--slowdown 3" },
  { "conversation", "--prefill-us 100" },
  { "conversation", "--step-ms 30" },
  { "conversation", "--speedup 0.3" },
  { "conversation", "--speedup 2 --cache-tokens 150000" },
  { "conversation", "--speedup 2 --cache-tokens 2000000" },
  { "conversation", "--speedup 2 --host-tokens 2000000" },
  { "conversation", "--speedup 2 --event-delay-ms 500 --poll-ms 1000" },
  { "synthetic", "--speedup 2.5 --event-delay-ms 500 --poll-ms 1000" },
  { "chats", "" },
  { "short chats", "--start-gap-s 0.03" },
  { "short chats", "--start-gap-s 0.008" },
  { "agents", "" },
}
local GENERATED = {
  chats = "",
  ["short chats"] = SHORT,
  agents = "--systems 2 --system-tokens 16000 --message-tokens 300 --chats 5000 --turns 1 "
    .. "--start-gap-s 0.05 ",
}

local directory = assert(arg[1], "usage: compare.lua TRACE_DIRECTORY [reference]")

local function run(workload, flags)
  if GENERATED[workload] then
    return sim.results(GENERATED[workload] .. flags)
  end
  return sim.results(flags, "--trace", ("%s/%s_trace.jsonl"):format(directory, workload))
end

--- The default's figure as a ratio to the library's best, and a cell that shows both.
local function against_the_best(results, key)
  local best = sim.least(results, key, 2)
  local ratio = results[1][key] / best[key]
  local name = best.policy:gsub("library:", "")
  return ratio, ("%.3f s | %+.1f%% on `%s`"):format(results[1][key], 100 * (ratio - 1), name)
end

--- Returns the geometric mean of the latency ratios, and whether each setting met its goals.
local function print_table(settings)
  print("| Workload and flags | Hit rate | Mean TTFT | Against the best | Mean latency "
    .. "| Against the best |\n|---|--:|--:|---|--:|---|")
  local product, all_met = 1, true
  for _, setting in ipairs(settings) do
    local workload, flags = unpack(setting)
    local results = run(workload, flags)
    local ttft_ratio, ttft = against_the_best(results, "ttft_mean_s")
    local latency_ratio, latency = against_the_best(results, "latency_mean_s")
    local name = flags == "" and workload or ("%s `%s`"):format(workload, flags)
    print(("| %s | %.1f%% | %s | %s |"):format(name, 100 * results[1].hit_rate, ttft, latency))
    product = product * latency_ratio
    all_met = all_met and latency_ratio <= 1 and ttft_ratio <= MOST_TTFT_RATIO
  end
  local mean = product ^ (1 / #settings)
  print(("\nLatency against the best, as a geometric mean: %+.1f%%\n"):format(100 * (mean - 1)))
  return mean, all_met
end

local mean, all_met = print_table(REFERENCE)
if arg[2] ~= "reference" then
  print_table(OTHERS)
end
assert(all_met and mean <= MOST_MEAN_LATENCY_RATIO, "the default policy missed its goals")
