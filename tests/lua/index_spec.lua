local Index = require("kvroute.index")
local support = require("tests.support.policy")

local raises = support.raises

describe("kvroute.index", function()
  support.capture_log(before_each, after_each)
  local index, rank

  local function store(hashes, tokens, fields)
    fields = fields or {}
    fields.hashes, fields.tokens, fields.block_size = hashes, tokens, 2
    return index:store(rank, fields)
  end

  local function hit(tokens, tier)
    local found = assert(index:match("m", { tokens = tokens }))[rank]
    return found and found[tier or "gpu"] or 0
  end

  before_each(function()
    index = Index.new()
    rank = assert(index:add_rank("m"))
    assert(store({ 11, 22 }, { 1, 2, 3, 4 }))
  end)

  it("matches up to the first block that differs, by tier", function()
    assert(store({ 11, 22, 33 }, { 1, 2, 3, 4, 5, 6 }, { medium = "CPU" }))

    assert.equal(2, hit({ 1, 2, 9, 4, 5 }))
    assert.same({ [rank] = { gpu = 4, cpu = 6, disk = 6, external = 6 } },
      index:match("m", { tokens = { 1, 2, 3, 4, 5, 6, 7 } }))
    assert.same({}, index:match("m", { tokens = { 1, 2, 3 }, cache_salt = "other" }))
  end)

  it("tells apart hashes that round to the same double", function()
    assert(store({ 0x8000000000000000ULL }, { 5, 6 }, { parent = 22 }))

    assert(index:remove(rank, { hashes = { 0x8000000000000001ULL } }))
    assert.equal(6, hit({ 1, 2, 3, 4, 5, 6, 7 }))
    assert(index:remove(rank, { hashes = { 0x8000000000000000ULL } }))
    assert.equal(4, hit({ 1, 2, 3, 4, 5, 6, 7 }))
  end)

  it("returns nil and a message for an unknown medium", function()
    assert.same({ nil, "unknown medium" }, { store({ 5 }, { 7, 8 }, { medium = "FS" }) })
    assert.equal(0, hit({ 7, 8, 9 }, "external"))
  end)

  it("expires a tier as its options say", function()
    rank = assert(index:add_rank("m", { expiry_s = { gpu = 10 } }))
    store({ 1 }, { 7, 8 })
    index:tick(1)
    assert.equal(2, hit({ 7, 8, 9 }))

    repeat until not index:tick(30)

    assert.equal(0, hit({ 7, 8, 9 }))
  end)

  it("empties and removes ranks", function()
    assert.equal(2, index:stats().blocks.gpu)
    index:empty(rank)
    assert.equal(0, hit({ 1, 2, 3 }))

    index:remove_rank(rank)

    raises("this rank is closed, removed or handed over", function() index:empty(rank) end)
  end)

  it("raises on misuse, at the caller's line", function()
    local message = raises("event has no field 'hash'; there are block_size,", function()
      index:store(rank, { hash = { 1 } })
    end)
    assert.matches("^[^:]*index_spec.lua:%d+: ", message)

    raises("methods are called with a colon", function() index.stats() end)
    raises("belongs to another index", function() Index.new():empty(rank) end)
    raises("model must be a string, not nil", function() index:add_rank() end)
    raises("must be a whole number below 2^53", function() store({ 2 ^ 53 }, { 1, 2 }) end)
    raises("event.tokens must be a list", function() store({ 1 }, "ab") end)
    raises("rule must be one of prefix, window", function() index:store(rank, {}, "all") end)
    for _, token in ipairs({ -1, 0.5, 2 ^ 32, 0 / 0, "1" }) do
      raises("an item of prompt.tokens must be a whole number", function() hit({ token }) end)
    end
  end)

  it("raises on counts that would make C read past an array", function()
    raises("one list of lookahead tokens for each hash", function()
      store({ 1, 2 }, { 1, 2, 3, 4 }, { lookahead = { { 3 } } })
    end)
    raises("as many wide_tokens as tokens", function()
      store({ 1 }, { 1, 2 }, { wide_tokens = { 1 } })
    end)
    raises("opaque_count above", function() store({ 1 }, { 1, 2 }, { opaque_count = 2 }) end)
  end)
end)
