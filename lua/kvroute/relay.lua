-- Merges the streams of one engine into one that has GPU events alone.

local C = require("kvroute.library")
local ffi = require("ffi")
local handle = require("kvroute.handle")
local kinds = require("kvroute.kinds")
local misuse = require("kvroute.misuse")
local structs = require("kvroute.structs")

local STATS = kinds.struct("kvr_relay_stats", {
  blocks = kinds.u64,
  events_admitted = kinds.u64,
  events_dropped = kinds.u64,
  refusals = structs.refusals,
})

---@class kvroute.Relay: kvroute.Handle
---@field input_count integer
---@field private borrowed any the last batch, which the relay's output points into
local Relay = handle.class("relay")

Relay.close = handle.close

---@param input_count? integer 1 unless given
---@return kvroute.Relay
function Relay.new(input_count)
  input_count = kinds.argument(kinds.u32, input_count or 1, "input_count")
  if input_count == 0 then
    misuse.wrong("input_count", "at least 1", input_count)
  end
  local self = handle.own(Relay, C.kvr_relay_new(input_count), C.kvr_relay_free)
  self.input_count = input_count
  return self
end

---@param relay kvroute.Relay
---@param input any
---@return integer # as C counts
local function input_index(relay, input)
  if kinds.argument(kinds.u32, input, "input") < 1 or input > relay.input_count then
    misuse.wrong("input", "from 1 to " .. relay.input_count, input)
  end
  return input - 1
end

--- Returns the batch to publish, which may have no event, and a verdict for each event given.
---@param input integer from 1
---@param batch kvroute.Batch
---@return kvroute.Batch?, kvroute.Verdict[]|string?
function Relay:apply(input, batch)
  local relay = handle.pointer(Relay, self)
  self.borrowed = kinds.argument(structs.batch, batch, "batch")
  local count = self.borrowed.event_count
  local verdicts, out = ffi.new("kvr_verdict[?]", count), ffi.new("kvr_batch")
  local status = C.kvr_relay_apply(relay, input_index(self, input), self.borrowed, verdicts, out)
  if status ~= C.KVR_OK then
    return nil, select(2, handle.result(status))
  end
  return structs.batch.get(out), kinds.get_list(structs.verdict, verdicts, count)
end

--- An input restarted or lost events. Returns the batch that removes what it alone held.
---@param input integer
---@return kvroute.Batch?, string?
function Relay:empty(input)
  local out = ffi.new("kvr_batch")
  local status = C.kvr_relay_empty(handle.pointer(Relay, self), input_index(self, input), out)
  local ok, message = handle.result(status)
  return ok and structs.batch.get(out), message
end

---@return table # as kvr_relay_stats
function Relay:stats()
  local stats = ffi.new("kvr_relay_stats")
  C.kvr_relay_get_stats(handle.pointer(Relay, self), stats)
  return STATS.get(stats)
end

return Relay
