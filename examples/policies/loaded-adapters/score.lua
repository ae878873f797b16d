-- Prefer the workers that have the request's adapter loaded, until they are all busy.

local BUSY_REQUESTS = 16 -- past this, loading the adapter on another worker pays

local policy = {}

---@param worker kvroute.Worker
---@return boolean?
local function is_ready(worker)
  return worker.has_adapter and worker.active_requests < BUSY_REQUESTS
end

--- Returning nil leaves the choice to the scores alone.
---@param workers kvroute.Worker[]
---@param request kvroute.Request
---@return kvroute.Worker?
function policy.pick(workers, request)
  return request.lora_name and kvroute.best(workers, is_ready)
end

return policy
