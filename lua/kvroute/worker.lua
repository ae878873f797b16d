-- One rank of one engine, as Router:add_worker returns it.

local C = require("kvroute.library")
local ffi = require("ffi")
local handle = require("kvroute.handle")
local kinds = require("kvroute.kinds")
local misuse = require("kvroute.misuse")
local structs = require("kvroute.structs")

local argument, u32, u64 = kinds.argument, kinds.u32, kinds.u64

---@class kvroute.Load
---@field active_requests? integer
---@field active_tokens? integer
---@field pending_prefill_tokens? integer

--- An engine's own figures. What is left out is unknown.
---@class kvroute.Report
---@field running? number
---@field waiting? number
---@field kv_usage? number

local STATE = kinds.enum({ "up", "draining", "down" })
local ROLE = kinds.enum({ "both", "prefill", "decode" })
local CONDITION = kinds.enum({ "healthy", "probing", "resting", "unresponsive" })
local ECHO = kinds.enum({ "unknown", "yes", "no" })
local REPORT = { running = true, waiting = true, kv_usage = true }

local LOAD = kinds.struct("kvr_load", {
  active_requests = u64,
  active_tokens = u64,
  pending_prefill_tokens = u64,
})

local LABELS =
  kinds.struct("kvr_worker_config", { labels = structs.pairs("labels", "label_count") })

local GROUP = kinds.struct("kvr_group_info", {
  group_idx = u32,
  rule = structs.rule,
  block_size = u32,
  sliding_window = u32,
  kind = kinds.string,
})

local INFO = kinds.struct("kvr_worker_info", {
  instance_id = u64,
  dp_rank = u32,
  state = STATE,
  load = LOAD,
  blocks = structs.by_tier(u64),
  block_size = u32,
  chunk_tokens = structs.by_tier(u32),
  groups = kinds.list(GROUP, "kvr_group_info", "groups", "group_count"),
  blind = kinds.boolean,
  events_applied = u64,
  events_filtered = u64,
  stores = u64,
  orphan_stores = u64,
  bad_messages = u64,
  refusals = structs.refusals,
  last_event_s = kinds.number,
})

---@class kvroute.RouterWorker: kvroute.Handle
---@field owner kvroute.Router
local Worker = handle.class("worker")

---@param self kvroute.RouterWorker
---@return any
local function pointer(self)
  return handle.pointer(Worker, self)
end

