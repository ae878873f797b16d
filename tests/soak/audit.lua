-- What the soak checks, while nothing else is going on.

local http = require("tests.support.http")
local process = require("tests.support.process")

local audit = {}

local function credit(router, engine, tokens, fields)
  return router:query(tokens, fields)[tostring(engine.id)] or { dp = {}, cpu = 0 }
end

-- A lost batch or a restart shows only when the next batch arrives. So once a brand-new prompt has
-- reached the index, the router has heard of all that came before it.
local function catch_up(router, engine, rank)
  local prompt, again_s = {}, 0
  process.wait_for(function()
    if process.now() > again_s then
      for i = 1, 64 do -- whole blocks, and a count that the soak's gate lets through
        prompt[i] = math.random(1e9)
      end
      engine:request("POST", "/v1/completions", { prompt = prompt, max_tokens = 1 },
        { ["x-data-parallel-rank"] = rank })
      again_s = process.now() + 0.5
    end
    return (credit(router, engine, prompt).dp[tostring(rank)] or 0) > 0
  end, function()
    return ("engine %d's events: %s"):format(engine.id, http.encode(router:worker(engine.id)))
  end)
end

local function each_rank(fleet, visit)
  for _, engine in ipairs(fleet.engines) do
    for rank = 0, #engine.events - 1 do
      visit(engine, rank)
    end
  end
end

local function compare(fleet, body, totals)
  local chat = http.decode(body)
  local answers = fleet.router:query(fleet.engines[1]:tokens(body), {
    lora_name = chat.model ~= "m" and chat.model or nil,
    cache_salt = chat.cache_salt,
  })
  each_rank(fleet, function(engine, rank)
    local answer = answers[tostring(engine.id)] or { dp = {}, cpu = 0 }
    local on_gpu, anywhere = engine:hit(body, rank)
    local gpu = answer.dp[tostring(rank)] or 0
    local total = #engine.events == 1 and answer.cpu or gpu
    if gpu > on_gpu or total > anywhere then
      error(("over-credit on engine %d, rank %d: %d and %d tokens, where it holds %d and %d")
        :format(engine.id, rank, gpu, total, on_gpu, anywhere))
    end
    totals.answers = totals.answers + 1
    totals.credited, totals.held = totals.credited + total, totals.held + anywhere
  end)
end

-- The requests are a sample. This catches a stale block that none of them would ask about.
local function count_blocks(router, engine, rank)
  local indexed, truth = router:listener(engine.id, rank).blocks, engine:stats().ranks[rank + 1]
  for _, tier in ipairs({ "gpu", "cpu" }) do
    if indexed[tier] > truth[tier .. "_blocks"] then
      error(("over-credit on engine %d, rank %d: %d %s blocks, where it holds %d")
        :format(engine.id, rank, indexed[tier], tier, truth[tier .. "_blocks"]))
    end
  end
end

--- Fails unless the router and the engines agree that nothing is in flight or in the queue.
function audit.idle(fleet)
  process.wait_for(function()
    for _, gauge in ipairs({ "kvroute_proxy_active_requests", "kvroute_model_queued_requests" }) do
      if fleet.router:metric(gauge) > 0 then
        return false
      end
    end
    for _, engine in ipairs(fleet.engines) do
      local worker = fleet.router:worker(engine.id)
      if engine:stats().running > 0 or not next(worker.listeners) then
        return false
      end
      for _, listener in pairs(worker.listeners) do
        local load = listener.load
        if load.active_requests + load.active_tokens + load.pending_prefill_tokens ~= 0 then
          return false
        end
      end
    end
    return true
  end, function()
    return "the load to reach zero: " .. fleet.router:request("GET", "/workers").body
  end)
end

--- Fails if the router credits any rank with more of these requests than it truly holds.
--- Adds to `answers`, and to the tokens `credited` and `held`, in `totals`.
function audit.credit(fleet, bodies, totals)
  each_rank(fleet, function(engine, rank)
    assert(engine:stats().corruptions == 0, "a decoder was given a handle that it must not use")
    engine:lose(0)
    catch_up(fleet.router, engine, rank)
    count_blocks(fleet.router, engine, rank)
  end)
  for _, body in pairs(bodies) do
    compare(fleet, body, totals)
  end
end

function audit.descriptors(router)
  local _, listing = process.run({ "ls", ("/proc/%d/fd"):format(router.pid) })
  return select(2, listing:gsub("\n", ""))
end

function audit.memory_kb(router)
  local status = process.read_file(("/proc/%d/status"):format(router.pid))
  return tonumber(status:match("VmRSS:%s*(%d+)"))
end

return audit
