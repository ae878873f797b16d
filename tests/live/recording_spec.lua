-- Replays what record.py took from a real vLLM: its events, and the hit that it reported for each
-- request. The chats share system prompts, use salts, are edited and evicted, and meet a reset.

local cjson = require("cjson")
local kvroute = require("kvroute")
local mime = require("mime")

local RECORDING = "tests/live/vllm-0.32.0.jsonl.gz"

--- Returns each request's `cached_tokens` as the engine reported it, and as the router predicts it
--- from the events before it. `is_lost(payload)` withholds messages.
local function replay(is_lost)
  local router = kvroute.Router.new()
  local worker = assert(router:add_worker({ instance_id = 1, model = "m" }))
  local reported, predicted = {}, {}
  local lines = assert(io.popen("gzip -dc " .. RECORDING))
  for line in lines:lines() do
    local record = cjson.decode(line)
    local payload = record.payload and mime.unb64(record.payload)
    if payload and not is_lost(payload) then
      assert(worker:ingest(payload))
    elseif record.token_ids then
      table.remove(record.token_ids) -- an engine always computes the last token
      local prompt = { tokens = record.token_ids, cache_salt = record.cache_salt }
      local overlap = assert(router:query({ model = "m", prompt = prompt }))[1]
      table.insert(predicted, overlap and overlap.tokens.gpu or 0)
      table.insert(reported, record.cached_tokens)
    end
  end
  lines:close()
  return reported, predicted
end

describe("a recording of a real vLLM", function()
  it("has every hit predicted to the token", function()
    local reported, predicted = replay(function() return false end)
    assert.equal(122, #reported)
    assert.same(reported, predicted)
  end)

  for _, event in ipairs({ "BlockStored", "BlockRemoved", "AllBlocksCleared" }) do
    it("would show it if " .. event .. " events were ignored", function()
      assert.not_same(replay(function(payload) return payload:find(event, 1, true) end))
    end)
  end
end)
