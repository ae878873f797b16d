-- AIBrix's prefix cache router: the best match among the workers whose load is not unusual.

local MOST_IMBALANCE = 8 -- in requests; past it, only the least loaded are considered
local DEVIATIONS = 1 -- how far above the mean a match's load may be

local policy = {}

--- The match, in whole percent.
---@param worker kvroute.Worker
---@param request kvroute.Request
---@return number
function policy.score(worker, request)
  return math.floor(100 * worker.credit_tokens / math.max(1, request.prompt_tokens))
end

---@param workers kvroute.Worker[]
---@return kvroute.Worker
function policy.pick(workers)
  local least, most, sum, squares = math.huge, 0, 0, 0
  for i = 1, #workers do
    local load = workers[i].active_requests
    least, most = math.min(least, load), math.max(most, load)
    sum, squares = sum + load, squares + load * load
  end
  local mean = sum / #workers
  local deviation = math.sqrt(math.max(0, squares / #workers - mean * mean))
  local limit = most - least > MOST_IMBALANCE and least or mean + DEVIATIONS * deviation

  -- Load breaks ties between matches, so with no match at all the least loaded wins.
  local chosen, best, ties = workers[1], -math.huge, 0
  for i = 1, #workers do
    local worker = workers[i]
    local rank = worker.score * (most + 1) - worker.active_requests
    if worker.active_requests <= limit and rank >= best then
      ties = rank > best and 1 or ties + 1
      best = rank
      chosen = math.random(ties) == 1 and worker or chosen
    end
  end
  return chosen
end

return policy
