-- What a cached token saves, as a share of computing it again. Slower tiers must be copied first.

local WORTH = { gpu = 1, cpu = 0.75, disk = 0.25, external = 0.25 }

local policy = {}

--- Runs for each candidate, whose `credit_tokens` is the weighted sum of its match.
---@param tier kvroute.Tier
---@return number
function policy.weight(tier)
  return WORTH[tier]
end

return policy
