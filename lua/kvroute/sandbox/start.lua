-- The sandbox's entry: runs a policy's files, and checks the hooks that they return.

local Environment = require("kvroute.sandbox.environment")
local drivers = require("kvroute.sandbox.drivers")
local mistakes = require("kvroute.sandbox.mistakes")
local natives = require("kvroute.sandbox.natives")
local workers = require("kvroute.sandbox.workers")

local raise, randomseed = mistakes.raise, math.randomseed

-- LuaJIT counts each read of a worker's field against `loopunroll`, as a tail call, so at its usual
-- 15 it would compile only the shortest hooks.
require("jit.opt").start("loopunroll=100")

local FILES = { "gate.lua", "key.lua", "weight.lua", "score.lua" }
local HOOKS = { "gate", "key", "group", "weight", "score", "pick", "finish" } -- kvr_hook
local HOMES = {
  gate = "gate.lua",
  key = "key.lua",
  group = "key.lua",
  weight = "weight.lua",
  score = "score.lua",
  pick = "score.lua",
  finish = "score.lua",
}

---@param file string
---@return string # the name of its main hook
local function stem_of(file)
  return (file:gsub("%.lua$", ""))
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
local function place_of(path, text, name, value)
  local info = type(value) == "function" and debug.getinfo(value, "S")
  if info and info.source:sub(1, 1) == "@" then
    return info.short_src .. ":" .. info.linedefined
  end
  local assignment = "%f[%w_]" .. tostring(name):gsub("%p", "%%%0") .. "%s*="
  return path .. ":" .. last_line_with(text, assignment)
end

--- Other values may sit beside hooks, but a function must be a hook unless it starts with "_".
---@param file string
---@param name any
---@param value any
---@return string? mistake
local function check_field(file, name, value)
  if HOMES[name] and HOMES[name] ~= file then
    return ("the hook '%s' belongs in %s"):format(name, HOMES[name])
  elseif HOMES[name] and type(value) ~= "function" then
    return ("the hook '%s' must be a function, not %s"):format(name, mistakes.describe(value))
  elseif type(name) == "number" and type(value) == "function" then
    return ("each hook needs its name, as in `return { %s = ... }`"):format(stem_of(file))
  elseif not HOMES[name] and type(value) == "function" and tostring(name):sub(1, 1) ~= "_" then
    local known = {}
    for _, hook in ipairs(HOOKS) do
      known[#known + 1] = HOMES[hook] == file and hook or nil
    end
    local otherwise = ("%s can define %s; make a helper local, or start its name with '_'"):format(
      file, table.concat(known, ", "))
    return ("'%s' is no hook; %s"):format(tostring(name), mistakes.advice(name, HOMES, otherwise))
  end
end

--- Adds a file's hooks to `results`.
---@param environment kvroute.sandbox.Environment
---@param file string
---@param results any[]
local function load_hooks(environment, file, results)
  local path = natives.folder .. file
  local found, module = environment:run(path)
  if not found then
    return
  end
  local text = environment.texts[path]
  local function refuse(returned)
    raise("%s:%d: the file must return a table of hooks, as in `return { %s = function ... }`; "
      .. "it returned %s", path, last_line_with(text, "%S"), stem_of(file), returned)
  end
  if type(module) ~= "table" then
    refuse(mistakes.describe(module))
  end
  for name, value in pairs(module) do
    local mistake = check_field(file, name, value)
    if mistake then
      raise("%s: %s", place_of(path, text, name, value), mistake)
    end
  end
  local defines = false
  for i, name in ipairs(HOOKS) do
    local hook = HOMES[name] == file and module[name]
    if hook then
      results[i], results[#HOOKS + i] = drivers[name](hook), place_of(path, text, name, hook)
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
  local environment, results = Environment.new(), {}
  for _, file in ipairs(FILES) do
    load_hooks(environment, file, results)
  end
  return unpack(results, 1, 2 * #HOOKS)
end
