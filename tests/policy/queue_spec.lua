local Policy = require("kvroute.policy")
local support = require("tests.support.policy")
local testing = require("kvroute.testing")

local ONE_AT_A_TIME = "hold = function(worker) return worker.active_requests >= 1 end"
local PROMPT = testing.prompt(32)

describe("the queue", function()
  local log = support.capture_log(before_each, after_each)
  local fleet

  --- One worker, which is busy with a first request.
  local function busy(hooks)
    fleet = support.fleet({ ["queue.lua"] = "return { " .. (hooks or ONE_AT_A_TIME) .. " }" },
      { workers = 1 })
    fleet:submit(PROMPT, { session = "first" })
  end

  --- Names are a tenant's letter, a priority's digit and anything else.
  local function line_up(names, prompt)
    local requests = {}
    for name in names:gmatch("%S+") do
      requests[name] = fleet:submit(prompt or testing.prompt(32),
        { session = name, tenant = name:sub(1, 1), priority = tonumber(name:sub(2, 2)) })
    end
    return requests
  end

  --- Finishes each request as it is sent, and returns the names of all but the first.
  local function serve_all()
    local names = {}
    for i, request in ipairs(fleet.sent) do
      names[i] = request.session
      fleet:finish(request)
    end
    assert.equal(0, fleet.router:job_stats().held)
    return table.concat(names, " ", 2)
  end

  local function place(options, config)
    local job = assert(fleet.router:begin(config or {}))
    job:set_prompt({ model = "model", prompt = { tokens = PROMPT } })
    return job, assert(job:place(options))
  end

  it("goes by priority, then by the tenant that was served least, then by arrival", function()
    busy()
    line_up("a0x a0y a0z b0x b0y c5x c9x c5y")

    assert.equal("c9x c5x c5y a0x b0x a0y b0y a0z", serve_all())
  end)

  it("keeps turns between tenants when much room opens at once", function()
    busy("hold = function(worker) return worker.active_tokens > 1000 end")
    fleet:load(1, { active_requests = 1, active_tokens = 2000 })
    line_up("a0x a0y a0z b0x b0y b0z")

    fleet:load(1, {})

    assert.equal("a0x b0x a0y b0y a0z b0z", serve_all())
  end)

  it("goes by the policy's `order`, or by the default if that fails on any request", function()
    busy(ONE_AT_A_TIME .. [[, order = function(request)
      return request.session ~= "a0!" and request.priority end]])
    line_up("a5x a0x a9x")
    assert.equal("a0x a5x a9x", serve_all())

    fleet:submit(PROMPT)
    local first = fleet.sent[#fleet.sent]
    local requests = line_up("a5y a0!")
    first.job:close()

    assert.equal(requests.a5y.job, (fleet.router:release()))
    support.has("order must return a number", log[1])
  end)

  it("binds a request to whichever worker frees, or joins", function()
    busy()
    local requests = line_up("a0x a0y")

    fleet:add()
    assert.routes_to(2, requests.a0x)
    fleet:finish(requests.a0x)
    assert.routes_to(2, requests.a0y)
  end)

  it("sees blocks that were stored while a request waited", function()
    busy("hold = function(worker, request) return request.tenant and worker.gpu_tokens < 32 end")
    local request = line_up("a0x", PROMPT).a0x
    fleet:store(1, PROMPT, { tokens = 16 })
    fleet:advance(0.25)
    assert.holds(request)

    fleet:store(1, PROMPT)
    fleet:advance(0.25)

    assert.routes_to(1, request)
    assert.equal(0.5, request.job:info().waited_s)
  end)

  it("lets the last of many go, though all before it are held", function()
    busy([[hold = function(_, request)
      return request.tenant == "a" or (request.tenant == "b" and request.waited_s == 0) end]])
    line_up(("a9x "):rep(600))
    local last = line_up("b0x").b0x

    fleet:advance(0.25)

    assert.routes_to(1, last)
    assert.equal(600, fleet.router:job_stats().held)
  end)

  it("lets no newcomer take the room that was freed for those that wait", function()
    busy()
    local waiting = line_up("a0x").a0x
    fleet.sent[1].job:close()

    local _, decision = place(nil, { tenant = "a" })

    assert.is_true(decision.held)
    assert.equal(waiting.job, (fleet.router:release()))
    assert.is_nil(fleet.router:release())
  end)

  it("never sends a request whose client has left", function()
    busy()
    fleet:finish(line_up("a0x a0y a0z").a0y)

    assert.equal("a0x a0z", serve_all())
  end)

  it("outlives an edit, and empties if that drops `hold`", function()
    busy()
    local requests = line_up("a0x a0y")
    local edited = support.directory({ ["queue.lua"] = "return {" .. ONE_AT_A_TIME .. "}" })
    fleet.router:set_policy(assert(Policy.load(edited)))
    fleet:advance(1)
    assert.holds(requests.a0x)

    fleet.router:set_policy(assert(Policy.load()))
    fleet:advance(0)

    assert.routes_to(1, requests.a0x)
    assert.routes_to(1, requests.a0y)
  end)

  it("hands back a request that has no worker left", function()
    busy()
    local request = line_up("a0x").a0x

    fleet:worker(1):set_state("down")
    fleet:advance(0.25)

    assert.equal(503, request.status)
  end)

  it("holds neither a dry run nor a caller that cannot wait", function()
    busy()

    assert.truthy(select(2, place(nil, { dry_run = true })).chosen)
    assert.truthy(select(2, place({ no_hold = true })).reservation_id)
    assert.routes_to(1, fleet:route(PROMPT, { reserve = true }))
  end)

  it("when full, refuses the newest request of the lowest priority with 429", function()
    busy()
    fleet.router:set_queue_limits({ max_requests = 3 })

    local requests = line_up("a1x a1y a5x a1z a0x a9x")

    for _, name in ipairs({ "a1z", "a0x", "a1y" }) do
      assert.refuses("queue_full", requests[name])
      assert.same({ 429, 1 }, { requests[name].status, requests[name].retry_after_s })
    end
    assert.equal("a9x a5x a1x", serve_all())
    assert.equal(3, fleet.router:job_stats().shed)
    support.has("raise the queue's limits", log[1])
  end)

  it("counts bytes, and sheds nobody for a request that still would not fit", function()
    busy()
    fleet.router:set_queue_limits({ max_bytes = 100 })
    local older, newer = place({ held_bytes = 20 }), place({ held_bytes = 20 })
    place({ held_bytes = 50 }, { priority = 9 })

    assert.equal("queue_full", select(2, place({ held_bytes = 51 }, { priority = 5 })).refusal)
    assert.is_nil(fleet.router:release())
    assert.is_true(select(2, place({ held_bytes = 50 }, { priority = 5 })).held)

    assert.equal(newer, (fleet.router:release()))
    assert.equal(older, (fleet.router:release()))
    assert.equal(100, fleet.router:job_stats().held_bytes)
  end)

  it("refuses a request that has waited too long", function()
    busy()
    fleet.router:set_queue_limits({ max_wait_s = 10 })
    local early = line_up("a0x").a0x
    fleet:advance(5)
    local late = line_up("a0y").a0y

    fleet:advance(5)

    assert.refuses("queue_timeout", early)
    assert.same({ 429, 10 }, { early.status, early.retry_after_s })
    assert.holds(late)
  end)
end)
