-- The events, requests and outcomes that hooks are handed: read-only views of the router's own
-- structs, so nothing is copied.
--
-- Every read goes through the frame and is checked, so a view that a policy keeps can reach no
-- stale memory. Field names are constants in compiled code, where the lookups and checks fold away.

local ffi = require("ffi")
local fields = require("kvroute.sandbox.fields")
local frame = require("kvroute.sandbox.frame")
local mistakes = require("kvroute.sandbox.mistakes")
local workers = require("kvroute.sandbox.workers")

local raise, text = mistakes.raise, fields.text
local tonumber, type = tonumber, type

local TIERS = { [0] = "gpu", "cpu", "disk", "external" }

local views = {}

local function now()
  return frame.now_s
end

---@param kind string
local function raise_stale(kind)
  raise("this %s was lent to an earlier call; keep its fields and not the %s itself", kind, kind)
end

---@param kind string
---@param index fun(view: any, name: any): any
---@return any
local function new_view(kind, index)
  local view = newproxy(true)
  local meta = getmetatable(view)
  meta.__index, meta.__newindex, meta.__metatable = index, fields.refuse_writes(kind), kind
  meta.__tostring = function()
    return kind
  end
  return view
end

--- Finds a getter's answer. Each kind of view calls it with constants, which the compiler folds.
---@param kind string
---@param getters table<string, kvroute.sandbox.Getter>
---@param record any a pointer
---@param name any
---@return any
local function read(kind, getters, record, name)
  local get = getters[name]
  if not get then
    fields.raise_unknown(kind, name)
  elseif record == nil then
    raise_stale(kind)
  end
  return (get(record, name))
end

-- Events ----------------------------------------------------------------------------------------

---@type table<string, kvroute.sandbox.Getter>
local EVENT = {
  type = function(event)
    return event.type == ffi.C.KVR_EVENT_STORED and "stored" or "removed"
  end,
  medium = fields.string,
  tier = function()
    return TIERS[tonumber(frame.cases[frame.at].judgement.tier)]
  end,
  locality = fields.string,
  ownership = fields.string,
  lora_name = fields.name,
  group_idx = function(event)
    return event.has_group and event.group_idx or nil
  end,
  kind = fields.string,
  sliding_window = fields.nonzero,
  block_size = function(event)
    return event.type == ffi.C.KVR_EVENT_STORED and event.block_size or nil
  end,
  block_count = function(event)
    return event.hash_count
  end,
  worker = function()
    return workers.at(0)
  end,
}

views.event = new_view("event", function(_, name)
  local event = frame.cases ~= nil and frame.cases[frame.at].event or nil
  return (read("event", EVENT, event, name))
end)

---@type table<string, kvroute.sandbox.Getter>
local SUBJECT = {
  model = function(subject)
    return text(subject.model) or ""
  end,
  lora_name = fields.name,
  cache_salt = fields.name,
}

views.subject = new_view("subject", function(_, name)
  return (read("subject", SUBJECT, frame.subject, name))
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

---@return table<string, string>
local function copy_headers()
  if frame.question == nil then
    raise_stale("request")
  end
  local copy, request = {}, frame.question.request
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
  if request ~= views.request or type(tokens) ~= "number" or tokens ~= tokens or tokens < 1 then
    raise("call it as request:prefix_hash(tokens), with at least 1 token")
  elseif frame.question == nil then
    raise_stale("request")
  end
  return (frame.hash_prefix(frame, tokens))
end

---@type kvroute.sandbox.Getter
local function prompt_field(question, name)
  return fields.name(question.request.prompt, name)
end

---@type table<string, kvroute.sandbox.Getter>
local REQUEST = {
  model = function(question)
    return text(question.request.model) or ""
  end,
  lora_name = prompt_field,
  cache_salt = prompt_field,
  prompt_tokens = fields.number,
  common_tokens = fields.number,
  max_tokens = function(question, name)
    return fields.nonzero(question.request, name)
  end,
  session = function(question, name)
    return fields.name(question.request, name)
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
  return (read("request", REQUEST, frame.question, name))
end)

---@type kvroute.sandbox.Getter
local function reported_field(ending, name)
  return fields.optional(ending.outcome, name)
end

---@type table<string, kvroute.sandbox.Getter>
local OUTCOME = {
  ok = function(ending)
    return ending.outcome.ok
  end,
  prompt_tokens = fields.number,
  predicted_tokens = fields.number,
  cached_tokens = reported_field,
  output_tokens = reported_field,
  ttft_s = fields.optional,
  latency_s = fields.optional,
  session = fields.name,
  time_s = now,
}

views.outcome = new_view("outcome", function(_, name)
  return (read("outcome", OUTCOME, frame.ending, name))
end)

fields.of.event, fields.of.subject = EVENT, SUBJECT
fields.of.request, fields.of.outcome = REQUEST, OUTCOME

--- A view's fields as a plain table, or nil for any other value.
---@param view any
---@return table?
function views.copy(view)
  if view == headers then
    return copy_headers()
  end
  local kind = workers.is_one(view) and "worker" or type(view) == "userdata" and getmetatable(view)
  local getters, copy = fields.of[kind], {}
  for name in pairs(getters or {}) do
    copy[name] = view[name]
  end
  return getters and copy
end

return views
