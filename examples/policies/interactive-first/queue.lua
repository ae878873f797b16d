-- Batch work waits for a quiet worker, which leaves room for people. They never wait here.

local QUIET_REQUESTS = 4

local policy = {}

---@param worker kvroute.Worker
---@param request kvroute.Request
---@return boolean
function policy.hold(worker, request)
  return request.priority < 0 and worker.active_requests >= QUIET_REQUESTS
end

return policy
