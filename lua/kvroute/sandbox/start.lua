-- The sandbox's entry: runs a policy's files, and checks the hooks that they return.

local Environment = require("kvroute.sandbox.environment")
local drivers = require("kvroute.sandbox.drivers")
local errors = require("kvroute.sandbox.errors")
local natives = require("kvroute.sandbox.natives")
local requests = require("kvroute.sandbox.requests")
local workers = require("kvroute.sandbox.workers")

local raise, randomseed = errors.raise, math.randomseed

-- LuaJIT counts each read of a worker's field against `loopunroll`, as a tail call, so at its usual
-- 15 it would compile only the shortest hooks.
require("jit.opt").start("loopunroll=100")
---@diagnostic disable-next-line: undefined-field -- the type stubs of `jit` lack it
require("jit").attach(natives.on_trace, "trace")

---@class kvroute.sandbox.Hook
---@field name string
---@field file string
---@field later boolean release 0.1.0 lacked it, so older policies may use its name for other things

---@type kvroute.sandbox.Hook[]
local HOOKS = natives.hooks

local BY_NAME = {} ---@type table<string, kvroute.sandbox.Hook>
local FILES = {} ---@type kvroute.sandbox.Hook[] each file's first hook
for i, hook in ipairs(HOOKS) do
  BY_NAME[hook.name] = hook
  FILES[#FILES + 1] = (i == 1 or HOOKS[i - 1].file ~= hook.file) and hook or nil
end

---@param text string
---@param pattern string
---@return integer # the last line that matches, or 1
local function last_line_with(text, pattern)
  local found, number = 1, 0
  for line in text:gmatch("([^\n]*)\n?") do
    number = number + 1
    found = line:find(pattern) and number or found
  end
  return found
end

--- "file:line" of a field of the table that a file returned.
---@param path string
---@param text string
---@param name any
---@param value any
---@return string
local function location_of(path, text, name, value)
  local info = type(value) == "function" and debug.getinfo(value, "S")
  if info and info.source:sub(1, 1) == "@" then
    return info.short_src .. ":" .. info.linedefined
  end
  local assignment = "%f[%w_]" .. tostring(name):gsub("%p", "%%%0") .. "%s*="
  return path .. ":" .. last_line_with(text, assignment)
end

---@param file string
---@return string[]
local function hooks_of(file)
  local names = {}
  for _, hook in ipairs(HOOKS) do
    names[#names + 1] = hook.file == file and hook.name or nil
  end
  return names
end

--- Other values may sit beside hooks, but a function must be a hook unless it starts with "_".
---@param main kvroute.sandbox.Hook the file's first
---@param name any
---@param value any
---@return string? message
local function check_field(main, name, value)
  local hook, is_function = BY_NAME[name], type(value) == "function"
  if hook and hook.later and not main.later and not is_function then
    return nil
  elseif hook and hook.file ~= main.file then
    return ("the hook '%s' belongs in %s"):format(name, hook.file)
  elseif hook and not is_function then
    return ("the hook '%s' must be a function, not %s"):format(name, errors.describe(value))
  elseif type(name) == "number" and is_function then
    return ("each hook needs its name, as in `return { %s = ... }`"):format(main.name)
  elseif not hook and is_function and tostring(name):sub(1, 1) ~= "_" then
    local otherwise = ("%s can define %s; make a helper local, or start its name with '_'"):format(
      main.file, table.concat(hooks_of(main.file), ", "))
    return ("'%s' is no hook; %s"):format(tostring(name), errors.advice(name, BY_NAME, otherwise))
  end
end

--- The first of a module's fields that is, or probably misspells, a hook of the file.
---@param module any
---@param file string
---@return string?
local function find_hook_like(module, file)
  for name in pairs(type(module) == "table" and module or {}) do
    local own = BY_NAME[name] and BY_NAME[name].file == file
    if own or natives.suggest(tostring(name), hooks_of(file)) then
      return name
    end
  end
end

--- request.lua and queue.lua are helper modules, not hook files, if the older files require them.
---@param environment kvroute.sandbox.Environment
---@return table<string, boolean>
local function find_helpers(environment)
  local helpers = {}
  for _, main in ipairs(FILES) do
    local call = "require%s*%(?%s*[\"']" .. main.file:gsub("%.lua$", "") .. "[\"']"
    local required = environment.texts[natives.folder .. main.file] ~= nil
    for _, text in pairs(environment.texts) do -- a hook may require it only when it runs
      required = required or text:gsub("%-%-[^\n]*", ""):find(call) ~= nil
    end
    helpers[main.file] = main.later and required
  end
  return helpers
end

--- Adds a file's hooks to `results`.
---@param environment kvroute.sandbox.Environment
---@param main kvroute.sandbox.Hook the file's first
---@param is_helper boolean?
---@param results any[]
local function load_hooks(environment, main, is_helper, results)
  local path = natives.folder .. main.file
  local found, module = environment:run(path)
  if not found then
    return
  end
  local text = environment.texts[path]
  local hook_like = main.later and find_hook_like(module, main.file)
  if is_helper then
    if BY_NAME[hook_like] then
      natives.warn(("%s: '%s' is not run as a hook, since another file requires %s as a module")
        :format(location_of(path, text, hook_like, module[hook_like]), hook_like, main.file))
    end
    return
  elseif main.later and not hook_like and type(module) == "table" and next(module) ~= nil then
    natives.warn(("%s:1: it is ignored, since it defines neither %s"):format(path,
      table.concat(hooks_of(main.file), " nor ")))
    return
  end
  local function refuse(returned)
    raise("%s:%d: the file must return a table of hooks, as in `return { %s = function ... }`; "
      .. "it returned %s", path, last_line_with(text, "%S"), main.name, returned)
  end
  if type(module) ~= "table" then
    refuse(errors.describe(module))
  end
  for name, value in pairs(module) do
    local message = check_field(main, name, value)
    if message then
      raise("%s: %s", location_of(path, text, name, value), message)
    end
  end
  local defines = false
  for i, hook in ipairs(HOOKS) do
    local body = hook.file == main.file and module[hook.name]
    if body and (type(body) == "function" or not hook.later) then
      results[i] = drivers[hook.name](body)
      results[#HOOKS + i] = location_of(path, text, hook.name, body)
      defines = true
    end
  end
  if not defines and next(module) ~= nil then
    refuse("a table with no hook")
  end
end

--- Returns each hook's driver, then each one's "file:line". Both are nil for an undefined hook.
---@return any ...
return function()
  randomseed(natives.seed)
  workers.forget()
  requests.forget()
  local environment, results = Environment.new(), {}
  local helpers ---@type table<string, boolean>?
  for _, main in ipairs(FILES) do
    helpers = helpers or main.later and find_helpers(environment) or nil
    load_hooks(environment, main, helpers and helpers[main.file], results)
  end
  return unpack(results, 1, 2 * #HOOKS)
end
