local Relay = require("kvroute.relay")
local raises = require("tests.support.policy").raises

local function stored(medium)
  return { type = "stored", hashes = { 7 }, tokens = { 1, 2 }, block_size = 2, medium = medium }
end

describe("kvroute.relay", function()
  local relay

  local function types_after(input, ...)
    local types = {}
    for i, event in ipairs(assert(relay:apply(input, { events = { ... } })).events or {}) do
      types[i] = event.type
    end
    return types
  end

  before_each(function()
    relay = Relay.new(2)
  end)

  it("announces a block's first copy, and removes its last", function()
    local removed = { type = "removed", hashes = { 7 } }

    assert.same({ "stored" }, types_after(1, stored()))
    assert.same({}, types_after(2, stored()))
    assert.same({}, types_after(1, removed))
    assert.same({ "removed" }, types_after(2, removed))
  end)

  it("gives each event a verdict, and counts those that it drops", function()
    local out, verdicts = relay:apply(1, { events = { stored("FS"), stored("CPU"), stored() } })

    assert.equal(1, #out.events)
    assert.equal("unknown_medium", verdicts[1].reason)
    assert.is_string(verdicts[2].reason)
    assert.same({ id = 0, tier = "gpu" }, verdicts[3])
    assert.same({ blocks = 1, events_admitted = 1, events_dropped = 2,
      refusals = { unknown_medium = 1, [verdicts[2].reason] = 1 } }, relay:stats())
  end)

  it("removes what an emptied input alone held", function()
    types_after(2, stored())

    assert.same({}, relay:empty(1).events)
    assert.same({ 7 }, relay:empty(2).events[1].hashes)
  end)

  it("raises on an input that it lacks", function()
    raises("input must be from 1 to 2, not 0", function() relay:apply(0, { events = {} }) end)
    raises("input must be from 1 to 2, not 3", function() relay:empty(3) end)
    raises("input_count must be at least 1", function() Relay.new(0) end)
  end)
end)
