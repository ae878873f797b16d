-- Reads the fields of the router's structs for policies, and words the misuse of them.
--
-- No function here or in the views ends in a tail call to a built-in. LuaJIT cannot compile that
-- function by itself, and in the end gives up on it and on every hook that calls it.

local ffi = require("ffi")
local mistakes = require("kvroute.sandbox.mistakes")

local ffi_string, raise = ffi.string, mistakes.raise
local tonumber, tostring = tonumber, tostring

local fields = {}

---@alias kvroute.sandbox.Getter fun(record: any, name: string): any

--- Each view's getters, by the name that hooks usually give it.
---@type table<string, table<string, function>>
fields.of = {}

---@param value any a kvr_text
---@return string?
local function text(value)
  if value.data ~= nil then
    return (ffi_string(value.data, value.size))
  end
end
fields.text = text

---@type kvroute.sandbox.Getter
function fields.string(record, name)
  return text(record[name])
end

--- For names where empty means the same as absent.
---@type kvroute.sandbox.Getter
function fields.name(record, name)
  if tonumber(record[name].size) > 0 then
    return text(record[name])
  end
end

---@type kvroute.sandbox.Getter
function fields.number(record, name)
  return record[name]
end

--- C's NaN is Lua's nil, so that an unknown figure cannot slip through arithmetic.
---@type kvroute.sandbox.Getter
function fields.optional(record, name)
  local value = record[name]
  if value == value then
    return value
  end
end

---@type kvroute.sandbox.Getter
function fields.nonzero(record, name)
  if record[name] ~= 0 then
    return record[name]
  end
end

---@param kind string
---@param name any
function fields.raise_unknown(kind, name)
  local other = kind == "worker" and "request" or "worker"
  local advice = fields.of[other][name]
      and ("the %s has; check the hook's arguments, and that it has no `self`"):format(other)
    or mistakes.advice(name, fields.of[kind])
  raise("%s has no field '%s'; %s", kind, tostring(name), advice)
end

---@param kind string
---@return fun(view: any, name: any)
function fields.refuse_writes(kind)
  return function(_, name)
    raise("cannot set %s.%s: it is read-only; keep state in a local table", kind, tostring(name))
  end
end

return fields
