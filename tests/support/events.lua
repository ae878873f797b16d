-- Engine events for specs, and both ends of their stream over real sockets.
--
--   local engine = events.publisher({ replay = true })
--   router:register({ instance_id = 1, endpoint = engine.endpoint,
--                     replay_endpoint = engine.replay_endpoint })
--   engine:await_subscriber()
--   local prompt = events.prompt(3)
--   router:settle(1, engine:send(events.stored(prompt), events.removed(prompt:slice(3))))
--   assert.equal(8, router:query(prompt.tokens)["1"].gpu)
--
-- A spec has one thread, so replay requests are answered while it waits in process.wait_for.

local msgpack = require("tests.support.msgpack")
local process = require("tests.support.process")
local zmq = require("tests.support.zmq")

local NIL = msgpack.NIL
local END = ("\xff"):rep(8)

local events = { BLOCK = 4, NIL = NIL, CLEARED = { type = "AllBlocksCleared" } }

local last_id = 1000

local function fresh(count)
  local ids = {}
  for i = 1, count do
    ids[i] = last_id + i
  end
  last_id = last_id + count
  return ids
end

local function merge(into, fields)
  for name, value in pairs(fields or {}) do
    into[name] = value
  end
  return into
end

local Prompt = {}
Prompt.__index = Prompt

--- Blocks that no other prompt has: `{hashes, tokens, block_size, parent}`. Two, by default.
function events.prompt(blocks, block_size)
  blocks, block_size = blocks or 2, block_size or events.BLOCK
  local tokens = fresh(blocks * block_size)
  return setmetatable({ hashes = fresh(blocks), tokens = tokens, block_size = block_size }, Prompt)
end

--- Blocks `first` to `last`, counted from 1, with their parent. `last` is the end by default.
function Prompt:slice(first, last)
  last = last or #self.hashes
  local size, hashes, tokens = self.block_size, {}, {}
  table.move(self.hashes, first, last, 1, hashes)
  table.move(self.tokens, (first - 1) * size + 1, last * size, 1, tokens)
  local parent = self.hashes[first - 1] or self.parent
  local slice = { hashes = hashes, tokens = tokens, block_size = size, parent = parent }
  return setmetatable(slice, Prompt)
end

--- `fields` adds or replaces any, such as `{ medium = "CPU", cache_salt = "red" }`.
function events.stored(prompt, fields)
  return merge({
    type = "BlockStored",
    block_hashes = prompt.hashes,
    parent_block_hash = prompt.parent or NIL,
    token_ids = prompt.tokens,
    block_size = prompt.block_size,
    lora_id = NIL,
    medium = "GPU",
    lora_name = NIL,
  }, fields)
end

function events.removed(prompt, fields)
  return merge({ type = "BlockRemoved", block_hashes = prompt.hashes, medium = "GPU" }, fields)
end

local Publisher = {}
Publisher.__index = Publisher

local serving, sleep = {}, process.sleep

function process.sleep(seconds)
  for publisher in pairs(serving) do
    publisher:serve()
  end
  sleep(seconds)
end

local function bind(kind, endpoint)
  local socket = zmq.socket(kind)
  -- libzmq frees a closed socket's port in the background.
  return socket, process.wait_for(function() return socket:bind(endpoint) end, "a free port")
end

--- One engine rank. All options are optional:
---   rank, topic  what its messages carry; 0 and "" by default
---   replay       true opens `replay_endpoint`
---   endpoint     where to bind; a free port by default
---   connect      a subscriber's endpoint, to connect to instead
--- These fields break its replay: `silent`, `without_topic` and `without_end` when true, and
--- `withheld`, a set of sequence numbers. `requests` lists what it was asked for.
function events.publisher(options)
  local self = setmetatable(merge({ rank = 0, topic = "", withheld = {} }, options), Publisher)
  self.history, self.next_seq, self.requests = {}, 0, {}
  self:open()
  return self
end

function Publisher:open()
  if self.connect then
    self.socket = zmq.socket("XPUB"):connect(self.connect)
  else
    self.socket, self.endpoint = bind("XPUB", self.endpoint)
  end
  if self.replay then
    self.replay_socket, self.replay_endpoint = bind("ROUTER", self.replay_endpoint)
    serving[self] = true
  end
end

function Publisher:close()
  serving[self] = nil
  self.socket:close()
  if self.replay_socket then
    self.replay_socket:close()
  end
end

--- Waits for one more subscription. What is sent before it does not reach that subscriber.
function Publisher:await_subscriber()
  process.wait_for(function()
    return (self.socket:receive() or { "" })[1]:byte() == 1
  end, "a subscriber")
  return self
end

--- Drops its connections, and waits for a subscriber to come back. The numbering goes on.
function Publisher:reconnect()
  self:close()
  self:open()
  return self:await_subscriber()
end

--- The same as a new process, which counts from 0.
function Publisher:restart()
  self.history, self.next_seq = {}, 0
  return self:reconnect()
end

function Publisher:keep(payload)
  self.history[self.next_seq], self.next_seq = payload, self.next_seq + 1
  return self.next_seq - 1
end

--- Numbers a batch of these events and keeps it for replay, but does not send it.
function Publisher:lose(...)
  return self:keep(msgpack.encode({ process.now() + 1e-7, { ... }, self.rank }))
end

--- Sends the batch with this number, for the first time or again. Returns the number.
function Publisher:publish(seq)
  self.socket:send({ self.topic, msgpack.big_endian(seq, 8), self.history[seq] })
  return seq
end

--- Sends a batch of these events, and returns its number.
function Publisher:send(...)
  return self:publish(self:lose(...))
end

function Publisher:send_payload(payload)
  return self:publish(self:keep(payload))
end

function Publisher:reply(client, seq, payload)
  self.replay_socket:send(
    self.without_topic and { client, "", seq, payload } or { client, "", self.topic, seq, payload }
  )
end

function Publisher:serve()
  for request in self.replay_socket.receive, self.replay_socket do
    local from = msgpack.number(request[3])
    table.insert(self.requests, from)
    for seq = from, self.silent and -1 or self.next_seq - 1 do
      if not self.withheld[seq] then
        self:reply(request[1], msgpack.big_endian(seq, 8), self.history[seq])
      end
    end
    if not self.silent and not self.without_end then
      self:reply(request[1], END, "")
    end
  end
end

--- Waits for a socket's next message, and returns `{seq, topic, events, rank}`, or nil for a
--- replay's end.
function events.receive(socket)
  local frames = process.wait_for(function() return socket:receive() end, "a batch")
  local count = #frames
  if frames[count - 1] == END then
    return nil
  end
  local batch = msgpack.decode(frames[count])
  local seq = msgpack.number(frames[count - 1])
  return { seq = seq, topic = frames[count - 2], events = batch[2], rank = batch[3] }
end

--- Asks a replay endpoint for everything from `seq` on, and returns the batches.
function events.replay(endpoint, seq)
  local socket, batches = zmq.socket("DEALER"):connect(endpoint), {}
  socket:send({ "", msgpack.big_endian(seq, 8) })
  for batch in events.receive, socket do
    batches[#batches + 1] = batch
  end
  socket:close()
  return batches
end

return events
