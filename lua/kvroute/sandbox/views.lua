-- The values that hooks are handed: views of the router's own structs, so nothing is copied.
-- Events and key subjects are here; workers.lua and requests.lua have the rest.
--
-- Every read goes through the frame and is checked, so a view that a policy keeps can reach no
-- stale memory. Field names are constants in compiled code, where the lookups and checks fold away.

local ffi = require("ffi")
local fields = require("kvroute.sandbox.fields")
local frame = require("kvroute.sandbox.frame")
local requests = require("kvroute.sandbox.requests")
local workers = require("kvroute.sandbox.workers")

local new_view, read, text = fields.new_view, fields.read, fields.text
local tonumber, type = tonumber, type

local TIERS = { [0] = "gpu", "cpu", "disk", "external" }

local views = {}

---@type table<string, kvroute.sandbox.Getter>
local EVENT = {
  type = function(event)
    return event.type == ffi.C.KVR_EVENT_STORED and "stored" or "removed"
  end,
  medium = fields.string,
  tier = function()
    return TIERS[tonumber(frame.items[frame.at].result.tier)]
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
  local event = frame.items ~= nil and frame.items[frame.at].event or nil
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

fields.of.event, fields.of.subject = EVENT, SUBJECT

--- A view's fields as a plain table, or nil for any other value.
---@param view any
---@return table?
function views.copy(view)
  if view == requests.headers then
    return requests.copy_headers()
  elseif workers.is_metrics(view) then
    return workers.copy_metrics(view)
  end
  local kind = workers.is_one(view) and "worker" or type(view) == "userdata" and getmetatable(view)
  local getters, copy = fields.of[kind], {}
  for name in pairs(getters or {}) do
    copy[name] = view[name]
  end
  return getters and copy
end

return views
