-- The whole router: events in, decisions out. Misuse raises; a refusal is `nil, message`.
-- Tables have the fields of the structs in kvroute.h, which documents them.

local C = require("kvroute.library")
local Policy = require("kvroute.policy")
local Worker = require("kvroute.worker")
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

---@class kvroute.Decision
---@field chosen? table one of `candidates`; nil on a refusal
---@field candidates table[] each with the fields that a policy sees, and `score`
---@field prompt_tokens integer
---@field common_tokens integer
---@field reservation_id? kvroute.U64
---@field refusal? string
---@field policy_version string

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

---@param schema kvroute.Schema
---@param kind kvroute.Kind
---@param names string
---@return kvroute.Schema
local function with_fields(schema, kind, names)
  for name in names:gmatch("%S+") do
    schema[name] = kind
  end
  return schema
end

local CANDIDATE = kinds.struct("kvr_candidate", with_fields({
  instance_id = u64,
  dp_rank = u32,
  labels = structs.pairs("labels", "label_count"),
}, number, [[gpu_tokens cpu_tokens disk_tokens external_tokens cached_tokens guessed_tokens
  credit_tokens active_requests active_tokens pending_prefill_tokens resident_tokens capacity_tokens
  evicted_age_s engine_running engine_waiting engine_kv_usage engine_age_s score]]))

local DECISION = kinds.struct("kvr_decision", {
  candidates = kinds.list(CANDIDATE, "kvr_candidate", "candidates", "candidate_count"),
  prompt_tokens = u32,
  common_tokens = u32,
  reservation_id = u64,
  refusal = kinds.string,
  policy_version = kinds.string,
})

local OVERLAP =
  kinds.struct("kvr_overlap", { instance_id = u64, dp_rank = u32, tokens = structs.by_tier(u32) })

local OUTCOME = { ok = boolean, cached_tokens = number, output_tokens = number }

local STATS = kinds.struct("kvr_router_stats", with_fields({
  index = structs.index_stats,
  refusals = structs.refusals,
  worker_count = u32,
  policy_errors = structs.by_hook(u64),
}, u64, [[events_applied events_filtered bad_messages orphan_stores decisions refused_decisions
  reservations reservations_expired guesses guess_bytes shadow_decisions shadow_disagreements
  shadow_cached_tokens shadow_live_cached_tokens]]))

---@class kvroute.Router: kvroute.Handle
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
  return handle.own(Router, router, C.kvr_router_free)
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
  worker.pointer = nil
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
  if status ~= C.KVR_OK and status ~= C.KVR_EREFUSED then
    return nil, select(2, handle.result(status))
  end
  local decision = DECISION.get(result)
  if result.chosen ~= nil then
    decision.chosen = decision.candidates[tonumber(result.chosen - result.candidates) + 1]
  end
  decision.reservation_id = decision.reservation_id ~= 0 and decision.reservation_id or nil
  return decision
end

--- Eases a reservation's load at its first output.
---@param reservation_id kvroute.U64
---@return true?, string?
function Router:prefill_complete(reservation_id)
  local router, id = pointer(self), argument(u64, reservation_id, "reservation_id")
  return handle.result(C.kvr_router_prefill_complete(router, id))
end

--- Releases a reservation.
---@param reservation_id kvroute.U64
---@param outcome? { ok?: boolean, cached_tokens?: number, output_tokens?: number } a success
---@return true?, string?
function Router:finish(reservation_id, outcome)
  local router, id = pointer(self), argument(u64, reservation_id, "reservation_id")
  local unknown = ffi.new("kvr_outcome", true, 0 / 0, 0 / 0)
  return handle.result(C.kvr_router_finish(router, id,
    kinds.fill(unknown, OUTCOME, outcome, "outcome", {})))
end

---@return table # as kvr_router_stats
function Router:stats()
  local stats = ffi.new("kvr_router_stats")
  C.kvr_router_get_stats(pointer(self), stats)
  return STATS.get(stats)
end

return Router
