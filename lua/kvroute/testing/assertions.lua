-- Adds assert.routes_to(id, decision), assert.refuses(reason, decision) and assert.holds(request)
-- to busted. They print the candidates when they fail.

local Decision = require("kvroute.testing.decision")
local Request = require("kvroute.testing.request")

local found, luassert = pcall(require, "luassert")

---@param name string
---@param field string of the decision
---@param expectation string a format for the wanted value
---@param fixed? any the wanted value, if the assertion does not take one
local function register(name, field, expectation, fixed)
  local key = "assertion." .. name
  luassert:register("assertion", name, function(state, arguments)
    local wanted, decision = arguments[1], arguments[2]
    if fixed then
      wanted, decision = fixed, arguments[1]
    end
    local class = getmetatable(decision)
    if wanted == nil or (class ~= Decision and class ~= Request) then
      local first = fixed and "" or ("the %s, then "):format(field)
      error(("assert.%s takes %swhat fleet:route returned, or fleet:submit"):format(name, first), 3)
    end
    state.failure_message = ("Expected %s%s, but %s"):format(state.mod and "" or "anything but ",
      expectation:format(wanted), decision)
    return decision[field] == wanted
  end, key, key)
end

if found then -- the fleets also work without busted
  register("routes_to", "instance_id", "worker %s")
  register("refuses", "refusal", "a refusal with %q")
  register("holds", "held", "a held request", true)
end
