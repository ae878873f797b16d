-- What C calls. Each driver hands a hook its views, checks the answer, and writes it to the frame
-- or returns it as a string.
--
-- The interpreter boxes every struct that it reads. So structs are read only in small functions,
-- which compile by themselves even if the hook that they surround does not.

local frame = require("kvroute.sandbox.frame")
local mistakes = require("kvroute.sandbox.mistakes")
local views = require("kvroute.sandbox.views")
local workers = require("kvroute.sandbox.workers")

local describe, raise = mistakes.describe, mistakes.raise
local event, request, worker_at = views.event, views.request, workers.at
local type = type

local EXCLUDED, INFINITY = 0 / 0, math.huge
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

---@param admitted any
---@param reason any
local function refuse_event(admitted, reason)
  if admitted == false and reason == nil then
    reason = "refused_by_gate"
  elseif admitted or type(reason) ~= "string" or reason == "" then
    local got = describe(admitted) .. (reason == nil and "" or ", " .. describe(reason))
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
    raise("group returned %s, which is no rule; %s", got, mistakes.advice(rule, RULES))
  end
  frame.cases[at].judgement.rule = RULES[rule]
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
    local worker, reason = pick(list, request)
    if not worker and type(reason) == "string" then
      return reason
    elseif worker == nil and reason == nil then
      frame.picked = -1
    else
      set_pick(worker)
    end
  end
end

function drivers.finish(finish)
  local outcome = views.outcome
  return function()
    finish(worker_at(0), outcome)
  end
end

return drivers
