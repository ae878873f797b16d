-- A worker's options: its role, its shared store, and TLS.

local Daemon = require("tests.support.daemon")
local Rig = require("tests.proxy.rig")
local events = require("tests.support.events")
local process = require("tests.support.process")
local tls = require("tests.support.tls")

describe("a worker's role", function()
  it("changes on a reload, and its cache stays", function()
    local engine = events.publisher()
    local path = process.temp_dir() .. "/kvroute.lua"
    local function configure(fields)
      local worker = ('instance_id = 1, model = "m", events = %q'):format(engine.endpoint)
      process.write_file(path, ("return { workers = { { %s, %s } } }"):format(worker, fields))
    end
    configure("")
    local router = Daemon.start({ "--config", path })
    finally(function()
      engine:close()
      router:stop()
    end)
    local prompt = events.prompt()
    router:settle(1, engine:await_subscriber():send(events.stored(prompt)))

    for _, role in ipairs({ "prefill", "decode", "both" }) do
      configure(('role = %q, connector = "sglang", bootstrap_port = 9'):format(role))
      router:call("POST", "/reload", {})
      process.wait_for(function() return router:worker(1).role == role end, role)
      assert.equal(8, router:query(prompt.tokens)["1"].gpu)
    end
  end)
end)

describe("a shared store", function()
  it("credits every worker that names it, and no other", function()
    local router, engines = Daemon.start(), {}
    finally(function()
      for _, engine in ipairs(engines) do
        engine:close()
      end
      router:stop()
    end)
    for id, store in ipairs({ "east", "east", "west" }) do
      engines[id] = events.publisher()
      local endpoint = engines[id].endpoint
      router:register({ instance_id = id, endpoint = endpoint, store = store, store_tier = "cpu" })
      router:settle(id, engines[id]:await_subscriber():send(events.stored(events.prompt())))
    end
    local prompt = events.prompt()
    local copies = { events.stored(prompt), events.stored(prompt, { medium = "CPU" }) }
    router:settle(1, engines[1]:send(unpack(copies)))

    local hits = router:query(prompt.tokens)
    assert.same({ 0, 8 }, { hits["2"].gpu, hits["2"].cpu })
    assert.is_nil(hits["3"])
  end)
end)

describe("an https:// worker", function()
  -- The engine speaks TLS through another router's proxy.
  local rig, router = Rig.new(), nil
  local url

  before_each(function()
    rig:fleet(1, nil, { tls.flags("proxy") })
    url = "https://127.0.0.1:" .. rig.router.proxy_port
  end)

  after_each(function()
    router:stop()
    rig:stop()
  end)

  it("is served when its ca_file vouches for it", function()
    router = Daemon.start({ "--worker", url .. ",ca_file=" .. tls.files(), proxy = true })
    process.wait_for(function() return router:worker(url).health == "up" end, "its health")
    local reply = router:proxy("POST", Rig.CHAT, Rig.chat("Hi"))
    assert.same({ 200, url }, { reply.status, reply.headers["x-kvroute-worker"] })
  end)

  it("stays down, with the cause, when nobody does", function()
    router = Daemon.start({ "--worker", url .. ",ca_file=" .. tls.make(process.temp_dir()) })
    router:wait_for_log("is not ready %(the TLS handshake failed: [^\n]*certificate")
    assert.matches("TLS handshake failed", router:worker(url).warnings[1].message)
  end)

  it("is refused if its ca_file cannot be used", function()
    router = Daemon.start()
    for _, body in ipairs({
      { url = url, ca_file = process.temp_dir() .. "/none" },
      { url = rig.engines[1].url, ca_file = tls.files() },
    }) do
      local reply = router:request("POST", "/register", body)
      assert.equal(400, reply.status)
      assert.matches("^ca_file: ", reply.json.error)
    end
  end)
end)
