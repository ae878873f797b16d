local Daemon = require("tests.support.daemon")
local events = require("tests.support.events")
local kvroute = require("kvroute")
local msgpack = require("tests.support.msgpack")
local process = require("tests.support.process")
local zmq = require("tests.support.zmq")

local KVROUTE, ANY_PORT = process.binary("kvroute"), "tcp://127.0.0.1:*"
local stored, removed, NIL = events.stored, events.removed, events.NIL

describe("kvroute relay", function()
  local a, b, relay, endpoint, replay_endpoint, consumer, next_seq

  --- A subscription takes a moment, so it sends blocks through until one arrives.
  local function await_consumer()
    local last
    process.wait_for(function()
      last = events.prompt(1)
      b:send(stored(last), removed(last))
      return consumer:receive()
    end, "the relay's first batch")
    next_seq = b.next_seq
    b:send(stored(last), removed(last))
    repeat
    until events.receive(consumer).seq == next_seq
    next_seq = next_seq + 1
  end

  --- Input `a` serves replay if `options.replay` says so. The list part is more flags.
  local function start(options)
    options = options or {}
    a, b = events.publisher({ replay = options.replay }), events.publisher()
    local first = a.endpoint .. (options.replay and ",replay=" .. a.replay_endpoint or "")
    relay = process.spawn({ KVROUTE, "relay", "--from", first, b.endpoint, "--to", ANY_PORT,
      "--replay", ANY_PORT, unpack(options) })
    replay_endpoint = relay:wait_for_log("with replay at (%S+)\n")
    endpoint = relay:wait_for_log("publishing at (%S+) ")
    a:await_subscriber()
    b:await_subscriber()
    consumer = zmq.socket("SUB"):connect(endpoint)
    await_consumer()
  end

  --- Returns the next batch's events, and holds its number to the count.
  local function receive()
    local batch = events.receive(consumer)
    assert.equal(next_seq, batch.seq)
    next_seq = next_seq + 1
    return batch.events
  end

  local function expect(type, prompt)
    local got = receive()
    table.sort(got[1].block_hashes)
    assert.same({ 1, type, prompt.hashes }, { #got, got[1].type, got[1].block_hashes })
    return got[1]
  end

  --- Shows that what `input` has sent since the last batch was no news.
  local function expect_nothing_from(input)
    local marker = events.prompt(1)
    input:send(stored(marker), removed(marker))
    assert.same(marker.hashes, receive()[1].block_hashes)
  end

  after_each(function()
    consumer:close()
    a:close()
    b:close()
    relay:stop()
  end)

  it("drops host, disk and unknown media with their reasons, and tracks none as GPU", function()
    start()
    local prompt = events.prompt()
    for _, medium in ipairs({ "CPU", "STORAGE", "FS" }) do
      a:send(stored(prompt, { medium = medium }))
    end
    a:send(stored(prompt))
    expect("BlockStored", prompt)
    for _, medium in ipairs({ "CPU", "STORAGE", "FS" }) do
      a:send(removed(prompt, { medium = medium }))
    end
    expect_nothing_from(a)
    a:send(removed(prompt))
    expect("BlockRemoved", prompt)
    relay:stop()
    assert.matches("dropping events as unknown_medium", relay:stderr())
    assert.matches("dropped 6; host_tier 2; disk_tier 2; unknown_medium 2", relay:stderr())
  end)

  it("announces the first copy and removes the last, across inputs", function()
    start()
    local prompt = events.prompt(3)
    a:send(stored(prompt:slice(1, 2)), stored(prompt:slice(1, 2)))
    expect("BlockStored", prompt:slice(1, 2))
    b:send(stored(prompt))
    local rest = expect("BlockStored", prompt:slice(3))
    assert.same({ prompt.hashes[2], prompt:slice(3).tokens },
      { rest.parent_block_hash, rest.token_ids })
    b:send(removed(prompt))
    expect("BlockRemoved", prompt:slice(3))
    a:send(removed(prompt))
    expect_nothing_from(a)
    a:send(removed(prompt))
    expect("BlockRemoved", prompt:slice(1, 2))
  end)

  for fault, happen in pairs({
    ["clears"] = function(input) input:send(events.CLEARED) end,
    ["restarts"] = function(input) input:restart():send() end,
    ["loses a batch"] = function(input) input:publish(input:lose() and input:lose()) end,
    ["sends what is no batch"] = function(input) input:send_payload("\xc1") end,
    ["goes away"] = function(input) input:close() end,
  }) do
    it("removes what an input alone held when it " .. fault, function()
      start()
      local prompt = events.prompt(3)
      b:send(stored(prompt:slice(1, 1)))
      expect("BlockStored", prompt:slice(1, 1))
      a:send(stored(prompt))
      expect("BlockStored", prompt:slice(2))
      happen(a)
      expect("BlockRemoved", prompt:slice(2))
      b:send(removed(prompt))
      expect("BlockRemoved", prompt:slice(1, 1))
    end)
  end

  it("removes nothing when an input only reconnects", function()
    start({ replay = true })
    local prompt = events.prompt()
    a:send(stored(prompt))
    expect("BlockStored", prompt)
    expect_nothing_from(a:reconnect())
  end)

  it("removes the blocks of an input with a replay that stays away", function()
    start({ replay = true })
    local prompt = events.prompt()
    a:send(stored(prompt))
    expect("BlockStored", prompt)
    a:close()
    expect("BlockRemoved", prompt)
  end)

  it("removes every block before it exits", function()
    start()
    local prompt = events.prompt(5000)
    a:send(stored(prompt))
    expect("BlockStored", prompt)
    relay:stop()
    expect("BlockRemoved", prompt)
  end)

  it("fills an input's gap by replay, and removes nothing", function()
    start({ replay = true })
    local prompt = events.prompt(3)
    a:send(stored(prompt:slice(1, 1)))
    a:lose(stored(prompt:slice(2, 2)))
    a:send(stored(prompt:slice(3)))
    for i = 1, 3 do
      expect("BlockStored", prompt:slice(i, i))
    end
  end)

  local DESCRIBED = {
    block_hashes = { msgpack.bin(("\xab"):rep(24) .. "\0\0\0\0\0\0\1\2"), -2 },
    token_ids = { 5, 6 },
    block_size = 1,
    lora_id = 3,
    lora_name = "sql",
    extra_keys = { { "sql", "red" }, { "sql" } },
    group_idx = 1,
    kv_cache_spec_kind = "sliding_window",
    kv_cache_spec_sliding_window = 8,
  }

  it("writes maps with integer hashes, adapters, salts and groups", function()
    start()
    a:send(stored({}, DESCRIBED))
    local wanted = stored({}, DESCRIBED)
    wanted.block_hashes, wanted.cache_salt = { 258, 0xfffffffffffffffeULL }, "red"
    assert.same({ wanted }, receive())
  end)

  it("writes arrays with the same", function()
    start({ "--encoding", "array" })
    a:send(stored({}, DESCRIBED), removed({ hashes = { 258 } }, { group_idx = 1 }))
    local keys = { { "sql", "dynamo-cache-salt:red" }, { "sql" } }
    assert.same({
      { "BlockStored", { 258, 0xfffffffffffffffeULL }, NIL, { 5, 6 }, 1, 3, "GPU", "sql", keys, 1,
        "sliding_window", 8 },
      { "BlockRemoved", { 258 }, "GPU", 1 },
    }, receive())
  end)

  it("replays the batches in its --buffer as it sent them", function()
    start({ "--buffer", "2", "--topic", "kv" })
    local live = {}
    for i = 1, 3 do
      a:send(stored(events.prompt()))
      live[i] = events.receive(consumer)
    end
    assert.equal("kv", live[1].topic)
    assert.same({ live[2], live[3] }, events.replay(replay_endpoint, 0))
    assert.same({ live[3] }, events.replay(replay_endpoint, live[3].seq))
    assert.same({}, events.replay(replay_endpoint, live[3].seq + 1))
  end)

  it("brings a router that joins late up to date", function()
    start()
    local prompt = events.prompt(3)
    a:send(stored(prompt, { cache_salt = "red" }), removed(prompt:slice(3)))
    receive()
    local router = Daemon.start()
    finally(function() router:stop() end)
    router:register({ instance_id = 1, endpoint = endpoint, replay_endpoint = replay_endpoint })
    router:settle(1, next_seq - 1)
    assert.equal(8, router:query(prompt.tokens, { cache_salt = "red" })["1"].gpu)
    assert.same({}, router:query(prompt.tokens))
  end)
end)

describe("kvroute relay's flags", function()
  it("are refused with the cause", function()
    local from = "ipc://" .. process.temp_dir() .. "/engine"
    for _, case in ipairs({
      { "--from is missing", "--to", ANY_PORT },
      { "--to is missing", "--from", from },
      { "it has no port", "--from", from .. ",replay=tcp://127.0.0.1", "--to", ANY_PORT },
      { "map or array", "--from", from, "--to", ANY_PORT, "--encoding", "json" },
      { "--buffer is from 1", "--from", from, "--to", ANY_PORT, "--buffer", "0" },
      { "both --from and --to", "--from", from, "--to", from },
      { "is given twice", "--from", from, from, "--to", ANY_PORT },
    }) do
      local status, _, stderr = process.run({ KVROUTE, "relay", unpack(case, 2) })
      assert.matches(case[1], stderr, 1, true)
      assert.equal(2, status)
    end
  end)
end)

describe("kvroute.Relay", function()
  local function store(medium)
    return { type = "stored", hashes = { 1 }, tokens = { 5 }, block_size = 1, medium = medium }
  end

  it("admits GPU events alone, and gives ids to no others", function()
    local relay = kvroute.Relay.new()
    local out, verdicts =
      relay:apply(1, { events = { store("CPU"), store("XYZ"), store("GPU"), store("GPU") } })
    assert.equal(1, #out.events)
    assert.same({ "host_tier", "unknown_medium" }, { verdicts[1].reason, verdicts[2].reason })
    assert.same({ 0, 1 }, { verdicts[3].id, verdicts[4].id })
    assert.same({ host_tier = 1, unknown_medium = 1 }, relay:stats().refusals)
  end)

  it("removes a block once every input has been emptied of it", function()
    local relay = kvroute.Relay.new(2)
    relay:apply(1, { events = { store() } })
    relay:apply(2, { events = { store() } })
    assert.same({}, relay:empty(1).events)
    local payload = kvroute.codec.encode(relay:empty(2), "array")
    assert.same({ { "BlockRemoved", { 1 }, "GPU" } }, msgpack.decode(payload)[2])
    assert.equal(0, relay:stats().blocks)
  end)
end)
