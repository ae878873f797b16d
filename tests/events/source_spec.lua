-- How a stream is put in order, as `kvroute tap` shows it.

local Tap = require("tests.support.tap")
local events = require("tests.support.events")
local process = require("tests.support.process")

local function store()
  return events.stored(events.prompt())
end

describe("a source", function()
  local engine, tap

  local function follow()
    if engine.replay then
      tap = Tap.start(engine.endpoint, "--replay", engine.replay_endpoint)
      process.wait_for(function() return #engine.requests > 0 end, "the first replay")
    else
      tap = Tap.start(engine.endpoint)
    end
    engine:await_subscriber()
  end

  local function start(options)
    engine = events.publisher(options)
    follow()
    engine:send(store())
    tap:expect(0)
  end

  after_each(function()
    engine:close()
    tap:stop()
  end)

  it("skips a batch that comes again", function()
    start()
    engine:send(store())
    engine:publish(0)
    engine:publish(1)
    engine:send(store())
    tap:expect(1, 2)
  end)

  it("forgets the cache at a gap, and says what would have filled it", function()
    start()
    engine:lose(store())
    engine:send(store())
    tap:expect("lost", 2)
    assert.matches("batches 1 to 1 never came. A replay_endpoint", tap.process:stderr())
  end)

  for framing, without_topic in pairs({ ["with"] = false, ["without"] = true }) do
    it("fills a gap from replies " .. framing .. " a topic", function()
      start({ replay = true, without_topic = without_topic })
      engine:lose(store())
      engine:lose(store())
      engine:send(store())
      engine:send(store())
      tap:expect(1, 2, 3, 4)
      engine:send(store())
      tap:expect(5)
    end)
  end

  it("needs no end marker once the gap is full", function()
    start({ replay = true, without_end = true })
    engine:lose(store())
    engine:send(store())
    tap:expect(1, 2)
  end)

  it("gives up on a replay that never answers", function()
    start({ replay = true })
    engine.silent = true
    engine:lose(store())
    engine:send(store())
    tap:expect("lost", 2)
    assert.matches("gave up on a replay", tap.process:stderr())
  end)

  it("goes on after a hole that a replay leaves", function()
    start({ replay = true, withheld = { [2] = true } })
    for _ = 1, 3 do
      engine:lose(store())
    end
    engine:send(store())
    tap:expect(1, "lost", 3, 4)
  end)

  it("fetches the past of an idle engine when it joins late", function()
    engine = events.publisher({ replay = true })
    engine:lose(store())
    engine:lose(store())
    follow()
    tap:expect(0, 1)
  end)

  it("joins late without a replay", function()
    engine = events.publisher()
    engine:lose(store())
    follow()
    engine:send(store())
    tap:expect("lost", 1)
  end)

  it("forgets nothing when the numbering outlives a connection", function()
    start()
    engine:reconnect():send(store())
    tap:expect(1)
  end)

  it("takes batch 0 after a reconnect for a restart", function()
    start()
    engine:restart():send(store())
    tap:expect("restart", 0)
  end)

  it("takes an old number with other bytes for a restart", function()
    start()
    engine:send(store())
    engine.next_seq = 1
    engine:send(store())
    tap:expect(1, "restart", "lost", 1)
  end)

  it("finds by replay a restart that looks like a gap", function()
    start({ replay = true })
    engine:close()
    engine.history, engine.next_seq = {}, 0
    for _ = 1, 3 do
      engine:lose(store())
    end
    engine:open()
    engine:await_subscriber():send(store())
    tap:expect("restart", 0, 1, 2, 3)
  end)

  it("outlives a message of another shape, or one that is no batch", function()
    start()
    engine.socket:send({ "one frame" })
    engine.socket:send({ "", "short", "payload" })
    engine.socket:send({ "", "", "", "", "", "" })
    engine:send_payload("\xdd\xff\xff\xff\xff")
    engine:send(store())
    tap:expect("lost", "lost", "lost", "undecodable", 2)
  end)

  it("follows an engine over ipc", function()
    start({ endpoint = "ipc://" .. process.temp_dir() .. "/events" })
  end)
end)

describe("a source that binds", function()
  local tap, engines

  local function connect(topic, rank)
    local engine = events.publisher({ connect = tap.endpoint, topic = topic, rank = rank })
    engines[#engines + 1] = engine
    return engine:await_subscriber()
  end

  local function expect(topic, rank, seq)
    local line = tap:lines(1)[1]
    assert.same({ topic, rank, seq }, { line.topic, line.rank, line.stream or line.seq })
  end

  before_each(function()
    tap, engines = Tap.start("--bind", "tcp://127.0.0.1:*"), {}
  end)

  after_each(function()
    for _, engine in ipairs(engines) do
      engine:close()
    end
    tap:stop()
  end)

  it("gives each topic and rank a sequence of its own", function()
    local senders = { connect("kv@a@m", 0), connect("kv@a@m", 300), connect("kv@b@m", 0) }
    for seq = 0, 1 do
      for _, engine in ipairs(senders) do
        engine:send(store())
        expect(engine.topic, engine.rank, seq)
      end
    end
  end)

  it("lets one sender restart or lose batches at no cost to another", function()
    local a, b = connect("a"), connect("b")
    a:send(store())
    expect("a", 0, 0)
    b:send(store())
    expect("b", 0, 0)
    a:restart():send(store())
    expect("a", nil, "restart")
    expect("a", 0, 0)
    a:lose(store())
    a:send(store())
    expect("a", nil, "lost")
    expect("a", 0, 2)
    b:send(store())
    expect("b", 0, 1)
  end)
end)
