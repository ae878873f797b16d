local http = require("tests.support.http")
local process = require("tests.support.process")
local replicas = require("tests.support.replicas")
local socket = require("socket")

local cache, hit, settle = replicas.cache, replicas.hit, replicas.settle
local ready_router = replicas.ready_router
local FULL, FETCHES = replicas.PROMPT_TOKENS, "kvroute_snapshot_fetches_total"

describe("joining through a peer", function()
  after_each(replicas.stop_all)

  --- An engine that has forgotten its first batches, and a router that has not.
  local function warm_pair(settings, options)
    local engine = replicas.engine(settings or { replay_batches = 4 })
    local peer = ready_router({ "--worker", engine.url, unpack(options or {}) })
    replicas.warm(peer, engine, 10)
    return engine, peer
  end

  --- A port that accepts connections, and leaves the answers to the spec.
  local function fake_peer()
    local listener = assert(socket.bind("127.0.0.1", 0))
    listener:settimeout(20)
    finally(function() listener:close() end)
    return "http://127.0.0.1:" .. select(2, listener:getsockname()), listener
  end

  local function answer(listener, body, claimed_length)
    local client = assert(listener:accept())
    repeat until assert(client:receive("*l")) == ""
    client:send("HTTP/1.1 200 OK\r\nConnection: close\r\n")
    client:send(("Content-Length: %d\r\n\r\n%s"):format(claimed_length or #body, body))
    client:close()
  end

  it("knows at its first ready answer what a replica without one never learns", function()
    local engine, peer = warm_pair()

    assert.equal(0, hit(ready_router({ "--worker", engine.url }), 1))
    assert.equal(FULL, hit(ready_router({ "--worker", engine.url, "--peer", peer.url }), 1))
  end)

  it("adopts the peer's workers if it was given none, and follows their events", function()
    local engine, peer = warm_pair()
    local router = ready_router({ "--peer", peer.url })
    cache(engine, 11)
    settle(router, engine)

    assert.same({ FULL, FULL }, { hit(router, 1), hit(router, 11) })
  end)

  it("takes only the API's registrations if it has workers of its own", function()
    local engine, peer = warm_pair()
    local own, registered = replicas.engine(), replicas.engine()
    peer:register({ instance_id = 5, endpoint = registered.events[1] })
    local router = ready_router({ "--worker", own.url, "--peer", peer.url })

    assert.truthy(router:worker(5) and router:worker(own.url))
    assert.is_nil(router:worker(engine.url))
  end)

  it("needs no replay from an engine that is busy", function()
    local engine, peer = warm_pair({ replay = false })
    local router, number = replicas.router({ "--peer", peer.url }), 10
    process.wait_for(function()
      for _ = 1, 5 do
        number = number + 1
        cache(engine, number)
      end
      return replicas.is_ready(router)
    end)
    settle(router, engine)

    for each = 1, number do
      assert.equal(hit(peer, each), hit(router, each))
    end
    assert.equal(FULL, hit(router, 1))
  end)

  it("needs no replay from an idle engine either, which both were following", function()
    local engine, peer = warm_pair({ replay = false })
    local router = ready_router({ "--worker", engine.url, "--peer", peer.url })

    assert.equal(FULL, hit(router, 1))
  end)

  it("does not take a peer's word for what the peer has not proved", function()
    local path = process.temp_dir() .. "/state"
    local engine, peer = warm_pair({ replay = false }, { "--state", path })
    peer:stop()
    engine:restart()
    peer = ready_router({ "--worker", engine.url, "--state", path })
    local router = ready_router({ "--worker", engine.url, "--peer", peer.url })

    assert.same({ 0, 0 }, { hit(peer, 1), hit(router, 1) })
  end)

  it("sends its token, and is refused without the right one", function()
    local engine = replicas.engine({ replay_batches = 4 })
    local function start(token, ...)
      local env = { KVROUTE_TOKEN = token }
      return ready_router({ env = env, token = token, "--worker", engine.url, ... })
    end
    local peer = start("a-shared-token")
    replicas.warm(peer, engine, 10)

    assert.equal(401, http.request(peer.port, "GET", "/snapshot").status)
    assert.equal(FULL, hit(start("a-shared-token", "--peer", peer.url), 1))
    assert.matches("401; give both replicas", start("another-token", "--peer", peer.url):log())
  end)

  it("is alive but not ready while a peer hangs, then tries the next", function()
    local _, peer = warm_pair()
    local router = replicas.router({ "--peer", fake_peer(), "--peer", peer.url })
    assert.equal(200, router:request("GET", "/health").status)
    assert.equal(503, router:request("GET", "/ready").status)
    assert.equal(503, router:request("GET", "/snapshot").status)

    assert.equal(FULL, hit(replicas.await_ready(router), 1))
    assert.equal(1, router:metric(FETCHES, 'result="error"'))
  end)

  it("falls back on its state file when no peer answers", function()
    local path = process.temp_dir() .. "/state"
    local engine, peer = warm_pair(nil, { "--state", path })
    peer:stop()
    local router = ready_router({ "--worker", engine.url, "--peer", peer.url, "--state", path })

    assert.equal(FULL, hit(router, 1))
    assert.matches("starting without a peer's snapshot", router:log())
  end)

  it("starts when its only peer is itself", function()
    local engine, address = replicas.engine(), "127.0.0.1:" .. process.free_port()
    local router = ready_router({
      listen = address, "--worker", engine.url, "--peer", "http://" .. address,
    })

    assert.equal(1, router:metric(FETCHES, 'result="error"'))
  end)

  for title, claimed in pairs({ ["cut short"] = 1, ["damaged"] = 0 }) do
    it("takes nothing from a snapshot that is " .. title, function()
      local engine, peer = warm_pair()
      local snapshot = peer:request("GET", "/snapshot").body:sub(1, -2)
      local url, listener = fake_peer()
      local router = replicas.router({ "--worker", engine.url, "--peer", url })
      answer(listener, peer:request("GET", "/snapshot?ranks=false").body)
      answer(listener, snapshot, #snapshot + claimed)
      replicas.await_ready(router)
      cache(engine, 11)
      settle(router, engine)

      assert.same({ 0, FULL }, { hit(router, 1), hit(router, 11) })
      assert.equal(1, router:metric(FETCHES, 'result="error"'))
    end)
  end

  it("serves what --state reads", function()
    local engine, peer = warm_pair()
    local path = process.temp_dir({ state = peer:request("GET", "/snapshot").body }) .. "/state"

    assert.equal(FULL, hit(ready_router({ "--worker", engine.url, "--state", path }), 1))
  end)

  it("goes on serving snapshots after clients that left halfway", function()
    local _, peer = warm_pair()
    for _ = 1, 20 do
      local connection = http.connect(peer.port)
      connection:send("GET", "/snapshot")
      connection:close()
    end

    process.wait_for(function() return peer:request("GET", "/snapshot").status == 200 end)
    assert.equal(FULL, hit(ready_router({ "--peer", peer.url }), 1))
  end)
end)
