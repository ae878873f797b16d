-- The `kvroute` table that policies see. lua/kvroute/types.lua documents it.

local ffi = require("ffi")
local frame = require("kvroute.sandbox.frame")
local errors = require("kvroute.sandbox.errors")

local describe, raise = errors.describe, errors.raise
local concat, format, random = table.concat, string.format, math.random
local select, tostring, type = select, tostring, type

local MAX_NAME_BYTES = 64

---@param message any
---@param ... any
local function log(message, ...)
  -- Asked first, so that a line that is held back makes no garbage.
  if frame.may_log(frame) then
    frame.log(frame, select("#", ...) > 0 and format(message, ...) or tostring(message))
  end
end

---@param ... any
local function print_values(...)
  if frame.may_log(frame) then
    local words = {}
    for i = 1, select("#", ...) do
      words[i] = tostring((select(i, ...)))
    end
    frame.log(frame, concat(words, " "))
  end
end

--- Counters' indexes by name. Those that were folded into "other" are looked up each time.
---@type table<string, integer>
local counters = {}

---@param name any
---@return integer
local function find_counter(name)
  if type(name) ~= "string" or #name > MAX_NAME_BYTES or not name:find("^[ -~]+$") then
    raise("a counter's name must be 1 to %d characters of printable ASCII", MAX_NAME_BYTES)
  end
  local at = frame.find_counter(frame, name)
  if ffi.string(frame.counters[at].name) == name then
    counters[name] = at
  end
  return at
end

---@param name any
---@param amount any
local function count(name, amount)
  local at = counters[name] or find_counter(name)
  amount = amount == nil and 1 or amount
  if type(amount) ~= "number" or not (amount >= 0 and amount < 1 / 0) then
    raise("a counter only goes up, by a finite number; not by %s", describe(amount))
  end
  frame.counters[at].value = frame.counters[at].value + amount
end

---@param value any
---@param seed any
---@return number
local function hash(value, seed)
  seed = seed or 0
  if type(seed) ~= "number" then
    raise("kvroute.hash takes a number as its seed, not %s", describe(seed))
  elseif type(value) == "string" then
    return (frame.hash_string(value, #value, seed)) -- no tail call: see fields.lua
  elseif type(value) ~= "number" then
    raise("kvroute.hash takes a string or a number, not %s", describe(value))
  end
  return (frame.hash_number(value, seed))
end

---@param workers kvroute.Worker[]
---@param wanted any a filter; anything else is ignored, so that `pick = kvroute.best` works
---@param argument any
---@return kvroute.Worker?
local function best(workers, wanted, argument)
  if type(workers) ~= "table" then
    raise("kvroute.best takes a list of workers, not %s", describe(workers))
  end
  local chosen, highest, ties = nil, -1 / 0, 0
  local filters = type(wanted) == "function"
  for i = 1, #workers do
    local score = workers[i].score
    if score >= highest and (not filters or wanted(workers[i], argument)) then
      ties = score > highest and 1 or ties + 1
      highest = score
      if ties == 1 or random() * ties < 1 then
        chosen = workers[i]
      end
    end
  end
  return chosen
end

---@param name string
---@param value any
local function check_quantity(name, value)
  if type(value) ~= "number" or not (value >= 0 and value < 1 / 0) then
    raise("kvroute.take(key, amount, per_s, burst) needs a finite %s from 0 up, not %s", name,
      describe(value))
  end
end

---@param key any
---@param amount any
---@param per_s any
---@param burst any
---@return boolean ok, number wait_s
local function take(key, amount, per_s, burst)
  if type(key) ~= "string" then
    raise("kvroute.take takes a string as its key, not %s", describe(key))
  end
  check_quantity("amount", amount)
  check_quantity("per_s", per_s)
  check_quantity("burst", burst)
  local wait_s = frame.take(frame, key, #key, amount, per_s, burst)
  return wait_s == 0, wait_s
end

local function now()
  return frame.now_s
end

local api = { print = print_values }

--- A fresh table, for a policy that starts or restarts.
---@return table
function api.new()
  counters = {}
  local functions = { log = log, count = count, hash = hash, best = best, now = now, take = take }
  return setmetatable(functions, {
    __index = function(_, name)
      raise("kvroute has no '%s'; %s", tostring(name), errors.advice(name, functions))
    end,
  })
end

return api
