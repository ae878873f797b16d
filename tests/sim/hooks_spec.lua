-- The simulator runs the production queue and every hook.

local http = require("tests.support.http")
local process = require("tests.support.process")
local sim = require("tests.sim.sim")

local function line(timestamp, id, fields)
  local request = { timestamp = timestamp, input_length = 513, output_length = 101 }
  request.hash_ids = { id }
  for name, value in pairs(fields or {}) do
    request[name] = value
  end
  return http.encode(request) .. "\n"
end

local function replay(words, files, ...)
  local directory = process.temp_dir(files)
  local result = sim.results(words .. " --policies", directory, "--trace", sim.trace(...))[1]
  assert.equal(0, result.policy_errors)
  return result
end

describe("a simulated policy", function()
  it("holds requests in the queue, which goes by priority", function()
    local result = replay("--workers 1",
      { ["queue.lua"] = "return { hold = function(w) return w.active_requests > 0 end }" },
      line(0, 1), line(1, 2, { tenant = "batch" }), line(2, 3, { tenant = "chat", priority = 1 }))

    assert.near(2 / 3, result.held_share, 1e-6)
    local one_s = result.latency_mean_s / 2
    assert.near(2 * one_s, result.tenants.chat.latency_mean_s, 0.01)
    assert.near(3 * one_s, result.tenants.batch.latency_mean_s, 0.01)
  end)

  it("sees time pass for a held request on an idle fleet, up to the queue's limit", function()
    local hold = "return { hold = function(_, r) return r.waited_s < (r:field('wait') or 0) end }"
    local result = replay("", { ["queue.lua"] = hold },
      line(0, 1, { body = { wait = 10 } }), line(0, 2, { body = { wait = 1e6 } }))

    assert.near(10, result.ttft_mean_s, 0.3)
    assert.same({ { queue_timeout = 1 }, 0.5 }, { result.refusals, result.refused_share })
  end)

  it("refuses by header, body and token bucket, with the reasons counted", function()
    local result = replay("", { ["request.lua"] = [[return { accept = function(request)
        if request.headers["x-blocked"] then return nil, "blocked" end
        if request:field("metadata.tier") == "free" and not kvroute.take("free", 1, 0.1, 1) then
          return nil, "over_quota"
        end
      end }]] },
      line(0, 1, { headers = { ["X-Blocked"] = "1" } }),
      line(1000, 1, { body = { metadata = { tier = "free" } } }),
      line(2000, 1, { body = { metadata = { tier = "free" } } }),
      line(20000, 1, { body = { metadata = { tier = "free" } } }))

    assert.same({ blocked = 1, over_quota = 1 }, result.refusals)
  end)

  it("gets start, finish and done once for each request", function()
    local result = replay("", {
      ["counts.lua"] = "return { open = 0 }",
      ["score.lua"] = [[local counts = require("counts")
        return { start = function() counts.open = counts.open + 2 end,
          finish = function() counts.open = counts.open - 1 end }]],
      ["request.lua"] = [[local counts = require("counts")
        return { done = function() counts.open = counts.open - 1 end,
          accept = function(request)
            if request.tenant == "probe" and counts.open ~= 0 then return nil, "open" end
          end }]],
    }, line(0, 1), line(100, 2, { tenant = "probe" }), line(9000, 3, { tenant = "probe" }))

    assert.same({ 2, { open = 1 } }, { result.served, result.refusals })
  end)

  it("can read its own prompt in every hook, held or not", function()
    local result = replay("--workers 1", {
      ["queue.lua"] = [[return { hold = function(_, request)
        request.state.hash = request:prefix_hash(512)
        return request.waited_s < request.priority
      end }]],
      ["score.lua"] = [[return { start = function(_, request)
        assert(request.state.hash == nil or request.state.hash == request:prefix_hash(512))
      end }]],
    }, line(0, 1, { priority = 1 }), line(1, 2), line(2, 3, { priority = 2 }))

    assert.equal(3, result.served)
  end)

  it("maps aliases to pools of models, and keeps salts and adapters apart", function()
    local files = { ["request.lua"] = [[return { accept = function(request)
      request.model = request.model == "alias" and "b" or request.model
      request.cache_salt = request.tenant
    end }]] }
    local function hits(first, second)
      local result = replay("--pool model=a model=b", files,
        line(0, 1, first), line(9000, 1, second))
      return result.refusals.unknown_model and "unknown" or result.hit_rate > 0
    end

    assert.is_true(hits({ model = "b", tenant = "x" }, { model = "alias", tenant = "x" }))
    assert.is_false(hits({ model = "a" }, { model = "alias" }))
    assert.is_false(hits({ tenant = "x" }, { tenant = "y" }))
    assert.is_false(hits({ adapter = "x" }, {}))
    assert.equal("unknown", hits({}, { model = "c" }))
  end)
end)

describe("a simulated pair", function()
  local ALWAYS = { ["score.lua"] = "return { split = function() return true end }" }
  local PAIR = "--workers 2 --prefill-workers 1 --token-kib 1000 --link-gb-per-s 1.024"

  it("pays for the transfer of what the decoder lacks, and for its first step", function()
    local alone = replay("--workers 1", ALWAYS, line(0, 1))
    local cold = replay(PAIR, ALWAYS, line(0, 1))
    assert.near(alone.ttft_mean_s + 0.005 + 513e-3 + 0.007, cold.ttft_mean_s, 1e-4)
    assert.equal(1, cold.split_share)

    local twice = replay(PAIR, ALWAYS, line(0, 1), line(9000, 1))
    assert.near(0.007 + 0.005 + 1e-3 + 0.007, twice.ttft_p50_s, 1e-4)
  end)

  it("prefills on the decoder when split says so", function()
    local never = { ["score.lua"] = "return { split = function() return false end }" }
    local result = replay(PAIR, never, line(0, 1))
    assert.equal(0, result.split_share)
    assert.equal(replay("--workers 1", never, line(0, 1)).ttft_mean_s, result.ttft_mean_s)
  end)

  it("serves everything when both sides are short of memory, at each ratio", function()
    local words = "--chats 60 --turns 2 --cache-tokens 30000 --start-gap-s 0.01 --workers 4"
    local results = sim.results(words .. " --prefill-workers 0 1 3")
    for i, count in ipairs({ 0, 1, 3 }) do
      assert.same({ count, results[1].served }, { results[i].prefill_workers, results[i].served })
    end
    assert.is_true(results[2].tpot_p99_s < results[1].tpot_p99_s)
  end)
end)
