-- A kit for specs of policies. Its fleets run the real library, with no engine and no socket.
--
--   local fleet = testing.fleet({ workers = 2 })
--   local prompt = testing.prompt(1024)
--   fleet:store(2, prompt)
--   assert.routes_to(2, fleet:route(prompt))

local Fleet = require("kvroute.testing.fleet")
local kinds = require("kvroute.kinds")
local misuse = require("kvroute.misuse")

require("kvroute.testing.assertions")

local OPTIONS = { workers = true, policy = true, seed = true, block_size = true }

local testing = {}

---@return string
local function spec_folder()
  for level = 2, math.huge do
    local caller = debug.getinfo(level, "S")
    if not caller then
      break
    elseif caller.source:find("^@.*_spec%.lua$") then
      return caller.source:match("^@(.*)/") or "."
    end
  end
  return "."
end

---@class kvroute.FleetOptions
---@field workers? integer|table[] how many, or each one's options for Fleet:add; 2
---@field policy? string|false a directory, or false for the shipped default; the spec's own folder
---@field seed? integer of ties and math.random
---@field block_size? integer 16

--- A router and idle, empty workers, whose ids count from 1. It raises if the policy does not load.
---@param options? kvroute.FleetOptions
---@return kvroute.Fleet
function testing.fleet(options)
  options = misuse.check_keys("the fleet's options", options, OPTIONS)
  local directory = options.policy == nil and spec_folder() or options.policy or nil
  local fleet = Fleet.new(directory, options.seed, options.block_size or 16)
  local workers = options.workers or 2
  local listed = type(workers) == "table"
  for id = 1, listed and #workers or kinds.argument(kinds.u32, workers, "workers") do
    fleet:add(listed and workers[id] or nil)
  end
  return fleet
end

local next_token = 1

--- A prompt of `count` tokens that no other has, after those of `prefix` if it is given.
---@param count integer
---@param prefix? integer[]
---@return integer[]
function testing.prompt(count, prefix)
  local tokens = {}
  for i, token in ipairs(prefix or {}) do
    tokens[i] = token
  end
  for _ = 1, kinds.argument(kinds.u32, count, "count") do
    tokens[#tokens + 1], next_token = next_token, next_token + 1
  end
  return tokens
end

return testing
