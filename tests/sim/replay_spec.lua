local sim = require("tests.sim.sim")

local line = sim.line

describe("a replay", function()
  local function replay(words, policy, ...)
    return sim.results(words .. " --policies", policy, "--trace", sim.trace(...))[1]
  end

  it("takes the time that the engine's settings give", function()
    local request = line(0, { 1, 2 }, 11)
    local ttft_s = 1e-3 + 1025 * (21e-6 + 512 * 0.8e-9)
    local latency_s = ttft_s + 10 * (7e-3 + 1029.5 * 43e-9)
    for _, slowdown in ipairs({ 1, 3 }) do
      local result = replay("--slowdown " .. slowdown, "default", request)
      assert.near(slowdown * ttft_s, result.ttft_mean_s, 1e-6)
      assert.near(slowdown * latency_s, result.latency_mean_s, 1e-6)
    end

    local words = "--step-ms 100 --step-tokens 500 --prefill-us 1000 --attention-ns 0"
    local result = replay(words .. " --context-ns 0 --request-ms 5", "default", request)
    assert.same({ 1.33, 2.39 }, { result.ttft_mean_s, result.latency_mean_s })
  end)

  it("brings requests closer together with --speedup", function()
    local function ttft_s(speedup)
      local words = "--workers 1 --speedup " .. speedup
      return replay(words, "default", line(0, { 1, 2 }), line(100, { 3, 4 })).ttft_p99_s
    end
    assert.near(2 * ttft_s(1) - 0.010, ttft_s(10), 1e-5)
  end)

  it("shows the router a cache's changes only after the event delay", function()
    local policy = sim.policy([[pick = function(workers, request)
      if request.time_s < 1 or workers[1].gpu_tokens == 512 then return workers[1] end
      return nil, "not announced"
    end]])
    local function refused(delay_ms)
      local words = "--event-delay-ms " .. delay_ms
      return replay(words, policy, line(0, { 1 }), line(2000, { 1 })).refused
    end
    assert.same({ 0, 0, 1 }, { refused(0), refused(1999), refused(2001) })
  end)

  it("shows the router the engines' load as of the last poll", function()
    local policy = sim.policy([[score = function(worker)
      return worker.engine_running == 0 and 1 or nil
    end]])
    local function refused(poll_ms)
      local words = "--workers 1 --poll-ms " .. poll_ms
      return replay(words, policy, line(0, { 1 }, 1000), line(900, { 2 })).refused
    end
    assert.same({ 1, 1, 0 }, { refused(0), refused(500), refused(1000) })
  end)

  it("serves from the host tier what the GPU evicted, and tells the router", function()
    local trace = { line(0, { 1, 2 }), line(5000, { 3, 4 }), line(10000, { 1, 2 }) }
    local small = "--workers 1 --cache-tokens 1536"
    local with_host = small .. " --host-tokens 4096"
    assert.equal(0, replay(small, "default", unpack(trace)).hit_rate)
    assert.near(1024 / 3075, replay(with_host, "default", unpack(trace)).hit_rate, 1e-6)

    local policy = sim.policy("score = function(w) return w.cpu_tokens ~= 1024 and 1 or nil end")
    assert.equal(1, replay(with_host, policy, unpack(trace)).refused)
  end)

  it("refuses what no worker could hold, without blaming the policy", function()
    local trace = sim.trace(line(0, { 1, 2, 3 }), line(0, { 4 }), line(900, { 4 }))
    local words = "--cache-tokens 1024 --policies default library:round-robin --trace"
    local _, output = sim.run(words, trace)
    assert.matches("\ndefault +%* 49.9%%[^\n]+1 refused %(too_long%)", output)
  end)

  it("has workers that differ in speed, memory and labels", function()
    local pools = "--pool count=2 slowdown=3,cache_tokens=9000,labels.zone=east"
    local policy = sim.policy([[score = function(worker)
      return worker.labels.zone == "east" and worker.capacity_tokens == 9000 and 1 or 0
    end]])
    local slow, usual = replay(pools, policy, line(0, { 1 })), replay("", policy, line(0, { 1 }))
    assert.equal(3, slow.workers)
    assert.near(3 * usual.latency_mean_s, slow.latency_mean_s, 1e-5)
  end)

  it("hides the output's length until a request has finished", function()
    local policy = sim.policy([[
      score = function(_, request) return request.max_tokens ~= 777 and 0 or nil end,
      finish = function(_, outcome) assert(outcome.output_tokens ~= 777, "seen") end]])
    local result = replay("", policy, line(0, { 1 }), line(5000, { 1 }, 777))
    assert.same({ 0, 1 }, { result.refused, result.policy_errors })
  end)

  it("survives a hook that never returns, and counts it", function()
    local policy = sim.policy([[score = function(_, request)
      while request.prompt_tokens == 1537 do end
      return 0
    end]])
    local result = replay("", policy, line(0, { 1, 2, 3 }))
    assert.same({ 1, 0 }, { result.policy_errors, result.refused })
  end)

  it("stays finite at the ends of its ranges", function()
    local words = "--speedup 0.001 --slowdown 1e6 --cache-tokens 2147483647 --event-delay-ms 1e9"
    local result = replay(words, "default", line(-9e12, { 1 }, 2 ^ 24), line(9e12, { 1 }))
    assert.is_true(result.served == 2 and result.latency_mean_s > 1e10)
  end)
end)

describe("generated chats", function()
  local FEW = "--chats 60 --policies default library:power-of-two"

  it("repeat exactly, whatever ran before, and differ with the seed", function()
    local first = sim.results(FEW)
    assert.same(first, sim.results(FEW))
    assert.same(first[2], sim.results("--chats 60 --policies library:power-of-two")[1])
    assert.not_same(first, sim.results("--seed 2 " .. FEW))
  end)

  it("share their system prompt, and their own earlier turns", function()
    local function hit_rate(words)
      return sim.results("--workers 1 --chats 200 --policies default " .. words)[1].hit_rate
    end
    assert.equal(0, hit_rate("--turns 1 --system-tokens 0"))
    assert.near(0.5, hit_rate("--turns 1 --systems 1 --system-tokens 1024"), 0.05)
    assert.is_true(hit_rate("--system-tokens 0 --cache-tokens 10000000") > 0.6)
  end)

  it("stop at the limit of a prompt's length", function()
    assert.matches("a chat grew past the limit", sim.refusal(1, "--system-tokens 20000000"))
  end)
end)

describe("the default policy", function()
  local RIVALS = " --policies default library:lmetric library:smg library:llm-d-blend"

  local function against_the_best(words)
    local results = sim.results(words .. RIVALS)
    return results[1].latency_mean_s / sim.least(results, "latency_mean_s", 2).latency_mean_s
  end

  it("beats its closest rivals when prompts differ in length", function()
    local words = "--chats 1000 --turns 1 --system-tokens 0 --message-tokens 12000"
    assert.is_true(against_the_best(words .. " --start-gap-s 0.08") < 0.95)
  end)

  it("keeps up with them on short chats with one system prompt", function()
    local words = "--chats 500 --systems 1 --system-tokens 1024 --message-tokens 100"
    assert.is_true(against_the_best(words .. " --start-gap-s 0.03 --turn-gap-s 5") < 1.02)
  end)
end)
