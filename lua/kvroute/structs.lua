-- How the structs that several parts of the C API share look in Lua. Fields keep their C names.

local kinds = require("kvroute.kinds")
local misuse = require("kvroute.misuse")

local boolean, number, text = kinds.boolean, kinds.number, kinds.text
local u32, u64 = kinds.u32, kinds.u64

local TIERS = { "gpu", "cpu", "disk", "external" }

--- A Lua number below 2^53, and else a boxed integer such as `1ULL`.
---@alias kvroute.U64 integer|ffi.cdata*

--- An engine's event. `hashes` and `parent` are the engine's own ids for blocks.
---@class kvroute.EngineEvent
---@field type "stored"|"removed"|"cleared"|"unknown"
---@field hashes? kvroute.U64[]
---@field parent? kvroute.U64
---@field tokens? integer[]
---@field block_size? integer
---@field medium? string
---@field locality? string
---@field ownership? string
---@field group_idx? integer
---@field kind? string
---@field sliding_window? integer
---@field lora_name? string
---@field lora_id? integer
---@field cache_salt? string
---@field session_id? string
---@field extra_keys? string as msgpack
---@field opaque_count? integer
---@field paired? boolean
---@field lookahead? integer[][] for each hash, the later tokens that it also covers
---@field wide_tokens? kvroute.U64[]
---@field fault? string what the decoder could not read

---@class kvroute.Batch
---@field events kvroute.EngineEvent[]
---@field timestamp_s? number
---@field dp_rank? integer

---@class kvroute.Verdict
---@field reason? string why the event was refused
---@field id kvroute.U64 if it was admitted
---@field tier kvroute.Tier

---@class kvroute.Prompt
---@field tokens? integer[]
---@field block_hashes? kvroute.U64[]
---@field lora_name? string
---@field cache_salt? string

---@class kvroute.RankOptions
---@field copies_as_set? boolean
---@field clear_gpu_only? boolean
---@field lookahead? boolean
---@field offload_chunk_tokens? integer
---@field expiry_s? table<kvroute.Tier, number>

local structs = {}

structs.tier = kinds.enum(TIERS)
structs.rule = kinds.enum({ "prefix", "window", "state", "ignore" })

---@param kind kvroute.Kind
---@return kvroute.Kind
function structs.by_tier(kind)
  return kinds.named(TIERS, kind)
end

--- Labels or headers.
---@param pointer string
---@param count string
---@return kvroute.Compound
function structs.pairs(pointer, count)
  local item = { ctype = "kvr_pair", key = "name", value = "value" }
  return kinds.map(item, text, text, pointer, count)
end

--- Counts by reason.
---@param pointer string
---@param count string
---@return kvroute.Compound
function structs.tally(pointer, count)
  local item = { ctype = "kvr_refusal", key = "reason", value = "count" }
  return kinds.map(item, kinds.string, u64, pointer, count)
end

structs.refusals = structs.tally("refusals", "refusal_count")

---@type kvroute.Compound
local lookahead = {
  write = function(event, lists, name, keep)
    local tokens, ends = {}, {}
    for i, list in ipairs(lists) do
      for _, token in ipairs(list) do
        tokens[#tokens + 1] = token
      end
      ends[i] = #tokens
    end
    event.lookahead = kinds.put_list(u32, "uint32_t", tokens, name, keep)
    event.lookahead_ends = kinds.put_list(u32, "uint32_t", ends, name, keep)
  end,
  read = function(event)
    if event.lookahead_ends == nil then
      return nil
    end
    local lists, start = {}, 0
    for i = 1, event.hash_count do
      local finish = event.lookahead_ends[i - 1]
      lists[i], start = kinds.get_list(u32, event.lookahead + start, finish - start), finish
    end
    return lists
  end,
}

local event = kinds.struct("kvr_event", {
  type = kinds.enum({ "stored", "removed", "cleared", "unknown" }),
  hashes = kinds.list(u64, "uint64_t", "hashes", "hash_count"),
  parent = kinds.flagged(u64, "parent", "has_parent"),
  tokens = kinds.list(u32, "uint32_t", "tokens", "token_count"),
  block_size = u32,
  medium = text,
  locality = text,
  ownership = text,
  group_idx = kinds.flagged(u32, "group_idx", "has_group"),
  kind = text,
  sliding_window = u32,
  lora_name = text,
  lora_id = kinds.flagged(kinds.i64, "lora_id", "has_lora_id"),
  cache_salt = text,
  session_id = text,
  extra_keys = text,
  opaque_count = u32,
  paired = boolean,
  lookahead = lookahead,
  wide_tokens = kinds.list(u64, "uint64_t", "wide_tokens", "token_count"),
  fault = kinds.string,
})

--- C trusts the counts that several arrays share.
---@param value kvroute.EngineEvent
---@param name string
local function check_lengths(value, name)
  local hash_count = #(value.hashes or {})
  if value.lookahead and #value.lookahead ~= hash_count then
    misuse.raise("%s needs one list of lookahead tokens for each hash", name)
  elseif value.wide_tokens and #value.wide_tokens ~= #(value.tokens or {}) then
    misuse.raise("%s needs as many wide_tokens as tokens", name)
  elseif (value.opaque_count or 0) > hash_count then
    misuse.raise("%s has an opaque_count above its number of hashes", name)
  end
end

---@type kvroute.Kind
structs.event = {
  put = function(value, name, keep)
    if value == nil then
      misuse.wrong(name, "a table", value)
    end
    local result = event.put(value, name, keep)
    check_lengths(value, name)
    return result
  end,
  get = event.get,
}

structs.batch = kinds.struct("kvr_batch", {
  timestamp_s = number,
  events = kinds.list(structs.event, "kvr_event", "events", "event_count"),
  dp_rank = kinds.flagged(u32, "dp_rank", "has_rank"),
})

structs.verdict =
  kinds.struct("kvr_verdict", { reason = kinds.string, id = u64, tier = structs.tier })

structs.prompt = kinds.struct("kvr_prompt", {
  tokens = kinds.list(u32, "uint32_t", "tokens", "token_count"),
  block_hashes = kinds.list(u64, "uint64_t", "block_hashes", "hash_count"),
  lora_name = text,
  cache_salt = text,
})

structs.rank_options = kinds.struct("kvr_rank_options", {
  copies_as_set = boolean,
  clear_gpu_only = boolean,
  lookahead = boolean,
  offload_chunk_tokens = u32,
  expiry_s = structs.by_tier(number),
})

structs.index_stats = kinds.struct("kvr_index_stats", {
  blocks = structs.by_tier(u64),
  runs = u64,
  bytes = u64,
  shed_blocks = u64,
})

return structs
