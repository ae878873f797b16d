-- The worker with the fewest requests in flight.

local policy = {}

---@param worker kvroute.Worker
---@return number
function policy.score(worker)
  return -worker.active_requests
end

return policy
