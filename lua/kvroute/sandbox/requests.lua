-- The `request` and `outcome` that hooks are handed: views of the frame, as in views.lua.

local errors = require("kvroute.sandbox.errors")
local ffi = require("ffi")
local fields = require("kvroute.sandbox.fields")
local frame = require("kvroute.sandbox.frame")

local describe, raise = errors.describe, errors.raise
local new_view, raise_stale, read, text =
  fields.new_view, fields.raise_stale, fields.read, fields.text
local tonumber, type = tonumber, type

local MAX_NAME_BYTES = 4096 -- KVR_MAX_NAME_BYTES
local PHASES = { "prefill", "decode" } -- kvr_phase
local RESULTS = { [0] = "ok", "client_error", "engine_error", "cancelled", "refused" } -- kvr_result
local EDITS = { model = 0, cache_salt = 1, session = 2, tenant = 3 } -- kvr_request_edit

local requests = {}

local function now()
  return frame.now_s
end

-- Headers and methods ---------------------------------------------------------------------------

local headers = new_view("request.headers", function(_, name)
  if frame.view == nil then
    raise_stale("request")
  elseif type(name) ~= "string" then
    raise("a header's name must be a string, not %s", describe(name))
  end
  local at = frame.find_header(frame, name)
  if at >= 0 then
    return text(frame.view.request.headers[at].value) or ""
  end
end)
requests.headers = headers

---@return table<string, string>
function requests.copy_headers()
  if frame.view == nil then
    raise_stale("request")
  end
  local copy, request = {}, frame.view.request
  for i = 0, request.header_count - 1 do
    local name = (text(request.headers[i].name) or ""):lower()
    copy[name] = headers[name]
  end
  return copy
end

---@param request any
---@param tokens any
---@return number
local function prefix_hash(request, tokens)
  if request ~= requests.request or type(tokens) ~= "number" or tokens ~= tokens or tokens < 1 then
    raise("call it as request:prefix_hash(tokens), with at least 1 token")
  elseif frame.view == nil then
    raise_stale("request")
  elseif frame.editable ~= nil then
    raise("request:prefix_hash needs the prompt, which is not known yet in accept")
  end
  return (frame.hash_prefix(frame, tokens))
end

