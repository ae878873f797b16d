-- Snapshots that take many turns of the loop to write and to read.

local http = require("tests.support.http")
local process = require("tests.support.process")
local replicas = require("tests.support.replicas")

local TOKENS, RESIDENT = 4096, 24 -- with blocks of one token, about 100,000 blocks

describe("a large snapshot", function()
  local engine, path, sent

  local function completion(number)
    return { model = "m", prompt = replicas.prompt(number, TOKENS), max_tokens = 1 }
  end

  --- Once the cache is full, each prompt evicts the oldest.
  local function churn(count)
    for _ = 1, count do
      sent = sent + 1
      assert.equal(200, engine:request("POST", "/v1/completions", completion(sent)).status)
    end
  end

  local function start(...)
    return replicas.router({ "--worker", engine.url, ... })
  end

  local function start_warm(...)
    local router = replicas.await_ready(start(...))
    engine:await_subscribers()
    for _ = 1, RESIDENT + 8 do
      churn(1)
      replicas.settle(router, engine)
    end
    return router
  end

  local function assert_exact(router)
    replicas.settle(replicas.await_ready(router), engine)
    assert.equal(1, router:metric("kvroute_snapshot_ranks_total", 'outcome="kept"'))
    for number = sent - RESIDENT - 2, sent do
      local _, answer = next(router:query(completion(number).prompt))
      assert.equal(engine:hit(completion(number)), answer and answer.gpu or 0)
    end
  end

  before_each(function()
    engine = replicas.engine({ block_size = 1, blocks = TOKENS * RESIDENT, replay_batches = 24 })
    path, sent = process.temp_dir() .. "/state", 0
  end)
  after_each(replicas.stop_all)

  it("is exact though blocks came and went during each save, and the process was killed", function()
    local options = { "--state", path, "--state-interval", "0.001" }
    local router = start_warm(unpack(options))
    for _ = 1, 3 do
      replicas.await_save(router)
      churn(4)
      router:kill()
      router = start(unpack(options))
      assert_exact(router)
    end
  end)

  it("is exact when a peer takes it during such changes", function()
    local router = start("--peer", start_warm().url)
    churn(6)

    assert_exact(router)
  end)

  it("waits for a slow client, and is whole though the worker left meanwhile", function()
    local router = start_warm()
    local connection = assert(http.connect(router.port))
    finally(function() connection:close() end)
    connection:send("GET", "/snapshot")
    local reply = connection:read_head()
    local first = connection:read_chunk() .. connection:read_chunk()
    router:call("POST", "/unregister", {
      instance_id = router:worker(engine.url).instance_id, model_name = "m",
    })
    process.write_file(path, first .. connection:read_body(reply).body)

    assert_exact(start("--state", path))
  end)

  it("survives a shutdown that comes while it is being restored", function()
    start_warm("--state", path):stop()
    for _ = 1, 3 do
      start("--state", path):stop()
    end

    assert_exact(start("--state", path))
  end)
end)
