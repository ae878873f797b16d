-- The cache-aware policy of SGLang's router and SMG: the best match, unless it is poor or the
-- fleet is out of balance. Then, and between equal matches, the fewest requests in flight.

local LEAST_MATCH = 0.3
local BALANCE_REQUESTS, BALANCE_RATIO = 64, 1.5 -- the fleet is out of balance past both

local policy = {}

local matches = {} ---@type kvroute.Worker[] reused, so that a request makes no garbage

---@param worker kvroute.Worker
---@return number
function policy.score(worker)
  return -worker.active_requests
end

---@param workers kvroute.Worker[]
---@param request kvroute.Request
---@return kvroute.Worker
function policy.pick(workers, request)
  local least, most, longest = math.huge, 0, 0
  for i = 1, #workers do
    local worker = workers[i]
    least, most = math.min(least, worker.active_requests), math.max(most, worker.active_requests)
    longest = math.max(longest, worker.credit_tokens)
  end
  local unbalanced = most - least > BALANCE_REQUESTS and most > BALANCE_RATIO * least
  if unbalanced or longest <= LEAST_MATCH * request.prompt_tokens then
    return kvroute.best(workers)
  end
  local count = 0
  for i = 1, #workers do
    if workers[i].credit_tokens == longest then
      count = count + 1
      matches[count] = workers[i]
    end
  end
  for i = #matches, count + 1, -1 do
    matches[i] = nil
  end
  return kvroute.best(matches)
end

return policy
