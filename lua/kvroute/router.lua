-- The whole router: events in, decisions out. Misuse raises; a refusal is `nil, message`.
-- Tables have the fields of the structs in kvroute.h, which documents them.

local C = require("kvroute.library")
local Digest = require("kvroute.digest")
local Job = require("kvroute.job")
local Policy = require("kvroute.policy")
local Worker = require("kvroute.worker")
local decisions = require("kvroute.decisions")
local ffi = require("ffi")
local handle = require("kvroute.handle")
local kinds = require("kvroute.kinds")
local structs = require("kvroute.structs")

local argument, boolean, number = kinds.argument, kinds.boolean, kinds.number
local text, u32, u64 = kinds.text, kinds.u32, kinds.u64

---@class kvroute.WorkerConfig
---@field instance_id kvroute.U64
---@field model string
---@field dp_rank? integer
---@field routing_group? string
---@field labels? table<string, string>
---@field capacity_tokens? integer
---@field eventless? boolean
---@field options? kvroute.RankOptions

---@class kvroute.RouteRequest
---@field model string
---@field prompt? kvroute.Prompt
---@field texts? string[]
---@field routing_group? string
---@field max_tokens? integer
---@field session? string
---@field headers? table<string, string>
---@field among? kvroute.RouterWorker[]
---@field reserve? boolean
---@field no_expiry? boolean

local OPTIONS = kinds.struct("kvr_router_options", {
  index_bytes = u64,
  guess_bytes = u64,
  reservation_s = number,
  reservation_base = u64,
  max_reservations = u32,
  guess_s = number,
  confirm_s = number,
  engine_report_s = number,
})

local CONFIG = kinds.struct("kvr_worker_config", {
  instance_id = u64,
  dp_rank = u32,
  eventless = boolean,
  model = text,
  routing_group = text,
  labels = structs.pairs("labels", "label_count"),
  capacity_tokens = u64,
  options = structs.rank_options,
})

---@type kvroute.Kind
local WORKER = {
  put = function(worker)
    return handle.pointer(Worker, worker)
  end,
  get = handle.address,
}

local REQUEST = kinds.struct("kvr_request", {
  model = text,
  routing_group = text,
  prompt = structs.prompt,
  texts = kinds.list(text, "kvr_text", "texts", "text_count"),
  max_tokens = u32,
  session = text,
  headers = structs.pairs("headers", "header_count"),
  among = kinds.list(WORKER, "kvr_worker *", "among", "among_count"),
  reserve = boolean,
  no_expiry = boolean,
})

local OVERLAP =
  kinds.struct("kvr_overlap", { instance_id = u64, dp_rank = u32, tokens = structs.by_tier(u32) })

local STATS = kinds.struct("kvr_router_stats", kinds.with_fields({
  index = structs.index_stats,
  refusals = structs.refusals,
  worker_count = u32,
}, u64, [[events_applied events_filtered bad_messages orphan_stores decisions refused_decisions
  reservations reservations_expired guesses guess_bytes shadow_decisions shadow_disagreements
  shadow_cached_tokens shadow_live_cached_tokens]]))

local JOB_STATS = kinds.struct("kvr_job_stats", kinds.with_fields({
  shadow_refusals = structs.tally("shadow_refusals", "shadow_refusal_count"),
}, u64, [[jobs held held_bytes holds shed buckets buckets_evicted slow_policy_warnings
  shadow_holds]]))

local LEARNING_STATS = kinds.struct("kvr_learning_stats", kinds.with_fields({}, u64, [[prompts bytes
  max_bytes learned_from_tags learned_from_sessions learned_from_tokens forgotten ambiguous
  checks_passed checks_failed observed_requests observed_tokens predicted_tokens failing_models]]))

local ASK_REASON = kinds.enum({ "no", "unknown_text", "reasoning", "failing", "layout" })

local QUEUE_LIMITS =
  kinds.sized("kvr_queue_limits", { max_requests = u64, max_bytes = u64, max_wait_s = number })

---@class kvroute.Router: kvroute.Handle
---@field jobs table<kvroute.Job, true> the open ones
---@field revision integer counts the changes that leave a copy of a candidate dangling
local Router = handle.class("router")

Router.close = handle.close

---@param self kvroute.Router
---@return any
local function pointer(self)
  return handle.pointer(Router, self)
end

