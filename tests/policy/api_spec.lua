local Policy = require("kvroute.policy")
local Router = require("kvroute.router")
local support = require("tests.support.policy")

--- A fleet of one, whose score runs `code` on real requests and not on the samples.
local function running(code, options)
  options = options or {}
  options.workers = 1
  local text = "return { score = function(worker, request) if request.model == 'model' and "
    .. "request.prompt_tokens ~= 1024 then " .. code .. " end return 0 end }"
  return support.fleet({ ["score.lua"] = text }, options)
end

local function result(fleet, prompt, options)
  return fleet:route(prompt or { 1 }, options).chosen.score
end

describe("a policy", function()
  local log = support.capture_log(before_each, after_each)

  it("has no way to the system, and no other globals", function()
    for name in ("os io ffi debug jit package load loadstring dofile getfenv"):gmatch("%S+") do
      assert.equal(1, result(running(("return %s == nil and 1 or 2"):format(name))), name)
      support.raises("policies cannot use", function()
        result(running(("require(%q)"):format(name)))
      end)
    end
    for code, message in pairs({
      ["os.exit(1)"] = "kvroute.now() for the time",
      ["total = 1"] = "'total' would be a global",
      ["type = 1"] = "'type' would be a global",
      ["_G.total = 1"] = "'total' would be a global",
      ["setmetatable(_G, nil)"] = "cannot change a protected metatable",
      ["return tonumbr('1')"] = "'tonumbr' is not defined; did you mean 'tonumber'?",
      ["kvroute.hsah(1)"] = "kvroute has no 'hsah'; did you mean 'hash'?",
      ["worker.active_requests = 0"] = "cannot set worker.active_requests: it is read-only",
      ["request.model = 'x'"] = "cannot set request.model",
    }) do
      support.raises(message, function() result(running(code)) end)
    end
  end)

  it("cannot spoil the default by changing the standard library", function()
    local fleet = running("math.max, math.min = nil, nil error('now')")

    local decision = fleet.router:route({ model = "model", prompt = { tokens = { 1 } } })

    assert.is_true(decision.chosen.score < 0)
    assert.equal(1, fleet.router:policy_info().errors.score)
  end)

  it("cannot read a request after its call", function()
    local fleet = support.fleet({
      ["kept.lua"] = "return {}",
      ["score.lua"] = "return { pick = function(_, r) require('kept').request = r end }",
      ["gate.lua"] = [[return { gate = function(event)
        return event.locality ~= "read" or require("kept").request.prompt_tokens > 0 end }]],
    })
    fleet:route({ 1 })

    support.raises("gate.lua:2: this request was lent to an earlier call", function()
      fleet:evict(1, require("kvroute.testing").prompt(16), { locality = "read" })
    end)
  end)

  it("logs ten lines in ten seconds, and then says how many it held back", function()
    local fleet = running("kvroute.log('%d%% of %s', request.prompt_tokens, worker)")

    fleet:spread({ 1, 2 }, 25)
    assert.equal(10, #log)
    assert.equal("policy: 2% of worker 1/0", log[1])

    fleet:advance(10)
    fleet:route({ 1 })
    assert.equal("policy: 1% of worker 1/0 (and 15 more like it)", log[11])
  end)

  it("logs what it prints, and a lone message as it is", function()
    result(running("print('a', 1, nil) kvroute.log('100%s')"))

    assert.same({ "policy: a 1 nil", "policy: 100%s" }, log)
  end)

  it("counts up under 64 names, and the rest under one more", function()
    local fleet = running("for i = 1, 70 do kvroute.count('n' .. i, i / 2) end kvroute.count('n1')")

    fleet:spread({ 1 }, 2)

    local counters = fleet:counters()
    assert.same({ 3, 64 }, { counters.n1, counters.n64 })
    assert.equal(65 + 66 + 67 + 68 + 69 + 70, counters.other)
    assert.is_nil(counters.n65)
    for _, amount in ipairs({ "-1", "0/0", "1/0", "'1'" }) do
      support.raises("a counter only goes up", function()
        result(running(("kvroute.count('n', %s)"):format(amount)))
      end)
    end
    support.raises("a counter's name", function() result(running("kvroute.count('a\\n')")) end)
  end)

  it("draws the same random numbers from the same seed", function()
    local function draws(seed)
      local fleet = running("return math.random()", { seed = seed })
      return { result(fleet), result(fleet) }
    end

    assert.same(draws(7), draws(7))
    assert.not_same(draws(7), draws(8))
    assert.not_equal(draws(7)[1], draws(7)[2])
  end)

  it("hashes alike under any seed of its own, and evenly", function()
    local function hash(arguments, seed)
      return result(running("return kvroute.hash(" .. arguments .. ")", { seed = seed }))
    end
    assert.equal(hash("'chat'", 1), hash("'chat'", 2))
    assert.equal(hash("0"), hash("-0"))
    assert.not_equal(hash("'chat'"), hash("'chat', 1"))
    assert.not_equal(hash("1"), hash("'1'"))
    assert.equal(0, hash("'chat'") % 1)
    -- Replicas of two releases must agree, and this is XXH3's digest of no bytes, less 16 bits.
    assert.equal(0x2d06800538d3, hash("''"))

    local fleet = running("for i = 1, 3000 do kvroute.count(kvroute.hash('s' .. i) % 3 .. '') end")
    fleet:route({ 1 })
    for bucket = 0, 2 do
      assert.near(1000, fleet:counters()[tostring(bucket)], 100)
    end
  end)

  it("hashes the start of a prompt, with its adapter and salt", function()
    local fleet = running("return request:prefix_hash(3)")
    local hash = result(fleet, { 1, 2, 3, 4 })

    assert.equal(hash, result(fleet, { 1, 2, 3, 5 }))
    assert.not_equal(hash, result(fleet, { 1, 2, 4, 4 }))
    assert.not_equal(hash, result(fleet, { 1, 2 }))
    assert.not_equal(hash, result(fleet, { 1, 2, 3, 4 }, { cache_salt = "s" }))
    assert.not_equal(hash, result(fleet, { 1, 2, 3, 4 }, { lora_name = "s" }))

    local function of_text(text)
      return fleet.router:route({ model = "model", texts = { "Be brief. ", text } }).chosen.score
    end
    assert.equal(of_text("Hello"), of_text("Help"))
    assert.not_equal(of_text("Hello"), of_text("Bye"))
  end)

  it("finds a header by any case", function()
    local fleet = running("return tonumber(request.headers['X-BOOST']) or -1")

    assert.equal(5, result(fleet, { 1 }, { headers = { ["x-Boost"] = "5" } }))
    assert.equal(-1, result(fleet))
  end)

  it("counts time from its load, whatever the router's clock says", function()
    local router = Router.new()
    router:add_worker({ instance_id = 1, model = "m" })
    router:tick(5000)
    router:set_policy(assert(Policy.load(support.directory({
      ["score.lua"] = [[local loaded_s = kvroute.now()
        return { score = function() return kvroute.now() - loaded_s end }]],
    }))))

    router:tick(5003)

    assert.equal(3, router:route({ model = "m" }).chosen.score)
  end)

  it("finds the best of some workers, with ties drawn evenly", function()
    local fleet = support.fleet({
      ["score.lua"] = [[return {
        score = function(worker) return math.min(worker.instance_id, 2) end,
        pick = function(workers) return kvroute.best({ unpack(workers, 1, 3) }) end }]],
    }, { workers = 4 })

    local counts = fleet:spread({ 1 }, 400)

    assert.same({ 0, 0 }, { counts[1], counts[4] })
    assert.near(200, counts[2], 40)
  end)
end)
