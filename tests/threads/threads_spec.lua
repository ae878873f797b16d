local Load = require("tests.threads.load")
local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local process = require("tests.support.process")

local CHAT = Rig.CHAT
local EVENT = Puppet.chunk('data: {"choices":[{"delta":{"content":"a"}}]}\n\n')
local HELD_STREAM = { Puppet.STREAM_HEAD, EVENT, Puppet.HOLD, Puppet.STREAM_END }

describe("a proxy with I/O threads", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  --- How often each I/O thread has gone to sleep.
  local function sleeps()
    local script = 'cd /proc/$0/task && cat $(grep -l ^kvr-io */comm | sed s/comm/status/)'
    local _, status = process.run({ "sh", "-c", script, rig.router.pid })
    local counts = {}
    for count in status:gmatch("\nvoluntary_ctxt_switches:%s*(%d+)") do
      counts[#counts + 1] = tonumber(count)
    end
    return counts
  end

  it("schedules them as batch work if they outnumber the CPUs, but never the router", function()
    local cpu = process.read_file("/proc/self/status"):match("Cpus_allowed_list:%s*(%d+)")
    rig:engine()
    rig:serve({ "--io-threads", "2", prefix = { "taskset", "-c", cpu } })
    local script = "awk '$41 == 3 { print $2 }' /proc/$0/task/*/stat | sort"
    local _, batched = process.run({ "sh", "-c", script, rig.router.pid })
    assert.equal("(kvr-io-0)\n(kvr-io-1)\n", batched)
  end)

  it("starts none for one, or by default on one CPU", function()
    rig:fleet(1, nil, { "--io-threads", "1" })
    assert.same({}, sleeps())
    rig.router:stop()
    local cpu = process.read_file("/proc/self/status"):match("Cpus_allowed_list:%s*(%d+)")
    rig:serve({ prefix = { "taskset", "-c", cpu } })
    assert.equal(tonumber(os.getenv("KVROUTE_IO_THREADS")) or 1, math.max(#sleeps(), 1))
  end)

  it("serves many clients on all its threads, and routes them as one", function()
    rig:fleet(3, nil, { "--io-threads", "4", Load.flags() })
    local before = sleeps()
    local load = Load.start(rig, 6)
    Load.await_requests(rig.router, 300)

    local counts = load:stop()
    assert.same({ {}, 0 }, { counts.failures, counts.misses })
    assert.equal(4, #before)
    for i, count in ipairs(sleeps()) do
      assert.is_true(count > before[i] + 10)
    end
  end)

  it("holds all threads to one limit on connections", function()
    rig:behind(HELD_STREAM, { "--io-threads", "4", config = "{ max_connections = 5 }" })
    for _ = 1, 5 do
      assert.equal(200, rig:open(Rig.chat("Hi")):read_head().status)
    end

    local refused = rig:connect():read()
    assert.same({ 503, "1" }, { refused.status, refused.headers["retry-after"] })
  end)

  it("holds all threads to one limit on memory", function()
    local config = "{ max_body_mb = 2, max_buffered_mb = 8 }"
    local engine = rig:behind({ Puppet.HOLD }, { "--io-threads", "4", config = config })
    local body = Rig.chat("Hi", { padding = ("x"):rep(1900000) })
    local clients, refusals = {}, 0
    for i = 1, 8 do
      clients[i] = rig:connect()
      clients[i]:send("POST", CHAT, body)
    end
    process.wait_for(function()
      refusals = rig.router:metric("kvroute_http_refusals_total", "out_of_memory")
      return refusals + rig.router:metric("kvroute_proxy_active_requests") == 8
    end, "every request to be refused or sent")

    assert.is_true(refusals >= 4)
    engine:set({ [CHAT] = { Puppet.reply({}) } })
    for _, client in ipairs(clients) do
      client:close()
    end
    process.wait_for(function() return rig:post(body).status == 200 end, "the memory to return")
  end)

  it("ends every request once, whenever its client leaves or its try is stopped", function()
    -- The first token comes just as its deadline does, so reports and commands cross.
    rig:fleet(3, { token_ms = 4 }, { "--io-threads", "3", "--first-output-timeout", "0.004" })
    math.randomseed(1)
    for round = 1, 25 do
      local clients = {}
      for i = 1, 8 do
        clients[i] = rig:open(Rig.chat(Rig.words(round .. "r" .. i, 20), { stream = i % 2 == 0 }))
      end
      for _, client in ipairs(clients) do
        if math.random() < 0.5 then
          client:read()
        end
        client:close()
      end
    end

    rig:await_active(0)
    assert.same({ active_requests = 0, active_tokens = 0, pending_prefill_tokens = 0 }, rig:load())
  end)

  it("exits cleanly with streams open on every thread", function()
    rig:behind(HELD_STREAM, { "--io-threads", "4", "--shutdown-timeout", "0.1" })
    local clients, heads = {}, {}
    for i = 1, 8 do
      clients[i] = rig:open(Rig.chat("Hi"))
      heads[i] = clients[i]:read_head()
    end

    rig.router:stop()
    for i, client in ipairs(clients) do
      assert.is_false(client:read_body(heads[i]).complete)
    end
  end)
end)
