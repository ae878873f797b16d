-- Admit only the blocks that the engine itself can serve.

local policy = {}

--- Runs on each store and removal. The reason labels kvroute_events_filtered_total.
---@param event kvroute.Event
---@return boolean admitted, string? reason
function policy.gate(event)
  local locality = event.locality
  if locality and locality ~= "LOCAL" then
    return false, "non_local_locality"
  end
  -- A storage backend that reports its own pages names itself here. They are not the engine's.
  if event.ownership then
    return false, "foreign_ownership"
  end
  return true
end

return policy
