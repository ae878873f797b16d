-- How decisions, refusals and outcomes look in Lua, for Router and Job alike.

local C = require("kvroute.library")
local ffi = require("ffi")
local handle = require("kvroute.handle")
local kinds = require("kvroute.kinds")
local structs = require("kvroute.structs")

local number, u32, u64 = kinds.number, kinds.u32, kinds.u64

---@class kvroute.Decision
---@field chosen? table one of `candidates`; nil if it was refused or held
---@field candidates table[] each with the fields that a policy sees, and `score`
---@field prompt_tokens integer
---@field common_tokens integer
---@field reservation_id? kvroute.U64
---@field refusal? string
---@field status? integer of a job's refusal
---@field retry_after_s? number
---@field held? boolean
---@field policy_version string

--- What is left out is unknown. `ok = false` is short for `result = "engine_error"`.
---@class kvroute.JobOutcome
---@field ok? boolean
---@field result? kvroute.Result
---@field status? integer
---@field cached_tokens? number
---@field output_tokens? number

local CANDIDATE = kinds.struct("kvr_candidate", kinds.with_fields({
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

local OUTCOME = {
  ok = {
    write = function(outcome, ok, name, keep)
      if not kinds.boolean.put(ok, name, keep) and outcome.result == C.KVR_RESULT_OK then
        outcome.result = C.KVR_RESULT_ENGINE_ERROR
      end
    end,
  },
  result = kinds.enum({ "ok", "client_error", "engine_error", "cancelled", "refused" }),
  status = {
    write = function(outcome, status, name, keep)
      outcome.http_status = u32.put(status, name, keep)
    end,
  },
  cached_tokens = number,
  output_tokens = number,
}

local decisions = {}

---@param status any a kvr_status
---@param result any a kvr_decision
---@return kvroute.Decision?, string?
function decisions.of(status, result)
  if status ~= C.KVR_OK and status ~= C.KVR_EREFUSED then
    return nil, select(2, handle.result(status))
  end
  local decision = DECISION.get(result)
  decision.candidates = decision.candidates or {}
  if result.chosen ~= nil then
    decision.chosen = decision.candidates[tonumber(result.chosen - result.candidates) + 1]
  end
  decision.reservation_id = decision.reservation_id ~= 0 and decision.reservation_id or nil
  return decision
end

---@param refusal any a kvr_job_refusal
---@return kvroute.Refusal
function decisions.refusal_options(refusal)
  return { status = refusal.http_status, retry_after_s = number.get(refusal.retry_after_s) }
end

---@param placement any a kvr_placement
---@return kvroute.Decision?, string?
function decisions.of_placement(placement)
  local decision, message = decisions.of(placement.status, placement.decision)
  if decision and decision.refusal then
    local options = decisions.refusal_options(placement.refusal)
    decision.status, decision.retry_after_s = options.status, options.retry_after_s
  elseif decision then
    decision.held = placement.held or nil
  end
  return decision, message
end

---@param outcome? kvroute.JobOutcome
---@return any # a kvr_job_outcome
function decisions.outcome(outcome)
  local unknown = ffi.new("kvr_job_outcome",
    { size = ffi.sizeof("kvr_job_outcome"), cached_tokens = 0 / 0, output_tokens = 0 / 0 })
  return kinds.fill(unknown, OUTCOME, outcome, "outcome", {})
end

return decisions
