-- What hooks are handed: read-only views of the router's own structs, so nothing is copied.
--
-- Every read goes through the frame and is checked, so a view that a policy keeps can reach no
-- stale memory. Field names are constants in compiled code, where the lookups and checks fold away.
-- No getter ends in a tail call to a built-in: LuaJIT cannot compile that in a metamethod, and
-- would in the end give up on every hook that reads the view.

local ffi = require("ffi")
local frame = require("kvroute.sandbox.frame")
local mistakes = require("kvroute.sandbox.mistakes")

local ffi_string, raise = ffi.string, mistakes.raise
local tonumber, tostring, type = tonumber, tostring, type

local TIERS = { [0] = "gpu", "cpu", "disk", "external" }

local views = {}

---@alias kvroute.sandbox.Getter fun(record: any, name: string): any

---@param value any a kvr_text
---@return string?
local function text(value)
  if value.data ~= nil then
    return (ffi_string(value.data, value.size))
  end
end

---@type kvroute.sandbox.Getter
local function string_field(record, name)
  return text(record[name])
end

--- For names where empty means the same as absent.
---@type kvroute.sandbox.Getter
local function name_field(record, name)
  if tonumber(record[name].size) > 0 then
    return text(record[name])
  end
end

---@type kvroute.sandbox.Getter
local function number_field(record, name)
  return record[name]
end

--- C's NaN is Lua's nil, so that an unknown figure cannot slip through arithmetic.
---@type kvroute.sandbox.Getter
local function optional_field(record, name)
  local value = record[name]
  if value == value then
    return value
  end
end

---@type kvroute.sandbox.Getter
local function nonzero_field(record, name)
  if record[name] ~= 0 then
    return record[name]
  end
end

local function now()
  return frame.now_s
end

---@param kind string
local function raise_stale(kind)
  raise("this %s was lent to an earlier call; keep its fields and not the %s itself", kind, kind)
end

---@param kind string
---@param fields table<string, kvroute.sandbox.Getter>
---@param name any
local function raise_unknown(kind, fields, name)
  raise("%s has no field '%s'; %s", kind, tostring(name), mistakes.advice(name, fields))
end

---@param kind string
---@return fun(view: any, name: any)
local function refuse_writes(kind)
  return function(_, name)
    raise("cannot set %s.%s: it is read-only; keep state in a local table", kind, tostring(name))
  end
end

---@param kind string
---@param index fun(view: any, name: any): any
---@return any
local function new_view(kind, index)
  local view = newproxy(true)
  local meta = getmetatable(view)
  meta.__index, meta.__newindex, meta.__metatable = index, refuse_writes(kind), kind
  meta.__tostring = function()
    return kind
  end
  return view
end

--- Finds a getter's answer. Each kind of view calls it with constants, which the compiler folds.
---@param kind string
---@param fields table<string, kvroute.sandbox.Getter>
---@param record any a pointer
---@param name any
---@return any
local function read(kind, fields, record, name)
  local get = fields[name]
  if not get then
    raise_unknown(kind, fields, name)
  elseif record == nil then
    raise_stale(kind)
  end
  return get(record, name)
end

-- Workers ---------------------------------------------------------------------------------------

--- A worker's strings, by its serial. They are made once, and go when the collector next runs.
local details = setmetatable({}, { __mode = "v" })
local LABELS = {
  __newindex = refuse_writes("worker.labels"),
  __index = function()
    frame.missed_label = true
  end,
}

