local Tap = require("tests.support.tap")
local cjson = require("cjson")
local events = require("tests.support.events")
local mime = require("mime")
local process = require("tests.support.process")

local KVROUTE = process.binary("kvroute")

describe("kvroute tap", function()
  local engine, prompt

  before_each(function()
    engine = events.publisher({ topic = "kv" })
    prompt = { hashes = { 1, 0xfffffffffffffffeULL }, tokens = { 5, 6, 7, 8 }, block_size = 2 }
  end)

  after_each(function()
    engine:close()
  end)

  --- Runs it over one batch of these events, and returns its output.
  local function printed(flags, ...)
    local argv = { KVROUTE, "tap", engine.endpoint, "--count", select("#", ...), unpack(flags) }
    local child = process.spawn(argv)
    engine.next_seq = 0
    engine:await_subscriber():send(...)
    assert.equal(0, child:wait())
    return child:stdout()
  end

  it("gives ids 0 and 1 to GPU, FS, GPU, and sees no gap", function()
    local tap = Tap.start(engine.endpoint)
    engine:await_subscriber()
    for _, medium in ipairs({ "GPU", "FS", "GPU" }) do
      engine:send(events.stored(events.prompt(), { medium = medium }))
    end
    local got = {}
    for i, line in ipairs(tap:lines(3)) do
      got[i] = { line.seq, line.verdict, line.id }
    end
    tap:stop()
    assert.same({ { 0, "admitted", 0 }, { 1, "unknown_medium" }, { 2, "admitted", 1 } }, got)
  end)

  it("prints a line for each event, and exits after --count", function()
    local output = printed({}, events.stored(prompt, { lora_name = "sql" }),
      events.removed(prompt, { locality = "REMOTE", block_hashes = { 1, 2, 3 } }),
      events.stored(prompt, { token_ids = "text" }), events.CLEARED)
    assert.equal(table.concat({
      "seq=0 rank=0 verdict=admitted id=0 type=stored medium=GPU blocks=2 "
        .. "hashes=0000000000000001,fffffffffffffffe block_size=2 tokens=4 lora_name=sql",
      "seq=0 rank=0 verdict=non_local_locality type=removed medium=GPU locality=REMOTE blocks=3 "
        .. "hashes=0000000000000001,0000000000000002,...",
      "seq=0 rank=0 verdict=malformed_store type=stored medium=GPU "
        .. 'fault="token_ids must be a list of token ids, or of whole blocks of pairs"',
      "seq=0 rank=0 verdict=admitted id=1 type=cleared\n",
    }, "\n"), output)
  end)

  it("hides salts unless it is asked", function()
    local salted = events.stored(prompt, { cache_salt = "red" })
    assert.matches("cache_salt=(hidden)", printed({}, salted), 1, true)
    assert.matches("cache_salt=red", printed({ "--show-salts" }, salted))
  end)

  it("keeps an engine's text on its line", function()
    local odd = events.stored(prompt, { medium = 'a\n"\27[2J b' })
    assert.matches("^[^%c]*\n$", printed({}, odd))
    assert.equal(odd.medium, cjson.decode(printed({ "--json" }, odd)).medium)
  end)

  it("judges with the gate of --policies", function()
    local policies = process.temp_dir({
      ["gate.lua"] = 'return { gate = function() return false, "closed" end }',
    })
    assert.matches("verdict=closed", printed({ "--policies", policies }, events.stored(prompt)))
  end)

  it("follows only the topic of --topic", function()
    local tap = Tap.start(engine.endpoint, "--topic", "kv")
    engine:await_subscriber()
    engine.socket:send({ "other", "not", "an", "event" })
    engine:send(events.CLEARED)
    tap:expect(0)
    tap:stop()
  end)

  it("records each message byte for byte, where only its owner can read", function()
    local path = process.temp_dir() .. "/events.jsonl"
    local tap = Tap.start(engine.endpoint, "--record", path)
    engine:await_subscriber():send(events.stored(prompt))
    for _, payload in ipairs({ "\xc1", "\xc1\0", "\xc1\0\xff" }) do
      engine:send_payload(payload)
    end
    tap:lines(4)
    tap:stop()

    local lines = process.read_file(path):gmatch("[^\n]+")
    local header = { format = "kvroute-tap", version = 1, endpoint = engine.endpoint }
    assert.same(header, cjson.decode(lines()))
    for seq = 0, 3 do
      local wanted = { worker = 1, seq = seq, payload = mime.b64(engine.history[seq]) }
      assert.same(wanted, cjson.decode(lines()))
    end
    assert.is_nil(lines())
    assert.equal("600\n", (select(2, process.run({ "stat", "-c", "%a", path }))))
  end)

  it("tells a silent engine from an absent one", function()
    local quiet = Tap.start(engine.endpoint)
    local absent = Tap.start("ipc://" .. process.temp_dir() .. "/nothing")
    assert.truthy(quiet.process:wait_for_log("connected, but no event yet"))
    assert.truthy(absent.process:wait_for_log("nothing listens there.*%-%-bind"))
    quiet:stop()
    absent:stop()
  end)

  it("names the cause when it cannot start", function()
    local directory = process.temp_dir({ kept = "text" })
    for _, case in ipairs({
      { 2, "ENDPOINT" },
      { 2, "it has no port", "tcp://127.0.0.1" },
      { 1, "cannot bind", engine.endpoint, "--bind" },
      { 1, "a file is in the way", "ipc://" .. directory .. "/kept", "--bind" },
      { 1, "cannot write", engine.endpoint, "--record", directory .. "/no/file" },
    }) do
      local status, _, stderr = process.run({ KVROUTE, "tap", unpack(case, 3) })
      assert.matches(case[2], stderr)
      assert.equal(case[1], status)
    end
    assert.equal("text", process.read_file(directory .. "/kept"))
  end)
end)
