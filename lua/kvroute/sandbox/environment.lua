-- The globals that a policy's files see, and how those files are loaded.

local api = require("kvroute.sandbox.api")
local compile = require("kvroute.sandbox.compile")
local errors = require("kvroute.sandbox.errors")
local natives = require("kvroute.sandbox.natives")
local views = require("kvroute.sandbox.views")

local next, raise, type = next, errors.raise, type

---@param words string
---@return table<string, boolean>
local function set_of(words)
  local set = {}
  for word in words:gmatch("%S+") do
    set[word] = true
  end
  return set
end

local GRANTED = set_of([[_VERSION assert error getmetatable ipairs next pcall rawequal rawget
  rawset select setmetatable tonumber tostring type unpack bit math string table]])

--- These read as nil, so that portable code can ask whether they are there.
local WITHHELD = set_of([[os io ffi debug jit package coroutine load loadstring loadfile dofile
  getfenv setfenv collectgarbage gcinfo newproxy module]])

local MODULES = set_of("bit math string table table.new table.clear")

---@param handler fun(message: any): any
---@param ok boolean
---@param ... any
---@return boolean, any ...
local function handle(handler, ok, ...)
  if ok then
    return true, ...
  end
  return false, handler((...))
end

--- A real handler would run inside the hook that enforces the time limit, where nothing stops it.
---@param body function
---@param handler fun(message: any): any
---@param ... any
---@return boolean, any ...
local function late_xpcall(body, handler, ...)
  return handle(handler, pcall(body, ...))
end

--- It also lists the fields of a view, which is how one looks around.
---@param value any
---@return function, table, nil
local function any_pairs(value)
  if type(value) ~= "table" then
    value = views.copy(value) or raise("pairs takes a table, not %s", errors.describe(value))
  end
  return next, value, nil
end

---@param globals table<string, any>
---@return table
local function guard(globals)
  setmetatable(globals, {
    __index = function(_, name)
      if not WITHHELD[name] then
        local advice = errors.advice(name, globals, "is it misspelt, or a local declared later?")
        raise("'%s' is not defined; %s", tostring(name), advice)
      end
    end,
  })
  -- It stays empty, so that assigning to a name such as `type` is caught too.
  return setmetatable({}, {
    __index = globals,
    __newindex = function(_, name)
      raise("'%s' would be a global; declare it with `local`", tostring(name))
    end,
    __metatable = "globals",
  })
end

local LOADING = {}

---@class kvroute.sandbox.Environment
---@field globals table
---@field results table<string, any> what each file returned, or LOADING
---@field texts table<string, string>
local Environment = {}
Environment.__index = Environment

--- Runs a file, once. Returns whether it exists, and its result.
---@param file string
---@return boolean, any
function Environment:run(file)
  if self.results[file] == LOADING then
    raise("%s is required while it is still loading, or after it failed to", file)
  elseif self.texts[file] then
    return true, self.results[file]
  end
  local text, strict = natives.read(file)
  if not text then
    return false
  end
  local chunk = compile(file, text, self.globals)
  if strict then
    require("kvroute.sandbox.lint")(file, text, chunk, self.globals)
  end
  self.texts[file], self.results[file] = text, LOADING
  self.results[file] = chunk()
  return true, self.results[file]
end

---@param name any
---@return boolean
local function is_module_name(name)
  return type(name) == "string" and name:find("^[%w_][%w_./-]*$") ~= nil
    and not name:find("[./][./]") and not name:find("%.lua$")
end

---@param name any
---@return any
function Environment:require(name)
  if MODULES[name] then
    return require(name)
  elseif name == "kvroute" then
    return self.globals.kvroute
  elseif WITHHELD[name] then
    raise("policies cannot use '%s'", name)
  elseif not is_module_name(name) then
    raise('require takes a file of the policy directory, as in require("costs") for costs.lua')
  end
  local file = name:gsub("%.", "/") .. ".lua"
  local found, result = self:run(file)
  if not found then
    raise("cannot require '%s': the policy directory has no %s", name, file)
  end
  return result == nil or result
end

--- An environment in which no file has run yet.
---@return kvroute.sandbox.Environment
function Environment.new()
  local self = setmetatable({ results = {}, texts = {} }, Environment)
  local globals = { pairs = any_pairs, print = api.print, xpcall = late_xpcall }
  globals.kvroute = api.new()
  for name in pairs(GRANTED) do
    globals[name] = _G[name]
  end
  function globals.require(name)
    return self:require(name)
  end
  self.globals = guard(globals)
  globals._G = self.globals
  return self
end

return Environment
