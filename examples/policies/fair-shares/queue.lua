-- When the fleet is full, tenants are served tokens in proportion to their shares.

local REQUESTS_PER_WORKER = 8 -- keep the engines' own queues short, so that the order is ours
local SHARES = { search = 3 } -- by tenant; any other has 1

local policy = {}

---@param request kvroute.Request
---@return boolean
function policy.hold(_, request)
  return request.fleet_requests >= REQUESTS_PER_WORKER * request.worker_count
end

---@param request kvroute.Request
---@return number
function policy.order(request)
  return request.tenant_tokens / (SHARES[request.tenant] or 1)
end

return policy
