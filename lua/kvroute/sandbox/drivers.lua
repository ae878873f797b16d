-- What C calls. Each driver hands a hook its views, checks the answer, and writes it to the frame
-- or returns it as a string.
--
-- The interpreter boxes every struct that it reads. So structs are read only in small functions,
-- which compile by themselves even if the hook that they surround does not.

local frame = require("kvroute.sandbox.frame")
local errors = require("kvroute.sandbox.errors")
local requests = require("kvroute.sandbox.requests")
local views = require("kvroute.sandbox.views")
local workers = require("kvroute.sandbox.workers")

local describe, raise = errors.describe, errors.raise
local event, request, worker_at = views.event, requests.request, workers.at
local type = type

local EXCLUDED, UNKNOWN, INFINITY = 0 / 0, 0 / 0, math.huge
local RULES = { prefix = 0, window = 1, state = 2, ignore = 3 } -- kvr_group_rule

--- Traces belong to bytecode, so each driver gets a copy of this loop to compile its own step into.
local LOOP = [[
  local frame, step = ...
  return function()
    local first, last = frame.at, frame.last
    if first == last then
      step(first)
    else
      for at = first, last do
        frame.at = at
        step(at)
      end
    end
  end
]]

---@param step fun(at: integer)
---@return function
local function for_each(step)
  return assert(load(LOOP, debug.getinfo(1, "S").source))(frame, step)
end

--- Each takes a hook and returns its driver.
---@type table<string, fun(hook: function): function>
local drivers = {}

---@param first any
---@param second any
---@return string
local function describe_pair(first, second)
  return describe(first) .. (second == nil and "" or ", " .. describe(second))
end

---@param admitted any
---@param reason any
local function refuse_event(admitted, reason)
  if admitted == false and reason == nil then
    reason = "refused_by_gate"
  elseif admitted or type(reason) ~= "string" or reason == "" then
    local got = describe_pair(admitted, reason)
    raise('gate must return true, or false, "a_reason"; it returned %s', got)
  end
  frame.refuse(frame, reason)
end

function drivers.gate(gate)
  return for_each(function()
    local admitted, reason = gate(event)
    if admitted ~= true then
      refuse_event(admitted, reason)
    end
  end)
end

function drivers.key(key)
  local subject = views.subject
  return function()
    local result = key(subject)
    if type(result) ~= "string" then
      raise("key must return a string; it returned %s", describe(result))
    end
    return result
  end
end

---@param at integer
---@param rule any
local function set_rule(at, rule)
  if not RULES[rule] then
    local got = type(rule) == "string" and "'" .. rule .. "'" or describe(rule)
    raise("group returned %s, which is no rule; %s", got, errors.advice(rule, RULES))
  end
  frame.items[at].result.rule = RULES[rule]
end

function drivers.group(group)
  return for_each(function(at)
    set_rule(at, (group(event)))
  end)
end

---@param slot integer
---@return number gpu, number cpu, number disk, number external
local function match_of(slot)
  local row = frame.candidates[slot]
  return row.gpu_tokens + row.guessed_tokens, row.cpu_tokens, row.disk_tokens, row.external_tokens
end

---@param slot integer
---@param tokens number
local function set_credit(slot, tokens)
  frame.candidates[slot].credit_tokens = tokens
end

function drivers.weight(weight)
  local about = debug.getinfo(weight, "u")
  local takes_worker = about.isvararg or about.nparams > 1

  ---@param tier string
  ---@param worker kvroute.Worker|false
  ---@return number
  local function worth(tier, worker)
    local result = weight(tier, worker)
    if type(result) ~= "number" or not (result >= 0 and result < INFINITY) then
      raise("weight must return a finite number from 0 up; for '%s' it returned %s", tier,
        describe(result))
    end
    return result
  end

  return for_each(function(slot)
    local worker = takes_worker and worker_at(slot)
    local gpu, cpu, disk, external = match_of(slot)
    local credit = worth("gpu", worker) * gpu
    if cpu + disk + external > 0 then
      credit = credit + worth("cpu", worker) * cpu + worth("disk", worker) * disk
        + worth("external", worker) * external
    end
    set_credit(slot, credit)
  end)
end

---@param slot integer
---@param score any
local function set_score(slot, score)
  if score == nil then
    score = EXCLUDED
  elseif type(score) ~= "number" or score ~= score then
    raise("score must return a number, or nil to exclude the worker; it returned %s%s",
      describe(score), score ~= score and ", as 0/0 does" or "")
  end
  frame.candidates[slot].score = score
end