--- Decodes and applies the next message of its stream. One that cannot be read empties the worker.
---@param payload string
---@return true?, string?
function Worker:ingest(payload)
  argument(kinds.string, payload, "payload")
  return handle.result(C.kvr_worker_ingest(pointer(self), payload, #payload))
end

--- The same for a decoded batch. Returns a verdict for each event.
---@param batch kvroute.Batch
---@return kvroute.Verdict[]?, string?
function Worker:apply(batch)
  local worker, input = pointer(self), argument(structs.batch, batch, "batch")
  local verdicts = ffi.new("kvr_verdict[?]", input.event_count)
  local ok, message = handle.result(C.kvr_worker_apply(worker, input, verdicts))
  return ok and kinds.get_list(structs.verdict, verdicts, input.event_count), message
end

--- Events were lost: drops its copies.
function Worker:empty()
  C.kvr_worker_empty(pointer(self))
end

--- The engine restarted: also forgets its guesses, groups and sizes.
function Worker:restart()
  C.kvr_worker_restart(pointer(self))
end

--- The adapter was reloaded under its name, so its blocks here are of no use.
---@param lora_name string
function Worker:forget_adapter(lora_name)
  C.kvr_worker_forget_adapter(pointer(self), argument(kinds.text, lora_name, "lora_name"))
end

--- Workers of one model that name the same store share it. An empty name leaves the store.
---@param name string
---@param tier kvroute.Tier
---@return true?, string?
function Worker:set_store(name, tier)
  return handle.result(C.kvr_worker_set_store(pointer(self), argument(kinds.text, name, "name"),
    argument(structs.tier, tier, "tier")))
end

--- Whether its stores carry the session ids of its requests.
---@return "unknown"|"yes"|"no"
function Worker:echo()
  return ECHO.get(C.kvr_worker_echo(pointer(self)))
end

---@param state "up"|"draining"|"down"
function Worker:set_state(state)
  C.kvr_worker_set_state(pointer(self), argument(STATE, state, "state"))
end

---@param eventless boolean
function Worker:set_eventless(eventless)
  C.kvr_worker_set_eventless(pointer(self), argument(kinds.boolean, eventless, "eventless"))
end

---@param tokens integer
function Worker:set_capacity(tokens)
  C.kvr_worker_set_capacity(pointer(self), argument(u64, tokens, "tokens"))
end

---@param role "both"|"prefill"|"decode"
function Worker:set_role(role)
  C.kvr_worker_set_role(pointer(self), argument(ROLE, role, "role"))
end

---@param tokens integer 0 if unknown
function Worker:set_max_model_len(tokens)
  C.kvr_worker_set_max_model_len(pointer(self), argument(u64, tokens, "tokens"))
end

--- A resting or unresponsive worker is a candidate only for a request that has no other.
---@param condition "healthy"|"probing"|"resting"|"unresponsive"
---@param failures? integer consecutive failed tries
function Worker:set_condition(condition, failures)
  C.kvr_worker_set_condition(pointer(self), argument(CONDITION, condition, "condition"),
    argument(u32, failures or 0, "failures"))
end

--- One of the engine's own series, for `worker.metrics`.
---@param name string
---@param value? number nil if unknown
---@return true?, string?
function Worker:set_metric(name, value)
  return handle.result(C.kvr_worker_set_metric(pointer(self), argument(kinds.text, name, "name"),
    argument(kinds.number, value or (0 / 0), "value")))
end

---@param labels table<string, string>
---@return true?, string?
function Worker:set_labels(labels)
  local worker, config = pointer(self), argument(LABELS, { labels = labels }, "worker")
  self.owner.revision = self.owner.revision + 1
  return handle.result(C.kvr_worker_set_labels(worker, config.labels, config.label_count))
end

--- While it is hidden, its blocks earn no credit, though events still apply.
---@param hidden boolean
function Worker:set_hidden(hidden)
  C.kvr_worker_set_hidden(pointer(self), argument(kinds.boolean, hidden, "hidden"))
end

--- Load that was booked elsewhere. Policies see its sum with this router's reservations.
---@param load kvroute.Load
function Worker:set_outside_load(load)
  C.kvr_worker_set_outside_load(pointer(self), argument(LOAD, load, "load"))
end

---@param report kvroute.Report
function Worker:report(report)
  local worker, figures = pointer(self), misuse.check_keys("report", report, REPORT)
  local function figure(name)
    return argument(kinds.number, figures[name] or (0 / 0), "report." .. name)
  end
  C.kvr_worker_report(worker, figure("running"), figure("waiting"), figure("kv_usage"))
end

---@return table # as kvr_worker_info
function Worker:info()
  local info = ffi.new("kvr_worker_info")
  C.kvr_worker_get_info(pointer(self), info)
  return INFO.get(info)
end

--- The blocks that its events stored, salts included.
---@return string?, string?
function Worker:save()
  local worker, pieces = pointer(self), {}
  local write = ffi.cast("kvr_write_fn", function(_, data, size)
    pieces[#pieces + 1] = ffi.string(data, size)
    return true
  end) --[[@as ffi.cb*]]
  local ok, message = handle.result(C.kvr_worker_save(worker, write, nil))
  write:free()
  return ok and table.concat(pieces), message
end
jit.off(Worker.save) -- compiled code must not call C that calls back

---@param saved string
---@param age_s? number how long ago it was saved
---@return true?, string?
function Worker:restore(saved, age_s)
  argument(kinds.string, saved, "saved")
  local failure, age = handle.new_error(), argument(kinds.number, age_s or 0, "age_s")
  return handle.result(C.kvr_worker_restore(pointer(self), saved, #saved, age, failure), failure)
end

return Worker
