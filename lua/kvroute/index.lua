-- The index alone, for callers that need no policy. Misuse raises; a refusal is `nil, message`.

local C = require("kvroute.library")
local ffi = require("ffi")
local handle = require("kvroute.handle")
local kinds = require("kvroute.kinds")
local structs = require("kvroute.structs")

local argument = kinds.argument
local tokens_by_tier = structs.by_tier(kinds.u32)

--- One engine rank's cache.
---@class kvroute.Rank: kvroute.Handle
local Rank = handle.class("rank")

---@class kvroute.Index: kvroute.Handle
---@field private ranks table<number, kvroute.Rank>
local Index = handle.class("index")

Index.close = handle.close

---@param max_bytes? integer past it, new blocks are shed
---@return kvroute.Index
function Index.new(max_bytes)
  local pointer = C.kvr_index_new(argument(kinds.u64, max_bytes or 0, "max_bytes"))
  local self = handle.own(Index, pointer, C.kvr_index_free)
  self.ranks = {}
  return self
end

---@param model string
---@param options? kvroute.RankOptions
---@return kvroute.Rank?, string?
function Index:add_rank(model, options)
  local pointer = C.kvr_index_add_rank(handle.pointer(Index, self),
    argument(kinds.text, model, "model"), argument(structs.rank_options, options, "options"))
  if pointer == nil then
    return nil, "out of memory, or too many ranks"
  end
  local rank = handle.borrow(Rank, pointer, self)
  self.ranks[handle.address(pointer)] = rank
  return rank
end

---@param rank kvroute.Rank
function Index:remove_rank(rank)
  C.kvr_index_remove_rank(handle.pointer(Index, self), handle.pointer(Rank, rank, self))
  self.ranks[handle.address(rank.pointer)] = nil
  rank.pointer = nil
end

--- Applies a store, with no gate. The event needs no `type`.
---@param rank kvroute.Rank
---@param event table a kvroute.EngineEvent
---@param rule? kvroute.GroupRule "prefix" unless given
---@return true?, string?
function Index:store(rank, event, rule)
  local index, pointer = handle.pointer(Index, self), handle.pointer(Rank, rank, self)
  local store = argument(structs.event, event, "event")
  store.type = C.KVR_EVENT_STORED
  local number = argument(structs.rule, rule or "prefix", "rule")
  return handle.result(C.kvr_index_store(index, pointer, store, number))
end

---@param rank kvroute.Rank
---@param event table a kvroute.EngineEvent
---@return true?, string?
function Index:remove(rank, event)
  local index, pointer = handle.pointer(Index, self), handle.pointer(Rank, rank, self)
  local removal = argument(structs.event, event, "event")
  removal.type = C.KVR_EVENT_REMOVED
  return handle.result(C.kvr_index_remove(index, pointer, removal))
end

--- Drops the rank's copies on every tier.
---@param rank kvroute.Rank
function Index:empty(rank)
  C.kvr_index_empty(handle.pointer(Index, self), handle.pointer(Rank, rank, self))
end

--- For each rank with a hit, the tokens that it can reuse. A tier includes the faster ones.
---@param model string
---@param prompt kvroute.Prompt
---@return table<kvroute.Rank, table<kvroute.Tier, integer>>?, string?
function Index:match(model, prompt)
  local hits, count = ffi.new("const kvr_hit *[1]"), ffi.new("uint32_t[1]")
  local status = C.kvr_index_match(handle.pointer(Index, self),
    argument(kinds.text, model, "model"), argument(structs.prompt, prompt, "prompt"), hits, count)
  if status ~= C.KVR_OK then
    return nil, select(2, handle.result(status))
  end
  local found = {}
  for i = 0, count[0] - 1 do
    found[self.ranks[handle.address(hits[0][i].rank)]] = tokens_by_tier.get(hits[0][i].tokens)
  end
  return found
end

--- Sets the time and does a slice of deferred work. Returns true while more is left.
---@param now_s number
---@return boolean
function Index:tick(now_s)
  return C.kvr_index_tick(handle.pointer(Index, self), argument(kinds.number, now_s, "now_s"))
end

---@return table # as kvr_index_stats
function Index:stats()
  local stats = ffi.new("kvr_index_stats")
  C.kvr_index_get_stats(handle.pointer(Index, self), stats)
  return structs.index_stats.get(stats)
end

return Index
