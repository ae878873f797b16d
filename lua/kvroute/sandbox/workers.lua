-- The workers that hooks are handed: read-only views of the frame's candidates.
--
-- A worker has the same view in every call, so policies can compare views and use them as keys.

local ffi = require("ffi")
local fields = require("kvroute.sandbox.fields")
local frame = require("kvroute.sandbox.frame")
local errors = require("kvroute.sandbox.errors")

local ffi_string, istype = ffi.string, ffi.istype
local raise_unknown, text = fields.raise_unknown, fields.text
local setmetatable, tonumber, type = setmetatable, tonumber, type

local MOST_RETAINED = 2 * 16384 -- twice KVR_MAX_WORKERS

local workers = {}

-- A view, and what was made for it, last while the policy, `by_slot` or `retained` refers to it.
local by_serial, by_slot, retained = setmetatable({}, { __mode = "v" }), {}, {}
local WEAK_KEYS = { __mode = "k" }
local names, keys = setmetatable({}, WEAK_KEYS), setmetatable({}, WEAK_KEYS)
local labels = setmetatable({}, WEAK_KEYS)

---@param known table<any, string>
---@param view any
---@return string
local function name_of(known, view)
  if not known[view] then
    known[view] = ffi_string(frame.worker_name(frame, view.kvroute_slot, known == keys))
  end
  return known[view]
end

local LABELS = {
  __newindex = fields.refuse_writes("worker.labels"),
  __index = function()
    frame.missed_label = true
  end,
}

---@param view any
local function copy_labels(view)
  local row, copy = frame.candidates[view.kvroute_slot], {}
  for i = 0, row.label_count - 1 do
    copy[text(row.labels[i].name) or ""] = text(row.labels[i].value) or ""
  end
  labels[view] = setmetatable(copy, LABELS)
end

local FACTS = ffi.typeof("const kvr_worker_facts *")
local ROLES = { [0] = "both", "prefill", "decode" } -- kvr_role
local CONDITIONS = { [0] = "healthy", "probing", "resting", "unresponsive" } -- kvr_worker_condition

---@param row any a kvr_candidate
---@return any
local function facts_of(row)
  return (ffi.cast(FACTS, row.worker))
end

---@type kvroute.sandbox.Getter
local function trait(row, name)
  return fields.optional(facts_of(row).traits, name)
end

local Metrics ---@type any

---@type table<string, function>
local WORKER = {
  instance_id = function(row)
    return (tonumber(row.instance_id))
  end,
  name = function(_, _, view)
    return (name_of(names, view))
  end,
  key = function(_, _, view)
    return (name_of(keys, view))
  end,
  labels = function(_, _, view)
    if not labels[view] then
      copy_labels(view)
    end
    return labels[view]
  end,
  dp_rank = fields.number,
  gpu_tokens = fields.number,
  cpu_tokens = fields.number,
  disk_tokens = fields.number,
  external_tokens = fields.number,
  cached_tokens = fields.number,
  guessed_tokens = fields.number,
  credit_tokens = fields.number,
  active_requests = fields.number,
  active_tokens = fields.number,
  pending_prefill_tokens = fields.number,
  resident_tokens = fields.number,
  capacity_tokens = fields.optional,
  evicted_age_s = fields.optional,
  engine_running = fields.optional,
  engine_waiting = fields.optional,
  engine_kv_usage = fields.optional,
  engine_age_s = fields.optional,
  engine_booked = function(row, name)
    if row.engine_age_s == row.engine_age_s then
      return trait(row, name)
    end
  end,
  role = function(row)
    return ROLES[tonumber(facts_of(row).traits.role)]
  end,
  condition = function(row)
    return CONDITIONS[tonumber(facts_of(row).traits.condition)]
  end,
  has_adapter = function(row)
    if frame.view ~= nil then
      return facts_of(row).has_adapter
    end
  end,
  metrics = function(_, _, view)
    return (Metrics(view.kvroute_serial, view.kvroute_slot))
  end,
  failures = trait,
  max_model_len = trait,
  score = fields.optional,
}

