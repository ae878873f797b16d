-- Choose the worker where a request costs the least time, to itself and to the others there.
-- docs/simulator.md has the reasoning and the results. Only the ratios of these figures matter.

local TOKEN_S, ATTENTION_S = 32e-6, 1e-9 -- to prefill a token, and more for each one before it
local WAIT_S = 40e-6 -- to wait for a token of another request's prefill
local CONTEXT_S = 10e-6 -- to decode beside a token of another request's prompt
local BURDEN_S = 2e-6 -- for another request to decode beside a token of this one's
local EVICTION = 5 -- a prefill also evicts what could have been reused: this many times its cost
local STALL = 0.5 -- and each request in flight bears this much of it
local CROWD = 6 -- at this many requests to a worker, a queue counts double
local STARVED = 0.1 -- with less than this of a fair share of the prefills, a worker's cache is idle
local MEMORY = 10 -- the history covers about this many requests for each worker

local policy = {}

-- The history: the tokens that each worker prefilled, as a moving mean over finished requests.
-- Rather than fade the old entries, each new one gets a greater `weight`.
local prefilled = {} ---@type table<string, number>
local total, weight, window, stale = 0, 1, MEMORY, true

---@param worker kvroute.Worker
---@param request kvroute.Request
---@return number
function policy.score(worker, request)
  local fleet_requests, worker_count = request.fleet_requests, request.worker_count
  window = MEMORY * worker_count
  stale = stale or fleet_requests == 0 -- so on an idle fleet, the longest prefix wins
  local coming_tokens, eviction = 0, EVICTION
  if not stale then
    -- In a request's lifetime, about as many others arrive as are in flight now.
    local own = prefilled[worker.key] or 0
    coming_tokens = own / weight * fleet_requests
    -- An idle cache is worth filling. That is how a hot prefix reaches every worker.
    local starved = math.max(0, 1 - own / total * worker_count / STARVED)
    eviction = EVICTION * (1 - starved * (1 - 1 / weight))
  end

  local tokens, cached = request.prompt_tokens, worker.credit_tokens
  local prefill_s = math.max(1, tokens - cached) * (TOKEN_S + ATTENTION_S * (tokens + cached) / 2)
  local queued_tokens = worker.pending_prefill_tokens * (1 + fleet_requests / worker_count / CROWD)
  return -(prefill_s * (1 + eviction + STALL * worker.active_requests)
    + WAIT_S * (queued_tokens + coming_tokens)
    + CONTEXT_S * worker.active_tokens
    + BURDEN_S * tokens * worker.active_requests)
end

---@param worker kvroute.Worker
---@param outcome kvroute.Outcome
function policy.finish(worker, outcome)
  if stale or weight > 1e100 then -- which also drops the workers that have left
    for key in pairs(prefilled) do
      prefilled[key] = nil
    end
    total, weight, stale = 0, 1, false
  end
  weight = weight * (1 + 1 / window)
  local entry = math.max(1, outcome.prompt_tokens - outcome.predicted_tokens) * weight / window
  prefilled[worker.key] = (prefilled[worker.key] or 0) + entry
  total = total + entry
end

return policy
