-- Session affinity: a session stays on its worker until it expires or that worker is overloaded.
-- A new session, and a request with none, goes to the fewest requests in flight.

local EXPIRY_S = 600 -- a session is forgotten after one to two of these without a request
local MOST_SESSIONS = 100000 -- in each of the two tables, which bounds the memory
local MOST_EXTRA_REQUESTS = 8 -- over the least busy worker

local policy = {}

-- Two generations of sessions' workers. Dropping the older one expires sessions with no sweep.
local recent, older = {}, {} ---@type table<integer, string>, table<integer, string>
local recent_count, recent_since_s = 0, -math.huge

---@param now_s number
local function expire(now_s)
  local age_s = now_s - recent_since_s
  if age_s >= EXPIRY_S or recent_count >= MOST_SESSIONS then
    recent, older = {}, age_s < 2 * EXPIRY_S and recent or {}
    recent_count, recent_since_s = 0, now_s
  end
end

---@param worker kvroute.Worker
---@return number
function policy.score(worker)
  return -worker.active_requests
end

---@param workers kvroute.Worker[]
---@param request kvroute.Request
---@return kvroute.Worker
function policy.pick(workers, request)
  local chosen = kvroute.best(workers)
  if not request.session then
    return chosen
  end
  expire(request.time_s)
  local session = kvroute.hash(request.session, kvroute.hash(request.model))
  local home = recent[session] or older[session]
  local limit = chosen.active_requests + MOST_EXTRA_REQUESTS
  for i = 1, #workers do
    if workers[i].key == home and workers[i].active_requests <= limit then
      chosen = workers[i]
    end
  end
  recent_count = recent_count + (recent[session] and 0 or 1)
  recent[session] = chosen.key
  return chosen
end

return policy