---@param row any a kvr_candidate
---@return { name: string, key: string, labels: table<string, string> }
local function describe_worker(row)
  local labels = {}
  for i = 0, row.label_count - 1 do
    labels[text(row.labels[i].name) or ""] = text(row.labels[i].value) or ""
  end
  local name = tostring(row.instance_id):sub(1, -#"ULL" - 1)
  local found = { name = name, key = name .. "/" .. row.dp_rank, labels = labels }
  setmetatable(labels, LABELS)
  details[tonumber(row.serial)] = found
  return found
end

---@type kvroute.sandbox.Getter
local function detail_field(row, name)
  return (details[tonumber(row.serial)] or describe_worker(row))[name]
end

---@type table<string, kvroute.sandbox.Getter>
local WORKER = {
  instance_id = function(row)
    return (tonumber(row.instance_id))
  end,
  name = detail_field,
  key = detail_field,
  labels = detail_field,
  dp_rank = number_field,
  gpu_tokens = number_field,
  cpu_tokens = number_field,
  disk_tokens = number_field,
  external_tokens = number_field,
  cached_tokens = number_field,
  guessed_tokens = number_field,
  credit_tokens = number_field,
  active_requests = number_field,
  active_tokens = number_field,
  pending_prefill_tokens = number_field,
  resident_tokens = number_field,
  capacity_tokens = optional_field,
  evicted_age_s = optional_field,
  engine_running = optional_field,
  engine_waiting = optional_field,
  engine_kv_usage = optional_field,
  engine_age_s = optional_field,
  score = optional_field,
}

-- A cdata, unlike a table or a proxy, needs no check of its metatable for each candidate.
local Worker = ffi.metatype("struct { const int32_t kvroute_slot; }", {
  __index = function(view, name)
    local get = WORKER[name]
    if not get then
      raise_unknown("worker", WORKER, name)
    elseif view.kvroute_slot >= frame.count then
      raise_stale("worker")
    end
    return get(frame.candidates[view.kvroute_slot], name)
  end,
  __newindex = refuse_writes("worker"),
  __tostring = function(view)
    return "worker " .. view.key
  end,
})

--- The view of each candidate, from 0.
---@type table<integer, any>
local workers = { [0] = Worker(0) }
views.workers = workers

--- Makes sure that each of the frame's candidates has a view.
function views.cover_candidates()
  if not workers[frame.count - 1] then
    for slot = #workers + 1, frame.count - 1 do
      workers[slot] = Worker(slot)
    end
  end
end

--- The index of the candidate that `value` is the view of, or nil.
---@param value any
---@return integer?
function views.slot_of(value)
  if ffi.istype(Worker, value) and value.kvroute_slot < frame.count then
    return value.kvroute_slot
  end
end

-- Events ----------------------------------------------------------------------------------------

---@type table<string, kvroute.sandbox.Getter>
local EVENT = {
  type = function(event)
    return event.type == ffi.C.KVR_EVENT_STORED and "stored" or "removed"
  end,
  medium = string_field,
  tier = function()
    return TIERS[frame.tier]
  end,
  locality = string_field,
  ownership = string_field,
  lora_name = name_field,
  group_idx = function(event)
    return event.has_group and event.group_idx or nil
  end,
  kind = string_field,
  sliding_window = nonzero_field,
  block_size = function(event)
    return event.type == ffi.C.KVR_EVENT_STORED and event.block_size or nil
  end,
  block_count = function(event)
    return event.hash_count
  end,
  worker = function()
    return workers[0]
  end,
}

views.event = new_view("event", function(_, name)
  return read("event", EVENT, frame.event, name)
end)

---@type table<string, kvroute.sandbox.Getter>
local SUBJECT = {
  model = function(subject)
    return text(subject.model) or ""
  end,
  lora_name = name_field,
  cache_salt = name_field,
}

views.subject = new_view("subject", function(_, name)
  return read("subject", SUBJECT, frame.subject, name)
end)

-- Requests --------------------------------------------------------------------------------------

local headers = new_view("request.headers", function(_, name)
  if frame.question == nil then
    raise_stale("request")
  elseif type(name) ~= "string" then
    raise("a header's name must be a string, not %s", mistakes.describe(name))
  end
  local at = frame.find_header(frame, name)
  if at >= 0 then
    return text(frame.question.request.headers[at].value) or ""
  end
end)

---@param request any
---@param tokens any
---@return number
local function prefix_hash(request, tokens)
  if request ~= views.request or type(tokens) ~= "number" or tokens ~= tokens or tokens < 1 then
    raise("call it as request:prefix_hash(tokens), with at least 1 token")
  elseif frame.question == nil then
    raise_stale("request")
  end
  return (frame.hash_prefix(frame, tokens))
end

---@type kvroute.sandbox.Getter
local function prompt_field(question, name)
  return name_field(question.request.prompt, name)
end

---@type table<string, kvroute.sandbox.Getter>
local REQUEST = {
  model = function(question)
    return text(question.request.model) or ""
  end,
  lora_name = prompt_field,
  cache_salt = prompt_field,
  prompt_tokens = number_field,
  common_tokens = number_field,
  max_tokens = function(question, name)
    return nonzero_field(question.request, name)
  end,
  session = function(question, name)
    return name_field(question.request, name)
  end,
  time_s = now,
  worker_count = function()
    return frame.count
  end,
  fleet_requests = function()
    return frame.fleet_requests
  end,
  headers = function()
    return headers
  end,
  prefix_hash = function()
    return prefix_hash
  end,
}

views.request = new_view("request", function(_, name)
  return read("request", REQUEST, frame.question, name)
end)

---@type kvroute.sandbox.Getter
local function reported_field(ending, name)
  return optional_field(ending.outcome, name)
end

---@type table<string, kvroute.sandbox.Getter>
local OUTCOME = {
  ok = function(ending)
    return ending.outcome.ok
  end,
  prompt_tokens = number_field,
  predicted_tokens = number_field,
  cached_tokens = reported_field,
  output_tokens = reported_field,
  ttft_s = optional_field,
  latency_s = optional_field,
  session = name_field,
  time_s = now,
}

views.outcome = new_view("outcome", function(_, name)
  return read("outcome", OUTCOME, frame.ending, name)
end)

--- Each view's fields, by the name that hooks usually give it.
views.fields =
  { worker = WORKER, event = EVENT, subject = SUBJECT, request = REQUEST, outcome = OUTCOME }

return views