---@param request any
---@param path any
---@return string|number|boolean|nil
local function field(request, path)
  if request ~= requests.request or type(path) ~= "string" then
    raise('call it as request:field("name"), or request:field("outer.inner")')
  elseif frame.view == nil then
    raise_stale("request")
  end
  local value = frame.read_field(frame, path, #path)
  if value.type == ffi.C.KVR_SCALAR_STRING then
    return text(value.string) or ""
  elseif value.type == ffi.C.KVR_SCALAR_NUMBER then
    return value.number
  elseif value.type == ffi.C.KVR_SCALAR_BOOLEAN then
    return value.number ~= 0
  end
  return nil
end

---@param request any
---@param model any
---@return integer
local function workers_for(request, model)
  if request ~= requests.request or type(model) ~= "string" then
    raise('call it as request:workers_for("a model")')
  elseif frame.view == nil then
    raise_stale("request")
  end
  local view = frame.view
  return view.count_workers ~= nil and view.count_workers(view, model, #model) or 0
end

-- State -----------------------------------------------------------------------------------------

local states, owners = {}, {} ---@type table<integer, table>, table<integer, number>

---@param view any
---@return table
local function state_of(view)
  local slot = view.state_slot + 1
  if owners[slot] ~= view.serial then
    states[slot], owners[slot] = {}, view.serial
  end
  return states[slot]
end

--- Drops every request's state, since the next requests may have the same serials.
function requests.forget()
  states, owners = {}, {}
end

-- Requests --------------------------------------------------------------------------------------

---@type kvroute.sandbox.Getter
local function prompt_name(view, name)
  return fields.name(view.request.prompt, name)
end

--- For what is not known until after `accept`.
---@type kvroute.sandbox.Getter
local function after_accept(view, name)
  if frame.editable == nil then
    return view[name]
  end
end

---@type kvroute.sandbox.Getter
local function session_of(view)
  return fields.name(view.request, "session")
end

---@type kvroute.sandbox.Getter
local function phase_of(record)
  return PHASES[tonumber(record.phase)]
end

---@param view any
---@return any? # a kvr_tenant_load
local function tenant_load(view)
  if frame.editable ~= nil and view.find_tenant ~= nil then -- `accept` may have changed the tenant
    return (view.find_tenant(view))
  end
  return view.tenant_load
end

---@type table<string, kvroute.sandbox.Getter>
local REQUEST = {
  id = fields.name,
  path = fields.name,
  stream = fields.number,
  dry_run = fields.number,
  model = function(view)
    return text(view.request.model) or ""
  end,
  lora_name = prompt_name,
  cache_salt = prompt_name,
  prompt_tokens = after_accept,
  common_tokens = after_accept,
  has_tokens = after_accept,
  max_tokens = function(view, name)
    return fields.nonzero(view.request, name)
  end,
  session = session_of,
  tenant = fields.name,
  priority = fields.number,
  tenant_requests = function(view)
    local load = tenant_load(view)
    return load ~= nil and load.requests or 0
  end,
  tenant_tokens = function(view)
    local load = tenant_load(view)
    return load ~= nil and load.tokens or 0
  end,
  try = function(view)
    return view.try_number > 0 and view.try_number or 1
  end,
  phase = phase_of,
  waited_s = function(view)
    return view.waited_s + (view.held and frame.clock_s - view.held_since_s or 0)
  end,
  time_s = now,
  worker_count = function()
    return frame.count
  end,
  fleet_requests = function()
    return frame.count > 0 and frame.fleet_requests or 0
  end,
  idle_credit_tokens = function()
    return frame.count > 0 and frame.idle_credit_tokens or 0
  end,
  headers = function()
    return headers
  end,
  prefix_hash = function()
    return prefix_hash
  end,
  field = function()
    return field
  end,
  workers_for = function()
    return workers_for
  end,
  state = state_of,
}

---@param name string
---@param value any
local function set_text(name, value)
  if type(value) ~= "string" and (value ~= nil or name == "model") then
    raise("request.%s must be a string, not %s", name, describe(value))
  elseif value and #value > MAX_NAME_BYTES then
    raise("request.%s can have at most %d bytes", name, MAX_NAME_BYTES)
  elseif not frame.edit(frame, EDITS[name], value, value and #value or 0) then
    raise("out of memory for request.%s", name)
  end
end

local refuse_write = fields.refuse_writes("request")

---@param request any
---@param name any
---@param value any
local function assign(request, name, value)
  if not EDITS[name] and name ~= "priority" then
    if frame.editable ~= nil then
      raise("cannot set request.%s; accept may set model, cache_salt, tenant, priority and "
        .. "session, and keep the rest in request.state", tostring(name))
    end
    refuse_write(request, name)
  elseif frame.editable == nil then
    raise("cannot set request.%s: it is read-only outside accept, in request.lua", name)
  elseif name ~= "priority" then
    set_text(name, value)
  elseif value == nil or (type(value) == "number" and value - value == 0) then
    frame.editable.priority = value or 0
  else
    raise("request.priority must be a finite number, not %s", describe(value))
  end
end

requests.request = new_view("request", function(_, name)
  return (read("request", REQUEST, frame.view, name))
end, assign)

-- Outcomes --------------------------------------------------------------------------------------

---@type kvroute.sandbox.Getter
local function reported(record, name)
  return fields.optional(record.outcome, name)
end

---@type table<string, kvroute.sandbox.Getter>
local OUTCOME = {
  ok = function(record)
    return record.outcome.result == ffi.C.KVR_RESULT_OK
  end,
  result = function(record)
    return RESULTS[tonumber(record.outcome.result)]
  end,
  status = function(record)
    return fields.nonzero(record.outcome, "http_status")
  end,
  phase = phase_of,
  prompt_tokens = fields.number,
  predicted_tokens = fields.number,
  cached_tokens = reported,
  output_tokens = reported,
  ttft_s = fields.optional,
  latency_s = fields.optional,
  session = function(record, name)
    return session_of(record.view, name)
  end,
  tenant = function(record, name)
    return fields.name(record.view, name)
  end,
  state = function(record)
    return state_of(record.view)
  end,
  time_s = now,
}

requests.outcome = new_view("outcome", function(_, name)
  return (read("outcome", OUTCOME, frame.outcome, name))
end)

fields.of.request, fields.of.outcome = REQUEST, OUTCOME

return requests
