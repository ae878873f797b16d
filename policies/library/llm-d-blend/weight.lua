-- llm-d's worth of a cached token, by tier. The slower two are kvroute's defaults.

local WEIGHTS = { gpu = 1, cpu = 0.8, disk = 0.25, external = 0.25 }

local policy = {}

---@param tier string
---@return number
function policy.weight(tier)
  return WEIGHTS[tier]
end

return policy
