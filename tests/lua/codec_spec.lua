local codec = require("kvroute.codec")
local events = require("tests.support.events")
local msgpack = require("tests.support.msgpack")
local raises = require("tests.support.policy").raises

describe("kvroute.codec", function()
  local STORE = {
    type = "stored", hashes = { 1, 0xfedcba9876543210ULL }, parent = 0, tokens = { 1, 2, 3, 4 },
    block_size = 2, medium = "CPU", lora_name = "a\0b", group_idx = 0,
    kind = "sliding_window", sliding_window = 4,
  }

  for _, encoding in ipairs({ "map", "array" }) do
    it("reads back what it wrote in the encoding " .. encoding, function()
      local batch = { timestamp_s = 1.5, dp_rank = 0, events = {
        STORE, { type = "removed", hashes = { 9 } }, { type = "cleared" },
        { type = "stored", hashes = { 3 }, tokens = { 1 }, block_size = 1, cache_salt = "red" },
      } }

      local decoded = assert(codec.decode(assert(codec.encode(batch, encoding))))

      assert.same({ 1.5, 0, 4 }, { decoded.timestamp_s, decoded.dp_rank, #decoded.events })
      for i, event in ipairs(batch.events) do
        for name, value in pairs(event) do
          assert.same(value, decoded.events[i][name], name)
        end
      end
      assert.is_nil(decoded.events[2].group_idx)
    end)
  end

  it("reads another encoder's batch, with its bad events marked", function()
    local prompt = events.prompt()

    local batch = assert(codec.decode(msgpack.encode({ 2, {
      events.stored(prompt), { type = "BlockMoved" }, { type = "BlockRemoved", block_hashes = "x" },
    } })))

    assert.is_nil(batch.dp_rank)
    assert.same(prompt.tokens, batch.events[1].tokens)
    assert.equal("unknown", batch.events[2].type)
    assert.is_string(batch.events[3].fault)
  end)

  it("returns nil and a message for a payload that is cut short", function()
    local payload = codec.encode({ events = { STORE } })
    for size = 0, #payload - 1 do
      local batch, message = codec.decode(payload:sub(1, size))
      assert.same({ nil, "string" }, { batch, type(message) })
    end
  end)

  it("raises on misuse", function()
    raises("payload must be a string, not nil", codec.decode)
    raises("encoding must be one of map, array", function() codec.encode({}, "json") end)
    raises("type must be one of stored", function() codec.encode({ events = { { type = 1 } } }) end)
    raises("batch.events must be a list", function() codec.encode({ events = STORE }) end)
  end)
end)
