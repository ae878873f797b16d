-- llm-d's prefix affinity: the least prefill among the workers that hold most of the prompt,
-- unless their queues are far longer than the others'.

local STICKY_SHARE = 0.8
local MOST_EXTRA_QUEUE_TOKENS = 286700

local policy = {}

local kept = {} ---@type kvroute.Worker[] reused, so that a request makes no garbage

---@param worker kvroute.Worker
---@param request kvroute.Request
---@return number
function policy.score(worker, request)
  local new_tokens = math.max(1, request.prompt_tokens - worker.credit_tokens)
  return -(worker.pending_prefill_tokens + new_tokens)
end

---@param workers kvroute.Worker[]
---@param request kvroute.Request
---@return kvroute.Worker
function policy.pick(workers, request)
  local count, sticky_queue, other_queue = 0, math.huge, math.huge
  for i = 1, #workers do
    local worker = workers[i]
    if worker.credit_tokens >= STICKY_SHARE * request.prompt_tokens then
      count = count + 1
      kept[count] = worker
      sticky_queue = math.min(sticky_queue, worker.pending_prefill_tokens)
    else
      other_queue = math.min(other_queue, worker.pending_prefill_tokens)
    end
  end
  for i = #kept, count + 1, -1 do
    kept[i] = nil
  end
  return kvroute.best(sticky_queue - other_queue > MOST_EXTRA_QUEUE_TOKENS and workers or kept)
end

return policy