function drivers.score(score)
  return for_each(function(slot)
    set_score(slot, (score(worker_at(slot), request)))
  end)
end

---@param slot integer
---@return boolean
local function is_eligible(slot)
  local score = frame.candidates[slot].score
  return score == score
end

--- Refills `list`, which the policy may have sorted or cut, with those that were not excluded.
---@param list any[]
local function list_eligible(list)
  local count = 0
  for slot = 0, frame.count - 1 do
    if is_eligible(slot) then
      count = count + 1
      list[count] = worker_at(slot)
    end
  end
  for i = #list, count + 1, -1 do
    list[i] = nil
  end
end

---@param worker any
local function set_pick(worker)
  local is_worker = workers.is_one(worker)
  local slot = is_worker and workers.slot_of(worker)
  if not slot or not is_eligible(slot) then
    raise('pick must return one of its workers, or nil, "a reason"; it returned %s',
      slot and "a worker that score excluded" or is_worker and "a worker that is no candidate now"
        or describe(worker))
  end
  frame.picked = slot
end

local REFUSAL_OPTIONS = { status = true, retry_after_s = true }

--- Checks a refusal's options, and leaves them in the frame.
---@param reason string
---@param options any
---@return string reason
local function refusal(reason, options)
  frame.http_status, frame.retry_after_s = 0, UNKNOWN
  if options == nil then
    return reason
  elseif type(options) ~= "table" then
    raise("a refusal's third value must be like { status = 429, retry_after_s = 2 }, not %s",
      describe(options))
  end
  for name in pairs(options) do
    if not REFUSAL_OPTIONS[name] then
      raise("a refusal has no option '%s'; %s", tostring(name),
        errors.advice(name, REFUSAL_OPTIONS))
    end
  end
  local status, wait_s = options.status, options.retry_after_s
  if status ~= nil and not (type(status) == "number" and status % 1 == 0 and status >= 400
    and status <= 599) then
    raise("a refusal's status must be a whole number from 400 to 599, not %s", describe(status))
  elseif wait_s ~= nil and not (type(wait_s) == "number" and wait_s >= 0) then
    raise("a refusal's retry_after_s must be a number from 0 up, not %s", describe(wait_s))
  end
  frame.http_status = status or 0
  frame.retry_after_s = wait_s and wait_s < INFINITY and wait_s or UNKNOWN
  return reason
end

local LIST = {
  __index = function(_, index)
    if index == 0 then
      raise("workers count from 1; to choose by a hash, write workers[hash %% #workers + 1]")
    end
  end,
}

function drivers.pick(pick)
  local list = setmetatable({}, LIST)
  return function()
    list_eligible(list)
    local worker, reason, options = pick(list, request)
    if not worker and type(reason) == "string" then
      return refusal(reason, options)
    elseif worker == nil and reason == nil then
      frame.picked = -1
    else
      set_pick(worker)
    end
  end
end

function drivers.finish(finish)
  local outcome = requests.outcome
  return function()
    finish(worker_at(0), outcome)
  end
end

function drivers.start(start)
  return function()
    start(worker_at(0), request)
  end
end

function drivers.split(split)
  return function()
    local remote = split(worker_at(0), request)
    if type(remote) ~= "boolean" then
      raise("split must return true or false; it returned %s", describe(remote))
    end
    frame.answer = remote
  end
end

function drivers.accept(accept)
  return function()
    local first, reason, options = accept(request)
    if not first and type(reason) == "string" then
      return refusal(reason, options)
    elseif first ~= nil or reason ~= nil then
      raise('accept must return nothing, or nil, "a reason"; it returned %s',
        describe_pair(first, reason))
    end
  end
end

function drivers.done(done)
  local outcome = requests.outcome
  return function()
    done(request, outcome)
  end
end

function drivers.hold(hold)
  return function()
    local waits, reason, options = hold(worker_at(frame.at), request)
    if waits == nil and type(reason) == "string" then
      return refusal(reason, options)
    elseif reason ~= nil or (waits and waits ~= true) then
      raise('hold must return true, false, or nil, "a reason"; it returned %s',
        describe_pair(waits, reason))
    end
    frame.answer = waits == true
  end
end

---@param at integer
local function show_held(at)
  frame.view = frame.held[at]
end

---@param at integer
---@param value any
local function set_order(at, value)
  if type(value) ~= "number" or value ~= value then
    raise("order must return a number; it returned %s", describe(value))
  end
  frame.orders[at] = value
end

function drivers.order(order)
  return for_each(function(at)
    show_held(at)
    set_order(at, (order(request)))
  end)
end

return drivers
