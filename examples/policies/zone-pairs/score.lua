-- A prefill/decode pair stays in one zone, so that no KV cache crosses between zones.

local default = require("default.score")

local policy = {}

--- The decoder is chosen first.
---@param decoder kvroute.Worker
---@param request kvroute.Request
---@return boolean
function policy.split(decoder, request)
  request.state.zone = decoder.labels.zone
  return default.split(decoder, request)
end

---@param worker kvroute.Worker
---@param zone? string
---@return boolean
local function is_in(worker, zone)
  return worker.labels.zone == zone
end

--- When no prefiller is in the zone, the refusal leaves the prefill to the decoder.
---@param workers kvroute.Worker[]
---@param request kvroute.Request
---@return kvroute.Worker?, string?
function policy.pick(workers, request)
  if request.phase == "prefill" then
    return kvroute.best(workers, is_in, request.state.zone), "no_prefiller_in_zone"
  end
end

return policy