--- Starts with the shipped policy, at time 0.
---@param options? table as kvr_router_options
---@return kvroute.Router
function Router.new(options)
  local router = C.kvr_router_new(argument(OPTIONS, options, "options"))
  local self = handle.own(Router, router, C.kvr_router_free)
  self.jobs, self.revision = {}, 0
  return self
end

--- Takes `policy` over: it cannot be used again. The index and the load stay as they are.
---@param policy kvroute.Policy
function Router:set_policy(policy)
  local router = pointer(self)
  handle.pointer(Policy, policy)
  C.kvr_router_set_policy(router, handle.release(policy))
end

--- Likewise for a policy that scores every request but decides nothing. Nil ends the trial.
---@param policy? kvroute.Policy
function Router:set_shadow(policy)
  local router = pointer(self)
  local taken = policy and handle.pointer(Policy, policy) and handle.release(policy)
  C.kvr_router_set_shadow(router, taken)
end

---@return kvroute.PolicyInfo
function Router:policy_info()
  return handle.borrow(Policy, C.kvr_router_policy(pointer(self)), self):info()
end

---@return kvroute.PolicyInfo?
function Router:shadow_info()
  local shadow = C.kvr_router_shadow(pointer(self))
  return shadow ~= nil and handle.borrow(Policy, shadow, self):info() or nil
end

--- Admits one more medium.
---@param medium string
---@param tier kvroute.Tier
---@return true?, string?
function Router:map_medium(medium, tier)
  local failure = handle.new_error()
  return handle.result(C.kvr_router_map_medium(pointer(self), argument(text, medium, "medium"),
    argument(structs.tier, tier, "tier"), failure), failure)
end

--- Sets the time, expires what is due and does a slice of deferred work. True while more is left.
---@param now_s number on any clock that never goes back
---@return boolean
function Router:tick(now_s)
  return C.kvr_router_tick(pointer(self), argument(number, now_s, "now_s"))
end

---@param config kvroute.WorkerConfig
---@return kvroute.RouterWorker?, string?
function Router:add_worker(config)
  local added, failure = ffi.new("kvr_worker *[1]"), handle.new_error()
  local status =
    C.kvr_router_add_worker(pointer(self), argument(CONFIG, config, "config"), added, failure)
  local ok, message = handle.result(status, failure)
  return ok and handle.borrow(Worker, added[0], self), message
end

--- Its blocks, guesses and reservations go with it.
---@param worker kvroute.RouterWorker
function Router:remove_worker(worker)
  C.kvr_router_remove_worker(pointer(self), handle.pointer(Worker, worker, self))
  worker.pointer, self.revision = nil, self.revision + 1
end

---@param router kvroute.Router
---@param request kvroute.RouteRequest
---@return any # a kvr_request
local function convert_request(router, request)
  local converted = argument(REQUEST, request, "request")
  for _, worker in ipairs(request and request.among or {}) do
    handle.pointer(Worker, worker, router)
  end
  return converted
end

--- Lists the workers that hold some of the prompt. A tier's tokens include the faster tiers'.
---@param request kvroute.RouteRequest
---@return { instance_id: kvroute.U64, dp_rank: integer, tokens: table }[]?, string?
function Router:query(request)
  local overlaps, count = ffi.new("const kvr_overlap *[1]"), ffi.new("uint32_t[1]")
  local status = C.kvr_router_query(pointer(self), convert_request(self, request), overlaps, count)
  local ok, message = handle.result(status)
  return ok and kinds.get_list(OVERLAP, overlaps[0], count[0]), message
end

--- Lets the policy choose. Its refusal is a decision too, with `refusal` in place of `chosen`.
---@param request kvroute.RouteRequest
---@return kvroute.Decision?, string?
function Router:route(request)
  local result = ffi.new("kvr_decision") --[[@as any]]
  local status = C.kvr_router_route(pointer(self), convert_request(self, request), result)
  return decisions.of(status, result)
end

--- Runs `accept`. A refusal is `nil, reason, { status = ..., retry_after_s = ... }`.
---@param config kvroute.JobConfig
---@return kvroute.Job?, string?, kvroute.Refusal?
function Router:begin(config)
  pointer(self)
  return Job.begin(self, config)
end

---@param limits { max_requests?: integer, max_bytes?: integer, max_wait_s?: number }
---@return true?, string?
function Router:set_queue_limits(limits)
  local router = pointer(self)
  return handle.result(
    C.kvr_router_set_queue_limits(router, argument(QUEUE_LIMITS, limits, "limits")))
