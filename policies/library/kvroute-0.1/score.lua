-- The default of kvroute 0.1.0: the worker where a request costs the least time, to itself and to
-- the others there. Only the ratios of the times matter.

local TOKEN_S, ATTENTION_S = 32e-6, 1e-9 -- to prefill a token, and more for each one before it
local WAIT_S = 50e-6 -- to wait for a token of another request's prefill
local CONTEXT_S = 10e-6 -- to decode beside a token of another request's prompt
local BURDEN_S = 2e-6 -- for another request to decode beside a token of this one's
local EVICTION = 5 -- a prefill evicts what could have been reused: this many times its own cost
local STALL = 0.5 -- and each request in flight bears this much of it
local CROWD = 12 -- at this many requests to a worker, queues count double and the future half
local MEMORY, PATIENCE = 10, 3 -- the spans of `prefills` and `slacks`, in rounds

local max, min = math.max, math.min
local policy = {}

-- Two moving means for each worker: the tokens that it prefills in a round (one request for each
-- worker of the fleet), and how far its requests in flight fall short of the mean, as a share.
---@type table<kvroute.Worker, number>, table<kvroute.Worker, number>
local prefills, slacks = setmetatable({}, { __mode = "k" }), setmetatable({}, { __mode = "k" })

---@param worker kvroute.Worker
---@param request kvroute.Request
---@return number
function policy.score(worker, request)
  local requests, fleet, size = worker.active_requests, request.fleet_requests, request.worker_count
  local mean, slack = fleet / size, slacks[worker] or 0
  local keep = min(1, fleet) -- an idle fleet forgets, so the longest prefix wins
  slack = keep * (slack + ((mean - requests) / (mean + 0.1) - slack) / (PATIENCE * size + fleet))
  local prefilled = keep * (prefills[worker] or 0) * (1 - 1 / (MEMORY * size))
  if not request.dry_run then
    slacks[worker], prefills[worker] = slack, prefilled
  end

  local tokens, cached, active = request.prompt_tokens, worker.credit_tokens, worker.active_tokens
  local prefill_s = max(1, tokens - cached) * (TOKEN_S + ATTENTION_S * (tokens + cached) / 2)
  local eviction = EVICTION * min(1, 2 * (1 - slack)) -- an underused cache is worth filling
  local crowding = 1 + mean / CROWD
  local queued = worker.pending_prefill_tokens * crowding
  local coming = prefilled * mean / crowding -- the prefills that will interrupt this answer
  local unbooked = tokens * max(0, (worker.engine_waiting or 0) - (worker.engine_booked or 0))
  local overflow = min(active, max(0, active + tokens - (worker.capacity_tokens or math.huge)))
  return -(prefill_s * (1 + eviction + STALL * requests)
    + WAIT_S * (queued + coming + unbooked + overflow)
    + CONTEXT_S * active + BURDEN_S * tokens * requests)
end

---@param worker kvroute.Worker
---@param outcome kvroute.Outcome
function policy.finish(worker, outcome)
  if outcome.ok then
    local tokens = outcome.prompt_tokens - outcome.predicted_tokens
    prefills[worker] = (prefills[worker] or 0) + tokens / MEMORY
  end
end

return policy
