-- What C calls. Each driver hands a hook its views, checks the answer, and writes it to the frame
-- or returns it as a string.

local frame = require("kvroute.sandbox.frame")
local mistakes = require("kvroute.sandbox.mistakes")
local views = require("kvroute.sandbox.views")

local describe, raise = mistakes.describe, mistakes.raise
local event, request, workers = views.event, views.request, views.workers
local cover_candidates = views.cover_candidates
local type = type

local EXCLUDED, INFINITY = 0 / 0, math.huge
local RULES = { prefix = 0, window = 1, state = 2, ignore = 3 } -- kvr_group_rule

--- Each takes a hook and returns its driver.
---@type table<string, fun(hook: function): fun(): string?>
local drivers = {}

function drivers.gate(gate)
  return function()
    local admitted, reason = gate(event)
    if admitted == true then
      return nil
    elseif admitted == false and reason == nil then
      return "refused_by_gate"
    elseif admitted or type(reason) ~= "string" or reason == "" then
      local got = describe(admitted) .. (reason == nil and "" or ", " .. describe(reason))
      raise('gate must return true, or false, "a_reason"; it returned %s', got)
    end
    return reason
  end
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

function drivers.group(group)
  return function()
    local result = group(event)
    local rule = RULES[result]
    if not rule then
      local got = type(result) == "string" and "'" .. result .. "'" or describe(result)
      raise("group returned %s, which is no rule; %s", got, mistakes.advice(result, RULES))
    end
    frame.answer = rule
  end
end

function drivers.weight(weight)
  ---@param tier string
  ---@param slot integer
  ---@return number
  local function worth(tier, slot)
    local result = weight(tier, workers[slot])
    if type(result) ~= "number" or not (result >= 0 and result < INFINITY) then
      raise("weight must return a finite number from 0 up; for '%s' it returned %s", tier,
        describe(result))
    end
    return result
  end

  -- No local holds a row across a call, since a trace that ended there would have to box it.
  return function()
    cover_candidates()
    local requests = 0
    for slot = 0, frame.count - 1 do
      local credit = worth("gpu", slot)
        * (frame.candidates[slot].gpu_tokens + frame.candidates[slot].guessed_tokens)
      local cpu, disk = frame.candidates[slot].cpu_tokens, frame.candidates[slot].disk_tokens
      local external = frame.candidates[slot].external_tokens
      if cpu + disk + external > 0 then
        credit = credit + worth("cpu", slot) * cpu + worth("disk", slot) * disk
          + worth("external", slot) * external
      end
      frame.candidates[slot].credit_tokens = credit
      requests = requests + frame.candidates[slot].active_requests
    end
    frame.fleet_requests = requests
  end
end

function drivers.score(score)
  return function()
    cover_candidates()
    for slot = 0, frame.count - 1 do
      local result = score(workers[slot], request)
      if result == nil then
        result = EXCLUDED
      elseif type(result) ~= "number" or result ~= result then
        raise("score must return a number, or nil to exclude the worker; it returned %s%s",
          describe(result), result ~= result and ", as 0/0 does" or "")
      end
      frame.candidates[slot].score = result
    end
  end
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
      list[count] = workers[slot]
    end
  end
  while list[count + 1] ~= nil do
    list[#list] = nil
  end
end

function drivers.pick(pick)
  local list = {}
  return function()
    cover_candidates()
    list_eligible(list)
    local worker, reason = pick(list, request)
    if not worker and type(reason) == "string" then
      return reason
    elseif worker == nil and reason == nil then
      frame.answer = -1
      return nil
    end
    local slot = views.slot_of(worker)
    if not slot or not is_eligible(slot) then
      raise('pick must return one of its workers, or nil, "a reason"; it returned %s',
        slot and "a worker that score excluded" or describe(worker))
    end
    frame.answer = slot
  end
end

function drivers.finish(finish)
  local outcome = views.outcome
  return function()
    finish(workers[0], outcome)
  end
end

return drivers