end

--- The next job to leave the queue, and what Job:place would have returned. Nil if none can now.
---@return kvroute.Job?, kvroute.Decision?, string?
function Router:release()
  while C.kvr_router_release_due(pointer(self)) do
    local job, decision, message = Job.release(self)
    if job then
      return job, decision, message
    end
  end
  return nil
end

--- A job's try has been sent: runs `start`.
---@param reservation_id kvroute.U64
---@return true?, string?
function Router:start(reservation_id)
  local router, id = pointer(self), argument(u64, reservation_id, "reservation_id")
  return handle.result(C.kvr_router_start(router, id))
end

--- Moves a reservation to the worker that really serves it.
---@param reservation_id kvroute.U64
---@param worker kvroute.RouterWorker
---@return true?, string?
function Router:move(reservation_id, worker)
  local router, id = pointer(self), argument(u64, reservation_id, "reservation_id")
  return handle.result(C.kvr_router_move(router, id, handle.pointer(Worker, worker, self)))
end

--- While `remote`, another worker computes the prompt, so the reservation books no prefill.
---@param reservation_id kvroute.U64
---@param remote boolean
---@return true?, string?
function Router:set_remote_prefill(reservation_id, remote)
  local router, id = pointer(self), argument(u64, reservation_id, "reservation_id")
  return handle.result(
    C.kvr_router_set_remote_prefill(router, id, argument(boolean, remote, "remote")))
end

--- Call at the first output token. The request leaves `pending_prefill_tokens`, and stays active.
---@param reservation_id kvroute.U64
---@return true?, string?
function Router:prefill_complete(reservation_id)
  local router, id = pointer(self), argument(u64, reservation_id, "reservation_id")
  return handle.result(C.kvr_router_prefill_complete(router, id))
end

--- Releases a reservation, and runs `finish` if its try was sent.
---@param reservation_id kvroute.U64
---@param outcome? kvroute.JobOutcome a success
---@return true?, string?
function Router:finish(reservation_id, outcome)
  local router, id = pointer(self), argument(u64, reservation_id, "reservation_id")
  return handle.result(C.kvr_router_finish_try(router, id, decisions.outcome(outcome)))
end

--- Why to wait for a tokenizer before routing the digest's text, or nil if there is no need.
---@param request kvroute.RouteRequest only its `model` and `routing_group` count
---@param digest kvroute.Digest
---@return string?
function Router:should_ask(request, digest)
  local reason = ASK_REASON.get(C.kvr_router_should_ask(pointer(self),
    convert_request(self, request), handle.pointer(Digest, digest)))
  return reason ~= "no" and reason or nil
end

--- Teaches that the digest's text has the tokens in `request.prompt`.
---@param request kvroute.RouteRequest
---@param digest kvroute.Digest
---@return true?, string?
function Router:learn_tokens(request, digest)
  return handle.result(C.kvr_router_learn_tokens(pointer(self), convert_request(self, request),
    handle.pointer(Digest, digest)))
end

--- Past `bytes` the least recently used prompts are forgotten. 0 is the default.
---@param bytes integer
function Router:set_learned_bytes(bytes)
  C.kvr_router_set_learned_bytes(pointer(self), argument(u64, bytes, "bytes"))
end

---@return table # as kvr_learning_stats
function Router:learning_stats()
  local stats = ffi.new("kvr_learning_stats")
  C.kvr_router_get_learning_stats(pointer(self), stats)
  return LEARNING_STATS.get(stats)
end

---@return table # as kvr_router_stats
function Router:stats()
  local stats = ffi.new("kvr_router_stats")
  C.kvr_router_get_stats(pointer(self), stats)
  local result = STATS.get(stats)
  result.policy_errors = {}
  for at, hook in ipairs(Policy.hooks(C.kvr_router_policy(self.pointer))) do
    result.policy_errors[hook.name] = u64.get(C.kvr_router_hook_errors(self.pointer, at - 1))
  end
  return result
end

---@return table # as kvr_job_stats
function Router:job_stats()
  local stats = ffi.new("kvr_job_stats")
  C.kvr_router_get_job_stats(pointer(self), stats)
  return JOB_STATS.get(stats)
end

-- These run hooks that may read a job's body, and compiled code must not call C that calls back.
jit.off(Router.start)
jit.off(Router.move)

return Router
