-- Which requests may share cached blocks, and what a hit needs of each cache group.

-- Any other kind must hold the whole prefix, which can only under-predict.
local RULES = {
  sliding_window = "window",
  sliding_window_mla = "window",
  mamba = "state",
}

local policy = {}

--- Runs on each query, and on each store that starts a prompt. Equal keys share cache.
---@param subject kvroute.Subject
---@return string
function policy.key(subject)
  local model, adapter = subject.model, subject.lora_name or ""
  -- The lengths keep adapter "ab" with salt "c" apart from adapter "a" with salt "bc".
  return #model .. ":" .. #adapter .. ":" .. model .. adapter .. (subject.cache_salt or "")
end

--- Runs on each store that the gate admits.
---@param event kvroute.Event
---@return kvroute.GroupRule
function policy.group(event)
  return RULES[event.kind] or "prefix"
end

return policy
