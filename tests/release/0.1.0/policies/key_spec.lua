local testing = require("kvroute.testing")

describe("the default key", function()
  it("lets a prompt match only under its own adapter and salt", function()
    local identities = {
      {},
      { lora_name = "ab" },
      { cache_salt = "ab" },
      { lora_name = "a", cache_salt = "b" },
      { lora_name = "ab", cache_salt = "c" },
      { lora_name = "a", cache_salt = "bc" },
    }
    local fleet, prompt = testing.fleet({ workers = #identities }), testing.prompt(32)
    for id, identity in ipairs(identities) do
      fleet:store(id, prompt, identity)
    end

    for asking, identity in ipairs(identities) do
      for id = 1, #identities do
        assert.equal(id == asking and 32 or 0, fleet:cached(id, prompt, identity))
      end
    end
  end)
end)

describe("the default group", function()
  --- The hit when a second group of this kind has lost the first half of a 64-token prompt.
  local function hit_with_second_half(kind, window)
    local fleet, prompt = testing.fleet({ workers = 1 }), testing.prompt(64)
    fleet:store(1, prompt, { group_idx = 0, kind = "full_attention" })
    fleet:store(1, prompt, { group_idx = 1, kind = kind, sliding_window = window })
    fleet:evict(1, { unpack(prompt, 1, 32) }, { group_idx = 1 })
    return fleet:cached(1, prompt)
  end

  it("asks a sliding window for its last blocks alone", function()
    for _, kind in ipairs({ "sliding_window", "sliding_window_mla" }) do
      assert.equal(64, hit_with_second_half(kind, 32))
      assert.equal(0, hit_with_second_half(kind, 48))
    end
  end)

  it("asks Mamba for its last state alone", function()
    assert.equal(64, hit_with_second_half("mamba"))
  end)

  it("asks any other kind for the whole prefix", function()
    assert.equal(0, hit_with_second_half("mla_attention"))
    assert.equal(0, hit_with_second_half("not_invented_yet"))
    assert.equal(0, hit_with_second_half(nil))
  end)
end)
