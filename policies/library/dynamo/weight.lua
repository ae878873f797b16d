-- NVIDIA Dynamo's worth of a cached token, by tier.

local WEIGHTS = { gpu = 1, cpu = 0.75, disk = 0.25, external = 0.25 }

local policy = {}

---@param tier string
---@return number
function policy.weight(tier)
  return WEIGHTS[tier]
end

return policy
