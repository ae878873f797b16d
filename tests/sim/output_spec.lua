local process = require("tests.support.process")
local sim = require("tests.sim.sim")

local REFUSING = 'pick = function(w, r) if r.prompt_tokens ~= 513 then return w[1] end '
  .. 'return nil, "no" end'

describe("kvroute sim", function()
  local trace

  setup(function()
    trace = sim.trace(sim.line(0, { 1 }), sim.line(1000, { 1, 2 }), sim.line(2000, { 1, 2 }))
  end)

  local function count(text, pattern)
    return select(2, text:gsub(pattern, ""))
  end

  it("compares the default with the whole library unless told otherwise", function()
    local _, listing = process.run({ "ls", "policies/library" }, { env = { LC_ALL = "C" } })
    local names = {}
    for i, result in ipairs(sim.results("--trace", trace)) do
      names[i] = result.policy .. "\n"
      assert.same({ 0, 0 }, { result.refused, result.policy_errors })
    end
    assert.equal("default\n" .. listing:gsub("[^\n]+", "library:%0"), table.concat(names))
  end)

  it("prints JSON in the order given", function()
    local results = sim.results("--policies policies/library/round-robin policies --trace", trace)
    assert.equal("policies/library/round-robin", results[1].policy)
    assert.equal("policies", results[2].policy)
    assert.same({ 0, 0.599298 }, { results[1].hit_rate, results[2].hit_rate })
    for _, key in ipairs({ "ttft_mean_s", "ttft_p99_s", "latency_mean_s" }) do
      assert.is_true(results[1][key] > results[2][key], key)
    end
  end)

  it("prints a table, where a policy that refused requests is never the best", function()
    local status, output, errors =
      sim.run("--policies default library:round-robin", sim.policy(REFUSING), "--trace", trace)
    assert.same({ 0, "" }, { status, errors })
    assert.matches("3 requests in 2 s, on 8 workers", output)
    assert.matches("\ndefault +%* 59.9%% +%* 0.010 s", output)
    assert.matches("\nlibrary:round%-robin +0.0%% +0.019 s", output)
    assert.matches("\n[^*\n]+  1 refused %(no%)\n", output)
    assert.matches("default has the lowest mean latency: 0.010 s, 46.4% below", output, 1, true)
  end)

  it("marks nothing where all are equal", function()
    local _, output = sim.run("--workers 1 --policies default library:smg --trace", trace)
    assert.matches("on 1 worker with", output)
    assert.not_matches("%* %d", output)
  end)

  it("shows progress on a terminal", function()
    local command = table.concat(sim.argv("--chats 200 --policies default library:smg"), " ")
    local _, screen = process.run({ "script", "-qec", command, "/dev/null" }, { timeout_s = 120 })
    assert.matches("policy 1 of 2:  0%%.*policy 2 of 2: %d%d%%.*\r\27%[KGenerated chats", screen)
  end)

  it("writes a report that needs no other file, and keeps names as text", function()
    local directory = process.temp_dir()
    local name, path = directory .. "/<b>&'", directory .. "/report.html"
    process.run({ "cp", "-r", sim.policy(REFUSING), name })
    sim.results("--workers 3 --policies default", name, "--trace", trace, "--html", path)

    local page = process.read_file(path)
    assert.matches("/&#60;b&#62;&#38;&#39;</span><small>1 refused", page, 1, true)
    assert.matches("\nkvroute sim --json --workers 3 ", page, 1, true)
    assert.matches("</h1><p class='verdict'>default has a mean latency of", page, 1, true)
    assert.equal(2 * 4, count(page, "<polyline points='%d"))
    assert.equal(2, count(page, ">arrival time</text>"))
    assert.equal(2 * 4 * 3, count(page, "<rect "))
    assert.matches("<title>worker %d: 59.9%%</title>", page)
    for _, unwanted in ipairs({ "<b>", "<script", "src=", "href=", "url(", "nan" }) do
      assert.is_nil(page:find(unwanted, 1, true), unwanted)
    end
  end)

  it("reports no figures for a policy that served nothing", function()
    local path = process.temp_dir() .. "/report.html"
    local one = sim.trace(sim.line(0, { 1 }))
    local _, output =
      sim.run("--json --policies", sim.policy(REFUSING), "--trace", one, "--html", path)
    assert.matches('"latency_mean_s":null', output)
    assert.not_matches("nan", process.read_file(path))
  end)

  it("still prints the results if the report cannot be written", function()
    local status, output, errors = sim.run("--policies default --html /dev/full --trace", trace)
    assert.equal(1, status)
    assert.matches("59.9%", output, 1, true)
    assert.matches("cannot write /dev/full: No space left", errors)
  end)

  it("names a mistake in a policy or in the report's path before it runs any", function()
    assert.matches("cannot write .*/x: Not a directory", sim.refusal(1, "--html", trace .. "/x"))
    local broken = sim.policy("score = function(worker) return worker.credit_token end")
    assert.matches("score.lua:1: .*credit_tokens", sim.refusal(1, "--policies default", broken))
    assert.matches("lmetric", sim.refusal(1, "--policies library:lmetrik"))
  end)

  it("refuses arguments that make no sense", function()
    assert.matches("--workers must be from 1 to", sim.refusal(2, "--workers 0"), 1, true)
    assert.matches("--speedup must be from", sim.refusal(2, "--speedup 0"), 1, true)
    assert.matches("do not apply to --trace", sim.refusal(2, "--chats 5 --trace", trace), 1, true)
    assert.matches("--pool has no field 'speed'", sim.refusal(2, "--pool speed=2"), 1, true)
    assert.matches("count must be a whole number", sim.refusal(2, "--pool count=0"))
    assert.matches("only one of", sim.refusal(2, "--pool count=2 --target ttft_p99_s=1"))
    assert.matches("cannot aim at 'ttft'", sim.refusal(2, "--target ttft=1"))
    assert.matches("from 0 to 7, not '8'", sim.refusal(2, "--prefill-workers 8"))
    assert.matches("less than the duration", sim.refusal(2, "--agents 1 --warmup-s 7200"))
    assert.matches("overwrite the trace", sim.refusal(2, "--html", trace, "--trace", trace))
  end)
end)
