-- Requests with `"service_tier": "flex"` are batch work.

local policy = {}

---@param request kvroute.Request
function policy.accept(request)
  request.priority = request:field("service_tier") == "flex" and -1 or 0
end

return policy
