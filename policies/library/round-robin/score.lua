-- Each worker in turn, whatever it holds and however busy it is.

local policy = {}

local turns = {} ---@type table<string, integer> by model, since each has its own workers

---@return number
function policy.score()
  return 0
end

---@param workers kvroute.Worker[]
---@param request kvroute.Request
---@return kvroute.Worker
function policy.pick(workers, request)
  local turn = (turns[request.model] or 0) % #workers + 1
  turns[request.model] = turn
  return workers[turn]
end

return policy
