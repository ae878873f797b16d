-- Adds assert.routes_to(id, decision) and assert.refuses(reason, decision) to busted. Both print
-- the candidates when they fail.

local Decision = require("kvroute.testing.decision")

local found, luassert = pcall(require, "luassert")

---@param name string
---@param field string of the decision
---@param expectation string a format for the wanted value
local function register(name, field, expectation)
  local key = "assertion." .. name
  luassert:register("assertion", name, function(state, arguments)
    local wanted, decision = arguments[1], arguments[2]
    if wanted == nil or getmetatable(decision) ~= Decision then
      error(("assert.%s takes the %s, then what fleet:route returned"):format(name, field), 3)
    end
    state.failure_message = ("Expected %s%s, but %s"):format(state.mod and "" or "anything but ",
      expectation:format(wanted), decision)
    return decision[field] == wanted
  end, key, key)
end

if found then -- the fleets also work without busted
  register("routes_to", "instance_id", "worker %s")
  register("refuses", "refusal", "a refusal with %q")
end
