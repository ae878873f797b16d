-- Engines' event messages, to and from Lua tables.

local C = require("kvroute.library")
local ffi = require("ffi")
local handle = require("kvroute.handle")
local kinds = require("kvroute.kinds")
local structs = require("kvroute.structs")

local ENCODING = kinds.enum({ "map", "array" })
local Decoder, Encoder = handle.class("decoder"), handle.class("encoder")

local codec = {}

--- Reads one message's payload. A bad event is no failure: it has a `fault`, or the type "unknown".
---@param payload string
---@return kvroute.Batch?, string?
function codec.decode(payload)
  local text = kinds.argument(kinds.text, payload, "payload")
  local decoder = handle.own(Decoder, C.kvr_decoder_new(), C.kvr_decoder_free)
  local batch, failure = ffi.new("kvr_batch"), handle.new_error()
  local status = C.kvr_decoder_decode(decoder.pointer, text.data, text.size, batch, failure)
  decoder.borrowed = text -- the batch points into both
  local ok, message = handle.result(status, failure)
  local result = ok and structs.batch.get(batch) or nil
  handle.close(decoder)
  return result, message
end

--- Writes a batch as vLLM would.
---@param batch kvroute.Batch
---@param encoding? "map"|"array" "map" unless given
---@return string?, string?
function codec.encode(batch, encoding)
  local number = kinds.argument(ENCODING, encoding or "map", "encoding")
  local input = kinds.argument(structs.batch, batch, "batch")
  local encoder = handle.own(Encoder, C.kvr_encoder_new(number), C.kvr_encoder_free)
  local payload = ffi.new("kvr_text")
  local ok, message = handle.result(C.kvr_encoder_encode(encoder.pointer, input, payload))
  local result = ok and kinds.text.get(payload) or nil
  handle.close(encoder)
  return result, message
end

return codec
