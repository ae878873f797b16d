-- The least cost wins, counted in tokens. docs/simulator.md has the reasons and the results.
local AFFINITY = 10 -- what a new token evicts: raise it for more hits, lower it for an even load
local QUEUE = 0.25 -- what a token queued for prefill costs: raise it for quicker first tokens
local LOCAL_TOKENS = 1024 -- a decoder prefills up to this many: raise it if transfers are slow
local answers, last_answer, policy = 0, setmetatable({}, { __mode = "k" }), {}
---@type fun(worker: kvroute.Worker, request: kvroute.Request): number
function policy.score(worker, request)
  local new = math.max(1, request.prompt_tokens - worker.credit_tokens)
  local prefill = new * (1 + worker.active_requests) -- it also stalls each request in flight
  local strangers = math.max(0, (worker.engine_waiting or 0) - (worker.engine_booked or 0))
  local queue = QUEUE * worker.pending_prefill_tokens + strangers * request.prompt_tokens
  local decode = worker.active_tokens -- each token in flight slows every step
  local fullness = math.min(1, worker.active_tokens / (worker.capacity_tokens or math.huge))
  -- A worker that is cold, or has sat out AFFINITY rounds, pays only for what an idle peer has.
  local cold = worker.resident_tokens < request.prompt_tokens and not last_answer[worker]
  local stale = answers - (last_answer[worker] or 0) > AFFINITY * request.worker_count
  local unused = (cold or stale) and worker.active_requests == 0 and request.fleet_requests > 0
  local needless = math.max(0, (request.idle_credit_tokens or 0) - worker.credit_tokens)
  local evictions = unused and needless or new * (1 + fullness ^ 2)
  return -(prefill + queue + decode + AFFINITY * evictions)
end
---@type fun(worker: kvroute.Worker, outcome: kvroute.Outcome)
function policy.finish(worker, outcome)
  if outcome.ok then answers, last_answer[worker] = answers + 1, answers + 1 end
end
---@type fun(decoder: kvroute.Worker, request: kvroute.Request): boolean
function policy.split(decoder, request)
  return request.prompt_tokens - decoder.credit_tokens > LOCAL_TOKENS
end
return policy
