-- Routes a prompt with libkvroute inside your own LuaJIT program, such as an OpenResty gateway.
--
--   luajit route.lua
--
-- The library opens no socket and reads no clock. A real program hands each ZMQ message from an
-- engine to worker:ingest, and the time to router:tick. This one makes its event up.

local kvroute = require("kvroute")

local router = kvroute.Router.new()
assert(router:add_worker({ instance_id = 1, model = "m" }))
local second = assert(router:add_worker({ instance_id = 2, model = "m" }))

assert(second:apply({
  events = {
    { type = "stored", hashes = { 101, 102 }, tokens = { 1, 2, 3, 4, 5, 6, 7, 8 }, block_size = 4 },
  },
}))

local prompt = { tokens = { 1, 2, 3, 4, 5, 6, 7, 8, 9, 10 } }
local decision = assert(router:route({ model = "m", prompt = prompt, reserve = true }))
local chosen = assert(decision.chosen, decision.refusal)
print(("worker %d holds %d of %d tokens")
  :format(chosen.instance_id, chosen.cached_tokens, decision.prompt_tokens))

-- Send the request to that worker here. Its load stays booked until this:
assert(router:finish(decision.reservation_id))
