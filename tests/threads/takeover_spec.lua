local Daemon = require("tests.support.daemon")
local Load = require("tests.threads.load")
local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local events = require("tests.support.events")
local process = require("tests.support.process")
local reserve_port = require("tests.gateways.reserve_port")

describe("a restart with --takeover", function()
  local rig = Rig.new()
  local path
  before_each(function() path = process.temp_dir() .. "/takeover" end)
  after_each(function() rig:stop() end)

  local function start_successor(...)
    local old = rig.router
    local options = { "--takeover", path, ... }
    options.listen, options.proxy = "127.0.0.1:" .. old.port, old.proxy_port
    for _, engine in ipairs(rig.engines) do
      table.insert(options, "--worker")
      table.insert(options, engine.url)
    end
    return Daemon.start(options)
  end

  local function replace(...)
    local old = rig.router
    rig.router = start_successor(...)
    old:wait_for_log("has taken over the ports")
    return old
  end

  it("refuses no connection and loses no hit, twice over, under load", function()
    -- With no replay, only the old process can say what the engines hold.
    rig:fleet(3, { replay = false }, { "--takeover", path, "--io-threads", "2", Load.flags() })
    local load = Load.start(rig, 4)
    for threads = 1, 2 do
      Load.await_requests(rig.router, 50)
      assert.equal(0, replace("--io-threads", threads, Load.flags()):wait())
    end
    Load.await_requests(rig.router, 50)

    local counts = load:stop()
    assert.same({}, counts.failures)
    assert.equal(0, counts.misses)
    assert.is_true(counts.hits >= 150)
  end)

  it("lets the old process finish its stream, and serve that connection once more", function()
    local event = Puppet.chunk('data: {"choices":[{"delta":{"content":"a"}}]}\n\n')
    local steps = { Puppet.STREAM_HEAD, event, Puppet.HOLD, event, Puppet.STREAM_END }
    local engine = rig:behind(steps, { "--takeover", path })
    local client = rig:open(Rig.chat("Hi", { stream = true }))
    local head = client:read_head()

    local old = replace()
    engine:set({ [Rig.CHAT] = { Puppet.reply({}) } })
    assert.equal(200, rig:post(Rig.chat("Hi")).status)
    assert.is_nil(old.process:poll())
    engine:release()
    assert.is_true(client:read_body(head).complete)
    local last = client:request("POST", Rig.CHAT, Rig.chat("Hi"))
    assert.same({ 200, "close" }, { last.status, last.headers.connection })
    client:close()
    assert.equal(0, old:wait())
  end)

  it("moves the port that engines send events to, while the old process still drains", function()
    local endpoint = "tcp://127.0.0.1:" .. process.free_port()
    local engine = rig:behind({ Puppet.HOLD }, { "--takeover", path, "--accept-events", endpoint })
    local client = rig:open(Rig.chat("Hi"))
    engine:await(Rig.CHAT)
    local sender = events.publisher({ connect = endpoint, topic = "kv@pod@other" })
    finally(function() sender:close() end)
    local first, second = events.prompt(), events.prompt()
    local function await_hit(prompt)
      process.wait_for(function()
        local body = { model_name = "other", token_ids = prompt.tokens }
        return next(rig.router:request("POST", "/query", body).json.instances or {})
      end, "a hit")
    end
    sender:await_subscriber():send(events.stored(first))
    await_hit(first)

    local old = replace("--accept-events", endpoint)
    sender:await_subscriber():send(events.stored(second))
    await_hit(second)
    await_hit(first)
    assert.is_nil(old.process:poll())
    client:close()
    assert.equal(0, old:wait())
  end)

  it("passes the state file on, while the old process still drains", function()
    local state = path .. ".state"
    local engine = rig:behind({ Puppet.HOLD }, { "--takeover", path, "--state", state })
    local client = rig:open(Rig.chat("Hi"))
    engine:await(Rig.CHAT)
    local sender = events.publisher()
    finally(function() sender:close() end)

    local old = replace("--state", state)
    rig.router:register({ instance_id = 7, endpoint = sender.endpoint })
    process.wait_for(function()
      return rig.router:metric("kvroute_snapshot_saves_total", 'result="ok"') > 0
    end, "a save")
    assert.is_nil(old.process:poll())
    client:close()
    assert.equal(0, old:wait())

    rig.router:kill()
    rig:serve({ "--state", state })
    assert.is_not_nil(rig.router:worker(7))
  end)

  it("does not count the old process among the 16 peers", function()
    rig:fleet(1, nil, { "--takeover", path })
    local flags, nobody = {}, "http://127.0.0.1:" .. reserve_port()
    for i = 1, 16 do
      flags[2 * i - 1], flags[2 * i] = "--peer", nobody
    end
    assert.equal(0, replace(unpack(flags)):wait())
  end)

  it("changes nothing if the new process dies before it is ready", function()
    rig:fleet(1, nil, { "--takeover", path })
    local taken = "127.0.0.1:" .. rig.engines[1].port
    local status, _, log =
      process.run({ process.binary("kvroute"), "serve", "--takeover", path, "--listen", taken })
    assert.equal(1, status, log)

    rig.router:wait_for_log("this one goes on")
    assert.equal(200, rig:post(Rig.chat("Hi")).status)
    assert.equal(0, replace():wait())
  end)

  it("leaves a file at its path alone", function()
    process.write_file(path, "precious")
    local status, _, log = process.run({
      process.binary("kvroute"), "serve", "--takeover", path, "--listen", "127.0.0.1:0",
    })

    assert.equal(1, status)
    assert.matches("a file is in the way", log)
    assert.equal("precious", process.read_file(path))
  end)
end)
