-- Reads the fields of the router's structs for policies, and words the misuse of them.
--
-- No function here or in the views ends in a tail call to a built-in. LuaJIT cannot compile that
-- function by itself, and in the end gives up on it and on every hook that calls it.

local ffi = require("ffi")
local errors = require("kvroute.sandbox.errors")

local ffi_string, raise = ffi.string, errors.raise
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

--- C's NaN is Lua's nil, so that an unknown figure cannot pass unnoticed through arithmetic.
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
    or errors.advice(name, fields.of[kind])
  raise("%s has no field '%s'; %s", kind, tostring(name), advice)
end

---@param kind string
---@return fun(view: any, name: any)
function fields.refuse_writes(kind)
  return function(_, name)
    raise("cannot set %s.%s: it is read-only; keep state in a local table", kind, tostring(name))
  end
end

---@param kind string
function fields.raise_stale(kind)
  raise("this %s was lent to an earlier call; keep its fields and not the %s itself", kind, kind)
end

---@param kind string
---@param index fun(view: any, name: any): any
---@param assign? fun(view: any, name: any, value: any) without it, the view is read-only
---@return any
function fields.new_view(kind, index, assign)
  local view = newproxy(true)
  local meta = getmetatable(view)
  meta.__index, meta.__metatable = index, kind
  meta.__newindex = assign or fields.refuse_writes(kind)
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
function fields.read(kind, getters, record, name)
  local get = getters[name]
  if not get then
    fields.raise_unknown(kind, name)
  elseif record == nil then
    fields.raise_stale(kind)
  end
  return (get(record, name))
end

return fields
