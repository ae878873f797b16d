-- No tenant gets a cache hit from another's prompt, so none can time what others have asked.

local SECRET = "change me" -- so that nobody who reaches an engine directly can guess a salt

local policy = {}

---@param request kvroute.Request
---@return nil, string?, kvroute.Refusal?
function policy.accept(request)
  local tenant = request.tenant -- from --keys
  if not tenant then
    return nil, "no_tenant", { status = 401 }
  end
  -- The client's own salt still divides its tenant's cache. The length keeps the two apart.
  request.cache_salt = SECRET .. #tenant .. ":" .. tenant .. (request.cache_salt or "")
end

return policy
