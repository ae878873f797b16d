-- Holds docs/cookbook.md to examples/policies, and runs each recipe as an operator would.

local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local openai = require("tests.support.openai")
local process = require("tests.support.process")

local RECIPES = "examples/policies/"
local PYTHON = openai.PYTHON

describe("the cookbook", function()
  it("shows every recipe as it is, less its annotations, and each passes `check`", function()
    local shown = {}
    for path, text in process.read_file("docs/cookbook.md"):gmatch("```lua\n%-%- (%S+)\n(.-)```") do
      shown[path] = text
    end
    local files = {}
    local _, listing =
      process.run({ "find", RECIPES, "-name", "*.lua", "!", "-name", "*_spec.lua" })
    for path in listing:gmatch(RECIPES .. "(%S+)") do
      files[path] = process.read_file(RECIPES .. path):gsub("%-%-%-@[^\n]*\n", "")
      local status, _, log = process.run({ process.binary("kvroute"), "check", RECIPES .. path })
      assert.same({ 0, "" }, { status, log })
    end

    assert.truthy(shown["rate-limit/request.lua"])
    assert.same(files, shown)
  end)
end)

describe("through OpenAI's client, the recipe", function()
  if not openai.installed() then
    pending(openai.MISSING)
    return
  end
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local function engine(spec, settings)
    local started = rig:engine(settings)
    started.spec = spec
    return started
  end

  --- A tenant's key is its name.
  local function serve(recipe)
    local directory = process.temp_dir({ keys = "none nobody\ntrial trial\nsearch search\n" })
    rig:serve({ "--policies", RECIPES .. recipe, "--keys", directory .. "/keys" })
  end

  --- Returns a function that waits for the replies, and lists one field of each.
  local function begin(calls, manner)
    local file = process.temp_dir({ calls = http.encode(calls) }) .. "/calls"
    local url = "http://127.0.0.1:" .. rig.router.proxy_port
    local child =
      process.spawn({ PYTHON, "tests/policy/cookbook_client.py", url, manner or "in_turn", file })
    return function(field)
      assert.equal(0, child:wait(120), child:log())
      local values = {}
      for i, reply in ipairs(http.decode(child:stdout())) do
        values[i] = reply[field] ~= http.null and reply[field] or false
      end
      return values
    end
  end

  local function await(metric, value)
    process.wait_for(function() return rig.router:metric(metric) == value end,
      ("%s to be %d"):format(metric, value), 120)
  end

  --- Requests that stay in flight while their engine is paused.
  local function occupy(count, key)
    local connections = {}
    for i = 1, count do
      connections[i] = rig:open(Rig.chat("Wait " .. i, { stream = true }), nil,
        { authorization = "Bearer " .. (key or "none") })
    end
    await("kvroute_worker_active_requests", count)
    return connections
  end

  it("rate-limit refuses a trial's fourth request", function()
    engine()
    serve("rate-limit")
    local trial = { key = "trial" }

    local replies = begin({ trial, trial, trial, trial, { key = "search" } }, "at_once")

    local statuses = replies("status")
    assert.equal(200, table.remove(statuses))
    for i, status in ipairs(statuses) do
      assert.equal(status == 429 and "RateLimitError", replies("error")[i])
      assert.equal(status == 429, tonumber(replies("retry_after")[i] or 0) >= 1)
    end
    table.sort(statuses)
    assert.same({ 200, 200, 200, 429 }, statuses)
  end)

  it("fair-shares gives the first free place to the tenant that has had none", function()
    local paused = engine(nil, { paused = true })
    serve("fair-shares")
    local flood = occupy(8, "trial")
    local greedy = begin({ { key = "trial" } })
    await("kvroute_model_queued_requests", 1)
    local modest = begin({ { key = "search", extra_headers = { ["x-request-id"] = "modest" } } })
    await("kvroute_model_queued_requests", 2)

    flood[1]:close()

    await("kvroute_model_queued_requests", 1)
    assert.equal(paused.url, rig.router:call("GET", "/decisions/modest").worker)
    paused:set({ paused = false })
    assert.same({ { 200 }, { 200 } }, { greedy("status"), modest("status") })
  end)

  it("interactive-first holds flex work alone", function()
    local paused = engine(nil, { paused = true })
    serve("interactive-first")
    occupy(4)

    local replies = begin({ { service_tier = "flex" }, { text = "Now" } }, "at_once")

    await("kvroute_model_queued_requests", 1)
    await("kvroute_worker_active_requests", 5)
    paused:set({ paused = false })
    assert.same({ 200, 200 }, replies("status"))
  end)

  it("shedding refuses what a full fleet cannot take", function()
    engine(nil, { paused = true })
    serve("shedding")
    occupy(8)

    local replies = begin({ { text = "One more" } })

    assert.same({ { "RateLimitError" }, { "4" } }, { replies("error"), replies("retry_after") })
  end)

  it("canary keeps a few users on the canary", function()
    engine()
    local canary = engine(",labels.track=canary")
    serve("canary")
    local calls = {}
    for i = 1, 80 do
      calls[i] = { user = "user " .. i % 40, text = "Question " .. i }
    end

    local workers = begin(calls)("worker")

    local users = 0
    for i = 1, 40 do
      assert.equal(workers[i], workers[i + 40])
      users = users + (workers[i] == canary.url and 1 or 0)
    end
    assert.is_true(users >= 1 and users <= 10, users .. " users")
  end)

  it("aliases falls back when the first model is down", function()
    local large = engine(nil, { model = "llama-70b" })
    engine(nil, { model = "llama-8b" })
    serve("aliases")
    assert.same({ "llama-70b" }, begin({ { model = "gpt-4o" } })("model"))

    large:kill()
    rig:await_health(large, "down")

    assert.same({ "llama-8b" }, begin({ { model = "gpt-4o" } })("model"))
  end)

  it("tenant-salts lets only the same tenant hit the engine's cache", function()
    engine()
    serve("tenant-salts")
    local text = Rig.words("secret", 200)

    local cached = begin({ { key = "trial", text = text }, { key = "search", text = text },
      { key = "trial", text = text } })("cached_tokens")

    assert.same({ 0, 0, true }, { cached[1], cached[2], cached[3] >= 192 })
  end)

  it("loaded-adapters sends an adapter's requests to its holder", function()
    engine()
    local holder = engine(nil, { adapters = { "sql" } })
    serve("loaded-adapters")

    local workers = begin({ { model = "sql" }, { model = "sql", text = "Other" } })("worker")

    assert.same({ holder.url, holder.url }, workers)
  end)

  it("long-prompts divides requests by length", function()
    local short, long = engine(), engine(",labels.pool=long", { max_model_len = 32768 })
    serve("long-prompts")

    local workers = begin({ { text = Rig.words("a", 9000) }, { text = Rig.words("a", 500) } })

    assert.same({ long.url, short.url }, workers("worker"))
  end)

  -- The simulated engine reports no preemptions, so a series that it has stands in for them.
  it("engine-metric leaves an engine whose series has risen, despite its cache", function()
    local SERIES, text = "vllm:num_requests_running", Rig.words("topic", 3000)
    local recipe = process.read_file(RECIPES .. "engine-metric/score.lua")
    engine()
    engine()
    rig:serve({ "--engine-metric", SERIES,
      score = recipe:gsub("vllm:num_preemptions_total", SERIES):gsub("AVOID_S = 10", "%0000") })
    local function choice()
      return rig.router:route(rig.engines[1]:tokens(Rig.chat(text)))
    end
    local _, holder = rig:post(Rig.chat(text))
    rig:settle()
    assert.equal(holder.url, choice().url)

    holder:set({ paused = true })
    process.wait_for(function() -- until the policy has seen two readings, the second higher
      local caller = assert(http.connect(holder.port))
      table.insert(rig.connections, caller)
      assert(caller:send("POST", Rig.CHAT, Rig.chat("Hi", { stream = true })))
      return choice().url ~= holder.url
    end, "the holder to be avoided", 60)

    local workers = begin({ { text = text } })("worker")
    assert.is_string(workers[1])
    assert.not_equal(holder.url, workers[1])
  end)

  it("zone-pairs prefills in the decoder's zone", function()
    engine(",role=decode,labels.zone=east", { nixl = true })
    engine(",role=prefill,labels.zone=west", { nixl = true })
    local near = engine(",role=prefill,labels.zone=east", { nixl = true })
    serve("zone-pairs")
    local calls = {}
    for i = 1, 6 do
      calls[i] = { text = Rig.words("topic" .. i, 3000) }
    end

    local url = near.url
    assert.same({ url, url, url, url, url, url }, begin(calls)("prefill_worker"))
  end)
end)
