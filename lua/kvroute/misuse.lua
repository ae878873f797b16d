-- Raises errors at the line that called into these modules, however deep the check is.

local FOLDER = debug.getinfo(1, "S").source:match("^(.*/)") or ""

local misuse = {}

---@param message string a format
---@param ... any
function misuse.raise(message, ...)
  local level = 2
  while true do
    local caller = debug.getinfo(level, "S")
    if not caller or (caller.what ~= "C" and caller.source:sub(1, #FOLDER) ~= FOLDER) then
      error(message:format(...), level)
    end
    level = level + 1
  end
end

---@param name string
---@param wanted string
---@param value any
function misuse.wrong(name, wanted, value)
  local got = type(value) == "string" and ("%q"):format(value)
    or type(value) == "table" and "a table"
    or tostring(value)
  misuse.raise("%s must be %s, not %s", name, wanted, got)
end

---@param set table<string, any>
---@return string
function misuse.list(set)
  local names = {}
  for name in pairs(set) do
    names[#names + 1] = name
  end
  table.sort(names)
  return table.concat(names, ", ")
end

--- Returns `options`, or an empty table for nil, unless it has a key that `known` lacks.
---@param name string
---@param options any
---@param known table<string, any>
---@return table
function misuse.check_keys(name, options, known)
  if options ~= nil and type(options) ~= "table" then
    misuse.wrong(name, "a table", options)
  end
  for key in pairs(options or {}) do
    if not known[key] then
      misuse.raise("%s has no field '%s'; there are %s", name, tostring(key), misuse.list(known))
    end
  end
  return options or {}
end

return misuse