fields.of.worker = WORKER

--- Finds a worker that the policy kept from an earlier call.
---@param view any
---@return boolean
local function search(view)
  for slot = 0, frame.count - 1 do
    if frame.candidates[slot].serial == view.kvroute_serial then
      view.kvroute_slot = slot
      return true
    end
  end
  return false
end

---@param view any
---@return boolean
local function is_present(view)
  local slot = view.kvroute_slot
  return (slot < frame.count and frame.candidates[slot].serial == view.kvroute_serial)
    or search(view)
end

local function raise_absent()
  errors.raise("this worker was kept from an earlier call, and is not in this one; "
    .. "look for it among pick's workers, or keep the fields that you need")
end

-- A cdata, unlike a table or a proxy, needs no check of its metatable for each candidate. Nothing
-- else has the slot's type, so the compiler knows that setting it changes no other figure.
ffi.cdef("struct worker { const uint64_t kvroute_serial; uint16_t kvroute_slot; };")
local Worker = ffi.metatype("struct worker", {
  __index = function(view, name)
    local get = WORKER[name]
    if not get then
      raise_unknown("worker", name)
    elseif not is_present(view) then
      raise_absent()
    end
    return (get(frame.candidates[view.kvroute_slot], name, view))
  end,
  __newindex = fields.refuse_writes("worker"),
  __tostring = function(view)
    return "worker " .. view.key
  end,
})

ffi.cdef("struct metrics { const uint64_t kvroute_serial; uint16_t kvroute_slot; };")
Metrics = ffi.metatype("struct metrics", {
  __index = function(view, name)
    if type(name) ~= "string" then
      errors.raise("a metric's name must be a string, not %s", errors.describe(name))
    elseif not is_present(view) then
      raise_absent()
    end
    local value = frame.read_metric(frame, view.kvroute_slot, name, #name)
    if value == value then
      return value
    end
  end,
  __newindex = fields.refuse_writes("worker.metrics"),
  __tostring = function()
    return "worker.metrics"
  end,
})

---@param value any
---@return boolean
function workers.is_metrics(value)
  return (istype(Metrics, value))
end

---@param view any a `worker.metrics`
---@return table<string, number>
function workers.copy_metrics(view)
  if not is_present(view) then
    raise_absent()
  end
  local facts, copy = facts_of(frame.candidates[view.kvroute_slot]), {}
  for i = 0, facts.metric_count - 1 do
    local name = text(facts.metrics[i].name) or ""
    copy[name] = view[name]
  end
  return copy
end

---@param serial number
---@return any
local function new_view(serial)
  if #retained >= MOST_RETAINED then
    retained = {}
  end
  local view = Worker(serial)
  by_serial[serial], retained[#retained + 1] = view, view
  return view
end

--- The view of one of the frame's candidates.
---@param slot integer from 0
---@return kvroute.Worker
function workers.at(slot)
  local view = by_slot[slot]
  if not view or view.kvroute_serial ~= frame.candidates[slot].serial then
    local serial = tonumber(frame.candidates[slot].serial) --[[@as number]]
    view = by_serial[serial] or new_view(serial)
    by_slot[slot] = view
  end
  view.kvroute_slot = slot
  return view
end

---@param value any
---@return boolean
function workers.is_one(value)
  return (istype(Worker, value))
end

--- The index of the candidate that a view stands for, or nil.
---@param view any
---@return integer?
function workers.slot_of(view)
  return is_present(view) and view.kvroute_slot or nil
end

--- Drops every view, since the next workers may have the same serials.
function workers.forget()
  for _, known in ipairs({ by_serial, by_slot }) do
    for key in pairs(known) do
      known[key] = nil
    end
  end
  retained = {}
end

return workers
