-- NVIDIA Dynamo's cost: the tokens to prefill, queued and new, plus the tokens in flight.

local TEMPERATURE = 0 -- at 0 the cheapest worker always wins; above it, dearer ones get a chance

local policy = {}

---@param worker kvroute.Worker
---@param request kvroute.Request
---@return number
function policy.score(worker, request)
  local new_tokens = math.max(1, request.prompt_tokens - worker.credit_tokens)
  return -(worker.pending_prefill_tokens + new_tokens + worker.active_tokens)
end

---@param workers kvroute.Worker[]
---@return kvroute.Worker
function policy.pick(workers)
  local chosen = kvroute.best(workers)
  local best, worst = chosen.score, chosen.score
  for i = 1, #workers do
    worst = math.min(worst, workers[i].score)
  end
  local scale = (best - worst) * TEMPERATURE
  if scale == 0 then
    return chosen
  end
  -- A weighted draw in one pass: each worker takes over with its share of the weight so far.
  local total = 0
  for i = 1, #workers do
    local weight = math.exp((workers[i].score - best) / scale)
    total = total + weight
    if math.random() * total < weight then
      chosen = workers[i]
    end
  end
  return chosen
end

return policy
