-- The longest useful prefix, less a price for each request in flight.
-- While `kvroute serve --policies` watches this folder, a saved edit takes effect within a second.

-- How many cached tokens make up for one more request on a worker.
local TOKENS_PER_REQUEST = 512

local policy = {}

--- Runs for each candidate. The highest score wins, and nil excludes the worker.
--- A second argument would be the kvroute.Request. types/kvroute.lua lists every field.
---@param worker kvroute.Worker
---@return number?
function policy.score(worker)
  return worker.credit_tokens - TOKENS_PER_REQUEST * worker.active_requests
end

return policy
