-- llm-d's blend of three scorers: the cached share, the engine's queue and its free KV memory.
-- A figure that the engine has not reported counts as 0.

local PREFIX_WEIGHT, QUEUE_WEIGHT, MEMORY_WEIGHT = 3, 2, 2

local policy = {}

--- The queue's part depends on the other workers, so `pick` adds it.
---@param worker kvroute.Worker
---@param request kvroute.Request
---@return number
function policy.score(worker, request)
  return PREFIX_WEIGHT * worker.credit_tokens / math.max(1, request.prompt_tokens)
    + MEMORY_WEIGHT * (1 - (worker.engine_kv_usage or 0))
end

---@param workers kvroute.Worker[]
---@return kvroute.Worker
function policy.pick(workers)
  local least, most = math.huge, 0
  for i = 1, #workers do
    local waiting = workers[i].engine_waiting or 0
    least, most = math.min(least, waiting), math.max(most, waiting)
  end
  local chosen, best, ties = workers[1], -math.huge, 0
  for i = 1, #workers do
    local worker = workers[i]
    local queue = most > least and (most - (worker.engine_waiting or 0)) / (most - least) or 1
    local total = worker.score + QUEUE_WEIGHT * queue
    if total >= best then
      ties = total > best and 1 or ties + 1
      best = total
      chosen = math.random(ties) == 1 and worker or chosen
    end
  end
  return chosen
end

return policy
