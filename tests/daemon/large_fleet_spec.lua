local process = require("tests.support.process")
local scene = require("tests.support.scene")

local COUNT = 1000
local IN_TWO_MODELS = "worker.model = i > 900 and 'late' or 'm'"

local function ids_of(workers)
  local ids = {}
  for i, worker in ipairs(workers) do
    ids[i] = worker.instance_id
  end
  return ids
end

local function range(first, last)
  local numbers = {}
  for number = first, last do
    numbers[#numbers + 1] = number
  end
  return numbers
end

describe("a large fleet", function()
  after_each(scene.close)

  it("is listed in slices, whole and in order, with or without a filter", function()
    local router = scene.router({ "--config", scene.fleet_file(COUNT, IN_TWO_MODELS) })

    local reply = router:request("GET", "/workers")
    assert.equal("chunked", reply.headers["transfer-encoding"])
    assert.same(range(1, COUNT), ids_of(reply.json))
    assert.same(range(901, COUNT), ids_of(router:call("GET", "/workers?model_name=late")))
    assert.same({}, router:call("GET", "/workers?routing_group=none"))
    assert.equal("", router:request("HEAD", "/workers").body)
  end)

  it("has each family of metrics once, with a sample for each worker", function()
    local router = scene.router({ "--config", scene.fleet_file(COUNT), proxy = true })
    local samples, family = {}, nil

    for line in router:request("GET", "/metrics").body:gmatch("[^\n]+") do
      local name = line:match("^# TYPE (%S+)")
      if name then
        assert.is_nil(samples[name])
        family, samples[name] = name, 0
      elseif not line:find("^# HELP") then
        assert(line:find(family, 1, true) == 1, line)
        samples[family] = samples[family] + 1
      end
    end
    assert.same({ COUNT, COUNT }, { samples.kvroute_worker_up, samples.kvroute_worker_blocks })
  end)

  it("can change under a listing that waits for its reader, or lose that reader", function()
    local bulky =
      "worker.labels = { a = ('x'):rep(4000), b = ('y'):rep(4000), c = ('z'):rep(4000) }"
    local router = scene.router({ "--config", scene.fleet_file(COUNT, bulky) })
    local reader, quitter = scene.connection(router), scene.connection(router)
    reader:send("GET", "/workers?model_name=m")
    quitter:send("GET", "/workers")
    local head = reader:read_head()
    quitter:read_head()
    quitter:close()

    assert.same({}, router:call("GET", "/workers?model_name=x"))
    for _, id in ipairs({ 1, COUNT }) do
      router:call("POST", "/unregister", { instance_id = id })
    end
    assert.same(range(1, COUNT - 1), ids_of(reader:read_body(head).json))
    assert.equal(200, reader:request("GET", "/health").status)
  end)

  it("comes whole with a reload, and goes with the next", function()
    local path = scene.fleet_file(0)
    local router = scene.router({ "--config", path })

    assert(os.rename(scene.fleet_file(COUNT), path))
    router:call("POST", "/reload")
    assert.equal(COUNT, router:metric("kvroute_workers"))

    local source = "local all = {} for i = 1, 30 do all[i] = %q .. i end return { workers = all }"
    process.write_file(
      path,
      source:format("model=m,events=tcp://" .. scene.address() .. ",instance_id=")
    )
    router:call("POST", "/reload")
    assert.same(range(1, 30), ids_of(router:workers()))

    process.write_file(path, "return {}")
    process.wait_for(function() return router:metric("kvroute_workers") == 0 end, "the departures")
    assert.equal(0, router:metric("kvroute_worker_warnings"))
  end)

  it("keeps every candidate of its latest decisions, and the chosen one of the others", function()
    local router, choices = scene.router({ "--config", scene.fleet_file(COUNT) }), {}
    for i = 1, 40 do
      choices[i] = router:route({ i })
    end

    local first = router:call("GET", "/decisions/" .. choices[1].decision_id)
    assert.same({ COUNT, choices[1].instance_id }, { first.candidate_count, first.instance_id })
    assert.same({ choices[1].instance_id }, ids_of(first.candidates))
    assert.is_true(first.candidates[1].chosen)
    assert.equal(COUNT, #router:call("GET", "/decisions/" .. choices[9].decision_id).candidates)
  end)
end)
