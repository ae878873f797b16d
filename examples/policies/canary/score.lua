-- A tenth of all sessions go to the workers labelled `track=canary`, and stay there.

local CANARY_PERCENT = 10

local policy = {}

---@param worker kvroute.Worker
---@param canary boolean
---@return boolean
local function is_on_track(worker, canary)
  return (worker.labels.track == "canary") == canary
end

--- If the track has no worker, this returns nil, and the best of the others is chosen.
---@param workers kvroute.Worker[]
---@param request kvroute.Request
---@return kvroute.Worker?
function policy.pick(workers, request)
  local hash = request.session and kvroute.hash(request.session) or request:prefix_hash(1024)
  return kvroute.best(workers, is_on_track, hash % 100 < CANARY_PERCENT)
end

return policy
