-- The hashes of one request's text, with which a job is routed without a tokenizer.

local C = require("kvroute.library")
local ffi = require("ffi")
local handle = require("kvroute.handle")
local kinds = require("kvroute.kinds")

local argument, text, u64 = kinds.argument, kinds.text, kinds.u64

--- A message, or a part of one.
---@class kvroute.Piece
---@field text string
---@field kind? "text"|"user"|"reply"|"reasoning"|"media"
---@field frame? kvroute.U64 a hash of what else the template prints for it, such as the role

---@class kvroute.DigestConfig
---@field pieces? kvroute.Piece[]
---@field template_hash? kvroute.U64
---@field lora_name? string
---@field cache_salt? string
---@field session_id? string the client's own, if the engine gets that instead of a tag

local PIECE = kinds.struct("kvr_piece", {
  text = text,
  frame = u64,
  kind = kinds.enum({ "text", "user", "reply", "reasoning", "media" }),
})

local CONFIG = kinds.sized("kvr_digest_config", {
  pieces = kinds.list(PIECE, "kvr_piece", "pieces", "piece_count"),
  template_hash = u64,
  lora_name = text,
  cache_salt = text,
  session_id = text,
})

local INFO = kinds.struct("kvr_digest_info",
  { text_bytes = u64, known_bytes = u64, promised = kinds.boolean, wants_tokens = kinds.boolean })

--- It has no `close`, since a job borrows it.
---@class kvroute.Digest: kvroute.Handle
local Digest = handle.class("digest")

---@param config kvroute.DigestConfig
---@return kvroute.Digest
function Digest.new(config)
  local digest = C.kvr_digest_new(argument(CONFIG, config, "config"))
  return (handle.own(Digest, digest, C.kvr_digest_free))
end

--- Whether a session id has the tags' reserved prefix. Never pass such a client's value on.
---@param session_id string
---@return boolean
function Digest.is_tag(session_id)
  return C.kvr_is_tag(argument(text, session_id, "session_id"))
end

--- The session id to send with the try that has this reservation.
---@param reservation_id kvroute.U64
---@return string
function Digest:tag(reservation_id)
  local tag = ffi.new("kvr_tag") --[[@as any]]
  C.kvr_digest_tag(handle.pointer(Digest, self), argument(u64, reservation_id, "reservation_id"),
    tag)
  return ffi.string(tag.text)
end

--- The engine's own count of the prompt's tokens. Call it before the reservation is finished.
---@param tokens integer
function Digest:set_prompt_tokens(tokens)
  local digest = handle.pointer(Digest, self)
  C.kvr_digest_set_prompt_tokens(digest, argument(kinds.u32, tokens, "tokens"))
end

---@return table # as kvr_digest_info
function Digest:info()
  local info = ffi.new("kvr_digest_info")
  C.kvr_digest_get_info(handle.pointer(Digest, self), info)
  return INFO.get(info)
end

return Digest
