-- "How many replicas do I need?": fitting the engine to a trace, and sweeping the fleet's size.

local process = require("tests.support.process")
local sim = require("tests.sim.sim")

describe("--target", function()
  local LOAD = "--chats 150 --turns 1 --message-tokens 8000 --start-gap-s 0.05 --policies default "

  it("names the smallest fleet that meets it, from any start", function()
    for _, start in ipairs({ "--workers 1", "--workers 32" }) do
      local results, smallest = sim.results(LOAD .. start .. " --target ttft_mean_s=0.5"), nil
      for i, result in ipairs(results) do
        assert.equal(result.ttft_mean_s <= 0.5, result.meets_target)
        smallest = result.smallest and i or smallest
      end
      assert.equal(results[smallest].workers - 1, results[smallest - 1].workers)
      assert.is_false(results[smallest - 1].meets_target)
    end
  end)

  it("plots the fleets against it, on the terminal and in the report", function()
    local path = process.temp_dir() .. "/report.html"
    local _, output = sim.run(LOAD .. "--target ttft_mean_s=0.5 --html", path)
    assert.matches("\ndefault on 4 +#+|#+", output)
    assert.matches("\ndefault needs %d+ workers: TTFT mean is", output)
    assert.matches("verdict'>default needs.*<line class='target'.*<circle", process.read_file(path))
  end)

  it("says when no fleet meets it", function()
    local _, output = sim.run("--chats 2 --workers 512 --target latency_mean_s=0.001")
    assert.matches("misses the target even with 1024 workers", output)
  end)
end)

describe("--fit", function()
  -- An engine that takes 1 ms for each new token of a prompt and 50 ms for each further output.
  -- Its lengths are estimates: each of the trace's tokens is really two.
  local function record(first_id)
    local lines = {}
    for i = 1, 40 do
      local blocks, output, ids = 1 + (i + first_id) % 5, 5 + 7 * i % 40, {}
      for block = 1, blocks do
        ids[block] = 10 * (first_id + i) + block
      end
      local ttft_ms = 20 + 128 * blocks
      lines[i] = ('{"timestamp":%d,"block_size":64,"hash_ids":[%s],"input_length":%d,'
        .. '"output_length":%d,"prompt_tokens":%d,"worker":"w%d","capacity_tokens":6400,'
        .. '"queue_ms":0,"ttft_ms":%d,"latency_ms":%d,"cached_tokens":0}\n'):format(5000 * i,
        table.concat(ids, ","), 64 * blocks, output, 128 * blocks, i % 2, ttft_ms,
        ttft_ms + 50 * (output - 1))
    end
    return sim.trace(unpack(lines))
  end

  it("predicts another run of the same engines, on their fleet", function()
    local result = sim.results("--policies default --fit", record(0), "--trace", record(101))[1]
    assert.equal(2, result.workers)
    assert.near(0.404, result.ttft_mean_s, 0.03)
    assert.near(0.404 + 0.05 * 23.5, result.latency_mean_s, 0.08)
  end)

  it("prints flags that give the same engine", function()
    local trace = record(0)
    local _, output = sim.run("--policies default --fit", trace)
    local flags = output:match("The engine is ([^\n]+)")
    assert.matches("--cache-tokens 6400", flags, 1, true)
    local result = sim.results(flags .. " --policies default --trace", trace)[1]
    local recorded_s = tonumber(output:match("recorded a mean latency of ([%d.]+)"))
    assert.near(recorded_s, result.latency_mean_s, 0.08)
  end)

  it("needs a trace with times", function()
    local errors = sim.refusal(1, "--fit", sim.trace(sim.line(0, { 1 })))
    assert.matches("a fit needs 10 requests .* the trace has 0", errors)
  end)
end)
