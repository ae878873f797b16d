-- For `kvroute check`: finds wrong globals and misspelt fields in lines that no sample reaches,
-- and comparisons that can never hold.

local fields = require("kvroute.sandbox.fields")
local errors = require("kvroute.sandbox.errors")
local natives = require("kvroute.sandbox.natives")
local util = require("jit.util") --[[@as any]]

--- Opcodes are numbered differently in each release, so they are learned from samples.
---@param code string
---@param position integer
---@return integer
local function opcode_in(code, position)
  return bit.band(util.funcbc(assert(load(code)), position), 0xff)
end

local GET_GLOBAL, SET_GLOBAL = opcode_in("return x", 1), opcode_in("x = 1", 2)

--- `os.time()` is an error, unless the file also asks whether `os` is there.
---@param source string
---@param name string
---@return boolean
local function is_only_used(source, name)
  for after in source:gmatch("%f[%w_.]" .. name .. "%f[^%w_]%s*(.?)") do
    if after ~= "." and after ~= "(" then
      return false
    end
  end
  return true
end

--- Has the globals word the error, as they would if the line ran.
---@param globals table
---@param name string
---@param is_write boolean
---@return string? message
local function try_global(globals, name, is_write)
  local ok, result = pcall(function()
    if is_write then
      globals[name] = true
    end
    return globals[name]
  end)
  return not ok and result or nil
end

---@param file string
---@param source string the file's code
---@param code any a function or its prototype
---@param globals table
local function check_globals(file, source, code, globals)
  local info = util.funcinfo(code)
  for position = 1, info.bytecodes - 1 do
    local instruction = util.funcbc(code, position)
    local opcode = bit.band(instruction, 0xff)
    if opcode == GET_GLOBAL or opcode == SET_GLOBAL then
      local name = util.funck(code, -bit.rshift(instruction, 16) - 1)
      local message = try_global(globals, name, opcode == SET_GLOBAL)
      if not message and globals[name] == nil and is_only_used(source, name) then
        message = ("it uses the global '%s' (a nil value)"):format(name) -- C adds the advice
      end
      if message then
        errors.raise("%s:%d: %s", file, util.funcinfo(code, position).currentline, message)
      end
    end
  end
  for i = 1, info.gcconsts do
    if type(util.funck(code, -i)) == "proto" then
      check_globals(file, source, util.funck(code, -i), globals)
    end
  end
end

---@param text string
---@return string # its line breaks alone
local function blank(text)
  return (text:gsub("[^\n]", ""))
end

--- The text without its comments and strings, near enough, and with every line in its place.
---@param text string
---@return string
local function code_of(text)
  return (text:gsub("%[=*%[.-%]=*%]", blank):gsub('"[^"\n]*"', ""):gsub("'[^'\n]*'", "")
    :gsub("%-%-[^\n]*", ""))
end

--- A variable named `worker` may be the policy's own table. So only a near miss is reported, and
--- only if the file never sets a field of that name.
---@param code string
---@param kind string
---@param name string
---@return string? meant
local function meant_field(code, kind, name)
  local known = fields.of[kind]
  if known and not known[name] and not code:find("%f[%w_]" .. name .. "%s*=[^=]") then
    return natives.suggest(name, errors.sorted_keys(known))
  end
end

---@param file string
---@param code string
local function check_fields(file, code)
  for start, kind, name in code:gmatch("%f[%w_]()([%a_]+)[.:]([%a_][%w_]*)") do
    local meant = meant_field(code, kind, name)
    if meant then
      local _, breaks = code:sub(1, start --[[@as integer]]):gsub("\n", "")
      errors.raise("%s:%d: %s has no field '%s'; did you mean '%s'?", file, breaks + 1, kind,
        name, meant)
    end
  end
end

local TIERS = { gpu = true, cpu = true, disk = true, external = true }
local VALUES = {
  tier = TIERS,
  ["event.tier"] = TIERS,
  ["event.type"] = { stored = true, removed = true },
  ["request.phase"] = { prefill = true, decode = true },
  ["worker.role"] = { both = true, prefill = true, decode = true },
  ["worker.condition"] = { healthy = true, probing = true, resting = true, unresponsive = true },
  ["outcome.result"] =
    { ok = true, client_error = true, engine_error = true, cancelled = true, refused = true },
}

--- `tier` is a likely name for other things too, so it counts only in the file that is handed one.
---@param file string
---@param text string
local function check_comparisons(file, text)
  local number = 0
  for line in text:gsub("%-%-%[=*%[.-%]=*%]", blank):gmatch("([^\n]*)\n?") do
    number = number + 1
    for name, value in line:gsub("%-%-.*", ""):gmatch("([%w_.]+)%s*[=~]=%s*[\"'](.-)[\"']") do
      local known = (name ~= "tier" or file == "weight.lua") and VALUES[name]
      if known and not known[value] then
        errors.raise("%s:%d: %s is never '%s'; %s", file, number, name, value,
          errors.advice(value, known))
      end
    end
  end
end

--- Raises the first error.
---@param file string
---@param text string
---@param chunk function
---@param globals table
return function(file, text, chunk, globals)
  local source = code_of(text)
  check_globals(file, source, chunk, globals)
  check_fields(file, source)
  check_comparisons(file, text)
end
