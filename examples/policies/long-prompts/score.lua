-- Long prompts go to the workers labelled `pool=long`, so that their prefills stall no short chat.

local LONG_TOKENS = 8192

local policy = {}

---@param worker kvroute.Worker
---@param long boolean
---@return boolean
local function is_in_pool(worker, long)
  return (worker.labels.pool == "long") == long
end

--- If the pool has no worker, this returns nil, and the best of the others is chosen.
---@param workers kvroute.Worker[]
---@param request kvroute.Request
---@return kvroute.Worker?
function policy.pick(workers, request)
  return kvroute.best(workers, is_in_pool, request.prompt_tokens >= LONG_TOKENS)
end

return policy
