-- Each tenant may send so many requests a minute. The rest get 429, with a time to come back.

local PER_MINUTE = { search = 600, trial = 3 } -- by tenant
local OTHERS_PER_MINUTE = 60

local policy = {}

---@param request kvroute.Request
---@return nil, string?, kvroute.Refusal?
function policy.accept(request)
  local tenant = request.tenant or "anonymous" -- from --keys
  local limit = PER_MINUTE[tenant] or OTHERS_PER_MINUTE
  local ok, wait_s = kvroute.take("requests/" .. tenant, 1, limit / 60, limit)
  if not ok then
    return nil, "rate_limited", { status = 429, retry_after_s = wait_s }
  end
end

return policy
