-- The less busy of two workers drawn at random (Mitzenmacher, "The Power of Two Choices").

local policy = {}

---@param worker kvroute.Worker
---@return number
function policy.score(worker)
  return -worker.active_requests
end

---@param workers kvroute.Worker[]
---@return kvroute.Worker
function policy.pick(workers)
  if #workers == 1 then
    return workers[1]
  end
  local first = math.random(#workers)
  local second = (first + math.random(#workers - 1) - 1) % #workers + 1
  local a, b = workers[first], workers[second]
  return b.score > a.score and b or a
end

return policy
