-- Under overload, refuse some requests soon, so that the rest are served on time.

local REQUESTS_PER_WORKER = 8
local PATIENCE_S = 2

local policy = {}

---@param request kvroute.Request
---@return boolean?, string?, kvroute.Refusal?
function policy.hold(_, request)
  local full = request.fleet_requests >= REQUESTS_PER_WORKER * request.worker_count
  if full and request.waited_s >= PATIENCE_S then
    return nil, "overloaded", { status = 429, retry_after_s = 2 * PATIENCE_S }
  end
  return full
end

return policy
