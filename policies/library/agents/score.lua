-- The default score chooses the worker. These hooks keep the books for queue.lua.

local sessions = require("sessions")

local policy = {}

---@param worker kvroute.Worker
---@param request kvroute.Request
function policy.start(worker, request)
  request.state.resumed = sessions.resume(worker, request)
end

---@param worker kvroute.Worker
---@param outcome kvroute.Outcome
function policy.finish(worker, outcome)
  if outcome.ok and outcome.phase ~= "prefill" then
    sessions.pause(worker, outcome, outcome.state.resumed)
  end
end

return policy
