-- Engines that fail while /health passes, and event streams that bring nothing.

local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local events = require("tests.support.events")
local process = require("tests.support.process")

local CHAT = Rig.CHAT
local OK = { Puppet.reply({}) }

describe("a worker that looks healthy", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local PREFER_FIRST = "return { score = function(worker) return -worker.instance_id end }"

  --- Two engines, of which the policy prefers the first.
  local function pair(settings, config)
    local first, second = rig:engine(settings), rig:engine()
    first.spec, second.spec = ",instance_id=1", ",instance_id=2"
    rig:serve({ score = PREFER_FIRST, config = config })
    return first, second
  end

  local function served_by()
    local reply, engine = rig:post(Rig.chat("Hi"))
    assert.equal(200, reply.status)
    return engine
  end

  local function has_warning(engine, reason)
    for _, warning in ipairs(rig.router:listener(engine.url).warnings) do
      if warning.reason == reason then
        return true
      end
    end
    return false
  end

  it("rests after five errors, and says so", function()
    local bad, good = pair({ fail_status = 500 }, "{ outlier_rest_s = 300 }")
    for _ = 1, 12 do
      assert.equal(good, served_by())
    end
    assert.equal(5, bad:stats().failed)
    assert.equal(2, rig.router:route({ 1 }).instance_id)
    assert.equal("resting", rig.router:listener(bad.url).condition)
    assert.is_true(has_warning(bad, "resting"))
    assert.equal(1, rig.router:metric("kvroute_worker_rests_total", "failures"))
    assert.equal(1, rig.router:metric("kvroute_worker_resting", bad.url))
    rig.router:wait_for_log("rank 0 rests for 300 s after repeated failures")
  end)

  it("is probed back once it works", function()
    local bad = pair({ fail_status = 429 }, "{ outlier_failures = 2, outlier_rest_s = 0.1 }")
    process.wait_for(function()
      served_by()
      return rig.router:metric("kvroute_worker_rests_total", "overload") >= 2
    end, "a failed probe")
    bad:set({ fail_status = 0 })
    process.wait_for(function() return served_by() == bad end, "its return")
    assert.equal("healthy", rig.router:listener(bad.url).condition)
  end)

  it("rests when its clients keep giving up", function()
    local config = "{ outlier_failures = 2, outlier_hang_s = 1e-6, outlier_rest_s = 300 }"
    local _, good = pair({ hang = true }, config)
    for _ = 1, 2 do
      local client = rig:open(Rig.chat("Hi"))
      process.wait_for(function() return rig:load().active_requests == 1 end, "a try")
      client:close()
      rig:await_active(0)
    end
    assert.equal(good, served_by())
    assert.equal(1, rig.router:metric("kvroute_worker_rests_total", "hangs"))
  end)

  it("is tried while it rests, if no other is left", function()
    local bad, good = pair({ fail_status = 500 }, "{ outlier_failures = 1, outlier_rest_s = 300 }")
    served_by()
    bad:set({ fail_status = 0 })
    good:kill()
    rig:await_health(good, "down")
    assert.equal(bad, served_by())
  end)

  it("is tried though it fails its health check, if every one does", function()
    local engine = rig:behind(OK)
    engine:set({ ["/health"] = { Puppet.reply({}, 503) } })
    rig:await_health(engine, "down")
    assert.equal(engine, served_by())
  end)

  it("is guessed while nothing answers at its event endpoint", function()
    local publisher = events.publisher()
    publisher:close()
    local engine = rig:puppet()
    engine.spec = ",events=" .. publisher.endpoint
    rig:serve():wait_for_log("routing is guessed from text, as nothing answers at tcp://")
    assert.equal("guessed", rig.router:listener(engine.url).routing)

    publisher:open()
    finally(function() publisher:close() end)
    process.wait_for(function()
      return rig.router:listener(engine.url).routing == "exact"
    end, "the connection")
  end)

  it("loses its credit when new prompts bring no events, until they do", function()
    local publisher = events.publisher()
    finally(function() publisher:close() end)
    local engine = rig:puppet({ [CHAT] = OK })
    engine.spec = ",instance_id=1,events=" .. publisher.endpoint
    rig:serve()
    local prompt = events.prompt()
    rig.router:settle(1, publisher:await_subscriber():send(events.stored(prompt)))

    local sent = 0
    process.wait_for(function()
      sent = sent + 1
      rig:post(Rig.chat(Rig.words(sent, 200)))
      return has_warning(engine, "stalled")
    end, "the warning", 30)
    assert.equal("guessed", rig.router:listener(1).routing)
    process.wait_for(function() return not rig.router:query(prompt.tokens)["1"] end, "no credit")

    rig.router:settle(1, publisher:await_subscriber():send(events.stored(events.prompt())))
    assert.equal(8, rig.router:query(prompt.tokens)["1"].gpu)
    assert.equal("exact", rig.router:listener(1).routing)
    assert.is_false(has_warning(engine, "stalled"))
  end)

  it("delivers every batch of a burst of large ones", function()
    local publisher = events.publisher()
    finally(function() publisher:close() end)
    rig:serve():register({ instance_id = 1, endpoint = publisher.endpoint })
    publisher:await_subscriber()
    local large = publisher:lose(events.stored(events.prompt(), { padding = ("x"):rep(2 ^ 21) }))
    publisher:publish(large)
    for i = 1, 60 do
      if i % 3 == 0 then
        publisher:send(events.stored(events.prompt()))
      else
        publisher:send_payload(publisher.history[large])
      end
      if i % 23 == 0 then
        rig.router:settle(1, i)
      end
    end
    rig.router:settle(1, 60)
    assert.equal(61, rig.router:listener(1).batches.received)
  end)
end)
