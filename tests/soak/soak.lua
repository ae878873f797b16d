-- The soak: rounds of traffic and mishaps, each ending in a checkpoint. Any failure is an error.

local audit = require("tests.soak.audit")
local Fleet = require("tests.soak.fleet")
local process = require("tests.support.process")
local Traffic = require("tests.soak.traffic")

local ROUND_S, STRIKE_S, EDIT_S = 30, 0.4, 1
-- Memory is judged over the second half, and only once that is past the warming up.
local MEMORY_RUN_S, MEMORY_GROWTH = 480, 1.1

local function storm(fleet, traffic, seconds)
  local strike_s, edit_s, end_s = 0, 0, process.now() + seconds
  while process.now() < end_s do
    local now_s = process.now()
    if now_s >= strike_s then
      strike_s = now_s + STRIKE_S
      fleet:strike()
    end
    if now_s >= edit_s then
      edit_s = now_s + EDIT_S
      fleet:edit_policy()
      fleet:observe()
    end
    fleet:heal(now_s)
    traffic:step()
  end
  fleet:heal(math.huge)
  traffic:drain()
end

local function check_flat(router, result, seconds)
  process.wait_for(function() -- pooled connections take a few seconds to expire
    result.descriptors[2] = audit.descriptors(router)
    return result.descriptors[2] <= result.descriptors[1]
  end, function()
    return ("descriptors to fall back to %d, from %d"):format(unpack(result.descriptors))
  end)
  local memory = result.memory_kb
  local middle, last = memory[math.ceil(#memory / 2)], memory[#memory]
  if seconds >= MEMORY_RUN_S and last > MEMORY_GROWTH * middle then
    error(("memory grew from %d KB to %d KB in the second half"):format(middle, last))
  end
end

--- Calls `report` with the result so far after each checkpoint, and returns the result.
return function(seconds, seed, has_pairs, report)
  math.randomseed(seed)
  local counts = setmetatable({}, { __index = function() return 0 end })
  local result = { counts = counts, answers = 0, credited = 0, held = 0, memory_kb = {} }
  local fleet = Fleet.start(counts, has_pairs)
  local traffic = Traffic.new(fleet, counts)
  audit.idle(fleet)
  audit.credit(fleet, {}, result)
  result.descriptors = { audit.descriptors(fleet.router) }

  local rounds = math.max(2, math.ceil(seconds / ROUND_S))
  for round = 1, rounds do
    storm(fleet, traffic, seconds / rounds)
    audit.idle(fleet)
    audit.credit(fleet, traffic.sample, result)
    result.memory_kb[round] = audit.memory_kb(fleet.router)
    report(result, round, rounds)
  end
  assert(result.credited > 0, "the router credited nothing, so the checkpoints proved nothing")
  check_flat(fleet.router, result, seconds)
  for _, name in ipairs({ "events_total", "batches_missed_total", "engine_restarts_total",
    "policy_errors_total", "policy_reloads_total", "proxy_retries_total", "queue_holds_total" }) do
    counts["kvroute_" .. name] = fleet.router:metric("kvroute_" .. name)
  end
  for _, outcome in ipairs({ "ok", "error" }) do
    assert(fleet.router:metric("kvroute_policy_reloads_total", outcome) > 0,
      "no policy edit ended in " .. outcome)
  end
  counts["remote prefills"] = fleet.router:metric("kvroute_pair_prefills_total", '"remote"')
  assert(counts.kvroute_queue_holds_total > 0, "no request was held, so the queue was not tried")
  assert(has_pairs == (counts["remote prefills"] > 0), "the pairs were not tried")
  assert(counts["requests that failed on three engines"] <= 0.02 * counts["requests completed"] + 1,
    "over 2% of the requests failed")
  fleet:stop()
  return result
end
