-- What a configuration file can see. It has no pcall, so it cannot outlive its limit on steps.

--- So that what a file does to a library does not reach the code that checks it afterwards.
---@param library table
---@return table
local function view(library)
  return setmetatable({}, { __index = library })
end

---@type table<string, any>
local environment = {
  assert = assert,
  error = error,
  ipairs = ipairs,
  math = view(math),
  next = next,
  os = { getenv = os.getenv },
  pairs = pairs,
  select = select,
  string = view(string),
  table = view(table),
  tonumber = tonumber,
  tostring = tostring,
  type = type,
  unpack = unpack,
}

return setmetatable(environment, {
  __index = function(_, name)
    local hint = _G[name] and "a configuration cannot use it" or "does it lack its quotes?"
    error(("unknown name '%s'; %s"):format(name, hint), 2)
  end,
  __newindex = function(_, name)
    error(("'%s' is a global; make it local, or a key of the returned table"):format(name), 2)
  end,
})
