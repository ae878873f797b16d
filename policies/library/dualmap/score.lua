-- DualMap (arXiv 2602.06502): two hashes of the prefix name two workers. Take the one with the
-- better match, unless it would miss the time limit; then the one with less to prefill.

local PREFIX_TOKENS = 1024 -- must reach past a system prompt that most requests share
local LIMIT_S = 2
local PREFILL_TOKENS_PER_S = 25000

local policy = {}

---@param worker kvroute.Worker
---@param request kvroute.Request
---@return number
function policy.score(worker, request)
  local new_tokens = math.max(1, request.prompt_tokens - worker.credit_tokens)
  return -(worker.pending_prefill_tokens + new_tokens)
end

--- Rendezvous hashing: when a worker comes or goes, only its own prefixes move.
---@param workers kvroute.Worker[]
---@param prefix integer
---@param taken kvroute.Worker?
---@return kvroute.Worker
local function owner(workers, prefix, taken)
  local chosen, highest = workers[1], -1
  for i = 1, #workers do
    local draw = kvroute.hash(workers[i].key, prefix)
    if draw > highest and not (taken and workers[i].key == taken.key) then
      chosen, highest = workers[i], draw
    end
  end
  return chosen
end

---@param workers kvroute.Worker[]
---@param request kvroute.Request
---@return kvroute.Worker
function policy.pick(workers, request)
  local prefix = request:prefix_hash(PREFIX_TOKENS)
  local a = owner(workers, prefix)
  local b = owner(workers, prefix + 1, a)
  local warmer = b.credit_tokens > a.credit_tokens and b or a
  if a.credit_tokens ~= b.credit_tokens and -warmer.score <= LIMIT_S * PREFILL_TOKENS_PER_S then
    return warmer
  end
  return b.score > a.score and b or a
end

return policy
