-- Wording for a policy's errors. C adds the file and line.

local natives = require("kvroute.sandbox.natives")

local concat, format, sort = table.concat, string.format, table.sort
local istype = require("ffi").istype

local errors = {}

---@param message string a format
---@param ... string|number
function errors.raise(message, ...)
  error(format(message, ...), 0)
end

--- Names a value without showing a string, which could be a salt.
---@param value any
---@return string
function errors.describe(value)
  if value ~= value then
    return "NaN"
  elseif value == nil or type(value) == "boolean" or type(value) == "number" then
    return tostring(value)
  elseif type(value) == "userdata" then -- a view, which prints as its kind
    return "the " .. tostring(value)
  elseif type(value) == "cdata" then
    return istype("struct worker", value) and "a worker" or "a boxed number"
  end
  return "a " .. type(value)
end

---@param set table<string, any>
---@return string[]
function errors.sorted_keys(set)
  local names = {}
  for name in pairs(set) do
    names[#names + 1] = name
  end
  sort(names)
  return names
end

--- The end of a message about `word`, which is no key of `known`: the closest, or else `otherwise`,
--- which by default lists them all.
---@param word any
---@param known table<string, any>
---@param otherwise? string
---@return string
function errors.advice(word, known, otherwise)
  local names = errors.sorted_keys(known)
  local close = natives.suggest(tostring(word), names)
  if close then
    return format("did you mean '%s'?", close)
  end
  return otherwise or ("there are " .. concat(names, ", "))
end

return errors
