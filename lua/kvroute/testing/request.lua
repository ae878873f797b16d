-- A request that a spec has submitted. It plays the proxy's part: it places the job, pairs a
-- decoder with a prefiller, sends, retries and ends.

local Decision = require("kvroute.testing.decision")

---@class kvroute.SubmitOptions
---@field model? string as the client names it; "model"
---@field lora_name? string
---@field cache_salt? string
---@field max_tokens? integer
---@field session? string
---@field headers? table<string, string>
---@field tenant? string as a key would give it
---@field priority? number
---@field path? string "/v1/chat/completions"
---@field stream? boolean
---@field body? table what `request:field` reads

---@class kvroute.TestRequest: kvroute.TestDecision
---@field prefill_id? integer of the worker that prefills it, if that is another
---@field model string as `accept` left it, like the next four
---@field cache_salt? string
---@field session? string
---@field tenant? string
---@field priority number
---@field job? kvroute.Job nil once it has ended
---@field private fleet kvroute.Fleet
---@field private lora_name? string
---@field private tries integer
---@field private failed table<integer, true> the workers that it was retried after
---@field private prefill_reservation? kvroute.U64
local Request = { __tostring = Decision.__tostring }
Request.__index = Request

local last_id = 0

local DECISION_FIELDS = { "chosen", "candidates", "prompt_tokens", "common_tokens",
  "reservation_id", "refusal", "status", "retry_after_s", "held", "policy_version" }

---@package
---@param phase kvroute.Phase
---@return kvroute.Target[]
function Request:targets(phase)
  local targets = {}
  for id, config in ipairs(self.fleet.configs) do
    local worker = self.fleet.workers[id]
    if worker.pointer and config.model == self.model and not self.failed[id]
      and (config.role == "prefill") == (phase == "prefill") then
      local target = { worker = worker }
      for _, name in ipairs(config.adapters or {}) do
        target.has_adapter = target.has_adapter or name == self.lora_name
      end
      targets[#targets + 1] = target
    end
  end
  return targets
end

---@private
---@param decision table
function Request:show(decision)
  for _, name in ipairs(DECISION_FIELDS) do
    self[name] = decision[name]
  end
  self.candidates = self.candidates or {}
  self.instance_id, self.prefill_id = self.chosen and self.chosen.instance_id, nil
end

--- With no prefiller to be had, the decoder works alone.
---@private
function Request:pair()
  if #self:targets("prefill") == 0 or not self.job:split() then
    return
  end
  local prefill = self.job:place({ phase = "prefill", try_number = self.tries, no_hold = true,
    no_expiry = true })
  if prefill and prefill.chosen then
    self.prefill_id, self.prefill_reservation = prefill.chosen.instance_id, prefill.reservation_id
    self.fleet.router:set_remote_prefill(self.reservation_id, true)
    self.fleet.router:start(prefill.reservation_id)
  end
end

--- Acts on a placement, which a held request gets later.
---@param decision? kvroute.Decision
---@param message? string
function Request:placed(decision, message)
  self:show(decision or { refusal = message, status = 503 })
  if self.refusal then
    self:finish({ result = "refused", status = self.status })
  elseif self.chosen then
    self:pair()
    self.fleet.router:start(self.reservation_id)
    table.insert(self.fleet.sent, self)
  end
end

---@private
function Request:place()
  self.tries = self.tries + 1
  local phase = #self:targets("prefill") > 0 and "decode" or "whole"
  self:placed(self.job:place({ phase = phase, try_number = self.tries, no_expiry = true }))
end

---@param fleet kvroute.Fleet
---@param tokens integer[]
---@param config table a copy of kvroute.SubmitOptions, which becomes the job's
---@return kvroute.TestRequest
function Request.submit(fleet, tokens, config)
  local self = setmetatable({ fleet = fleet, lora_name = config.lora_name, tries = 0, failed = {} },
    Request)
  config.lora_name, config.path = nil, config.path or "/v1/chat/completions"
  last_id = last_id + 1
  config.id = "request-" .. last_id
  function config.targets(phase)
    return self:targets(phase)
  end
  local job, reason, options = fleet.router:begin(config)
  if not job then
    options = options or {}
    self:show({ refusal = reason, status = options.status, retry_after_s = options.retry_after_s })
    return self
  end
  local info = job:info()
  self.job, self.model, self.cache_salt = job, info.model, info.cache_salt
  self.session, self.tenant, self.priority = info.session, info.tenant, info.priority
  job:set_prompt({
    model = self.model,
    prompt = { tokens = tokens, lora_name = self.lora_name, cache_salt = self.cache_salt },
  })
  self:place()
  return self
end

---@param outcome? kvroute.JobOutcome
function Request:end_prefill(outcome)
  if self.prefill_reservation then
    self.fleet.router:finish(self.prefill_reservation, outcome or { status = 200 })
    self.prefill_reservation = nil
  end
end

---@param outcome kvroute.JobOutcome
function Request:retry(outcome)
  self:end_prefill({ result = "cancelled" })
  self.fleet.router:finish(self.reservation_id, outcome)
  self.failed[self.instance_id] = true
  self:place()
end

---@param outcome? kvroute.JobOutcome
function Request:finish(outcome)
  self.job:close(outcome or (self.held and { result = "cancelled" } or { status = 200 }))
  self.job, self.held = nil, nil
end

return Request
