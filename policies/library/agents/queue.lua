-- For more agents than fit in memory. Sent at once, each would evict the others' contexts. So a
-- session whose context is cached goes on, and a new or evicted one waits for room. That serves far
-- more turns, and a few of them wait for minutes: docs/simulator.md has both figures.

local sessions = require("sessions")

local MOST_WAIT_S = 180 -- lower it for a shorter tail, at the cost of throughput

local policy = {}

--- A hit that every worker has is a system prompt, unless it ends where a recent turn did.
---@param worker kvroute.Worker
---@param request kvroute.Request
---@return boolean
local function is_resident(worker, request)
  local hit = worker.credit_tokens
  return hit >= request.prompt_tokens / 2
    and (hit > request.common_tokens or sessions.find(worker, hit) ~= nil)
end

--- Whether the requests that queue in the engine would evict this many tokens before they ran.
---@param worker kvroute.Worker
---@param request kvroute.Request
---@param tokens number
---@return boolean
local function is_overcommitted(worker, request, tokens)
  local booked = worker.active_tokens - request.common_tokens * (worker.active_requests - 1)
  return (worker.engine_waiting or 0) > 0 and booked + tokens > worker.capacity_tokens
end

---@param worker kvroute.Worker
---@param request kvroute.Request
---@return boolean
function policy.hold(worker, request)
  local capacity = worker.capacity_tokens
  if not capacity or worker.active_requests == 0 or request.waited_s >= MOST_WAIT_S then
    return false
  end
  -- Once held, a session waits for room like a new one. Else all would take turns, and all miss.
  if request.waited_s == 0 and is_resident(worker, request) then
    return is_overcommitted(worker, request, request.prompt_tokens)
  end
  -- The engine's figure counts a shared prefix once, but lacks what is still on its way there.
  local usage = worker.engine_kv_usage
  local used = usage and usage * capacity + worker.pending_prefill_tokens or worker.active_tokens
  local needed = sessions.kept_tokens(worker, request.time_s) + request.prompt_tokens
  return used + needed > capacity or is_overcommitted(worker, request, needed)
end

return policy
