-- Prints the main table of docs/simulator.md, and fails if a shipped policy misses its goals.
-- From the project's root:  luajit tests/sim/compare.lua TRACE_DIRECTORY [reference | SEED...]
-- With "reference" it is quick: one seed, shorter runs, and only each cell's strongest rivals.

package.path = "./?.lua;" .. package.path
local sim = require("tests.sim.sim")

local DEFAULT = { most_mean = 0.88, most_in_a_cell = 1.05, most_ttft_p99 = 1.5 }
local AGENTS = { most_mean = 0.75, least_throughput = 1.5 }
local RIVALS = "lmetric smg llm-d-blend llm-d-sticky"

local directory = assert(arg[1], "usage: compare.lua TRACE_DIRECTORY [reference | SEED...]")
local quick = arg[2] == "reference"
local seeds = (quick or not arg[2]) and { 1 } or { unpack(arg, 2) }

local function trace(name, speedup)
  return ("--trace %s_trace.jsonl --speedup %s"):format(name, speedup)
end

local function agents(count)
  return ("--agents %d --duration-s %d"):format(count, quick and 3600 or 7200)
end

-- Each has a name, flags and its strongest rivals.
local CELLS = {
  { "conversation ×2", trace("conversation", 2), "lmetric" },
  { "synthetic ×2.5", trace("synthetic", 2.5), "smg llm-d-blend" },
  { "conversation ×4, overloaded", trace("conversation", 4), "lmetric" },
  { "conversation ×2, half 2× slower",
    trace("conversation", 2) .. " --pool count=4 count=4,slowdown=2", "lmetric" },
  { "50 agents", agents(50), "lmetric" },
  { "100 agents", agents(100), "llm-d-blend" },
  { "200 agents", agents(200), "llm-d-sticky", is_crowded = true },
  { "100 agents, and chats", "--agents 100 --chats 3700 --start-gap-s 1 --duration-s 3600",
    "lmetric" },
}

--- The default, library:agents and then the rivals, each as its mean over the seeds.
local function run(cell)
  local rivals = (quick and cell[3] or RIVALS):gsub("%S+", "library:%0")
  local file, flags = cell[2]:match("^%-%-trace (%S+) (.*)")
  local path = file and { "--trace", directory .. "/" .. file } or {} -- it may have spaces
  flags = flags or cell[2]
  local means = {}
  for _, seed in ipairs(seeds) do
    local words = "%s --poll-ms 50 --seed %s --policies default library:agents %s"
    for i, result in ipairs(sim.results(words:format(flags, seed, rivals), unpack(path))) do
      assert(result.refused == 0 and result.policy_errors == 0, result.policy .. " failed requests")
      means[i] = means[i] or { policy = result.policy:gsub("library:", "") }
      for key, value in pairs(result) do
        if type(value) == "number" then
          means[i][key] = (means[i][key] or 0) + value / #seeds
        end
      end
    end
  end
  return means
end

local misses = {}
local function expect(holds, ...)
  misses[#misses + 1] = not holds and string.format(...) or nil
end

local function describe(result, best)
  local change = 100 * (result.latency_mean_s / best.latency_mean_s - 1)
  local text = ("%.0f%%, %.3g, **%.3g**"):format(100 * result.hit_rate, result.ttft_p99_s,
    result.latency_mean_s)
  return result == best and ("`%s` %s"):format(best.policy, text)
    or ("%s (%+.0f%%)"):format(text, change)
end

print("| Load | Best published | Default | `library:agents` |\n|---|---|---|---|")
local default_mean, agents_mean, throughput = 1, 1, 0
for _, cell in ipairs(CELLS) do
  local results = run(cell)
  local default, holding, best = results[1], results[2], sim.least(results, "latency_mean_s", 3)
  print(("| %s | %s | %s | %s |"):format(cell[1], describe(best, best), describe(default, best),
    describe(holding, best)))
  io.flush()
  local ratio, tail = default.latency_mean_s / best.latency_mean_s,
    default.ttft_p99_s / best.ttft_p99_s
  expect(ratio <= DEFAULT.most_in_a_cell, "the default's latency on %s is x%.3f", cell[1], ratio)
  expect(tail <= DEFAULT.most_ttft_p99, "the default's p99 TTFT on %s is x%.2f", cell[1], tail)
  expect(default.held_share == 0, "the default held requests on %s", cell[1])
  default_mean = default_mean * ratio ^ (1 / #CELLS)
  agents_mean = agents_mean * (holding.latency_mean_s / best.latency_mean_s) ^ (1 / #CELLS)
  throughput = cell.is_crowded and holding.requests_per_s / best.requests_per_s or throughput
end
print(("\nMean latency against the best, as a geometric mean: default %+.1f%%, agents %+.1f%%.")
  :format(100 * (default_mean - 1), 100 * (agents_mean - 1)))
print(("With 200 agents, library:agents serves %.2f times the turns a second."):format(throughput))

expect(default_mean <= DEFAULT.most_mean, "the default's mean latency is too high")
expect(agents_mean <= AGENTS.most_mean, "the mean latency of library:agents is too high")
expect(throughput >= AGENTS.least_throughput, "library:agents serves too few turns")
assert(#misses == 0, table.concat(misses, "; "))
