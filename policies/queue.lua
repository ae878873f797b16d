-- Which held request goes first. There is no `hold` here, so by default nothing waits.

local TOKENS_PER_PRIORITY = 2 ^ 40 -- more than any tenant is served, so priority always wins

local policy = {}

--- The highest priority, then the tenant that was served least lately. Ties go by arrival.
---@param request kvroute.Request
---@return number
function policy.order(request)
  return request.tenant_tokens - TOKENS_PER_PRIORITY * request.priority
end

return policy
