local process = require("tests.support.process")
local sim = require("tests.sim.sim")

local line = sim.line
local BOM = "\239\187\191"

describe("a trace", function()
  local A, B, C = line(0, { 1, 2 }), line(5000, { 1, 3 }, 20), line(9000, { 1, 2, 4 }, 5)
  local PLAIN = A .. B .. C

  local function replay(...)
    return sim.results("--workers 1 --policies default --trace", sim.trace(...))[1]
  end

  local expected
  setup(function()
    expected = replay(PLAIN)
  end)

  it("shares the blocks whose ids match from the start", function()
    assert.near(3 * 512 / (7 * 512 + 3), expected.hit_rate, 1e-6)
    assert.equal(0, replay(line(0, { 1, 2 }), line(5000, { 3, 2 })).hit_rate)
  end)

  it("never shares a last block that is not full", function()
    local short = A:gsub("1025", "1000")
    assert.near(512 / 2000, replay(short, (short:gsub(": 0,", ": 5000,"))).hit_rate, 1e-6)
  end)

  for name, text in pairs({
    ["a byte order mark"] = BOM .. PLAIN,
    ["CRLF"] = PLAIN:gsub("\n", "\r\n"),
    ["CR"] = PLAIN:gsub("\n", "\r"),
    ["blank lines"] = "\n" .. PLAIN:gsub("\n", "\n \t\n\n"),
    ["no last line end"] = PLAIN:sub(1, -2),
    ["files joined, each with its mark"] = BOM .. A .. BOM .. B .. C,
    ["lines out of order"] = C .. A .. B,
    ["calendar times"] = PLAIN:gsub('"timestamp": (%d+)', function(ms)
      return ('"timestamp": %.1f'):format(ms + 1.7e12)
    end),
    ["counts as floating point"] = PLAIN:gsub('(length": %d+)', "%1.0"),
    ["other members"] = PLAIN:gsub("{", '{"note": {"a": [1]}, "session": null, '),
  }) do
    it("loads the same with " .. name, function()
      assert.same(expected, replay(text))
    end)
  end

  it("comes from standard input too", function()
    local argv = sim.argv("--workers 1 --policies default --trace -")
    local _, output = process.run(argv, { stdin = sim.trace(PLAIN) })
    assert.matches("standard input: 3 requests in 9 s", output, 1, true)
  end)

  it("can have another block size, and sessions, as the proxy records them", function()
    local form = '{"timestamp":%d,"block_size":64,"hash_ids":[9007199254740991,%d],'
      .. '"input_length":100,"session":"18446744073709551615","output_length":0}\n'
    local lines = {}
    for i = 1, 10 do
      lines[i] = form:format(1000 * i, i)
    end
    local result = sim.results("--policies library:session --trace", sim.trace(unpack(lines)))[1]
    assert.same({ 9 * 64 / 1000, 1 }, { result.hit_rate, result.busiest_share })
  end)

  it("can be in AIPerf's form, where a turn adds to its history and waits for it", function()
    local turn = '{"session_id": "a", "input_length": %d, "output_length": 513, "delay": %d}\n'
    local result = replay(turn:format(512, 0), turn:format(511, 60000))
    assert.near(1024 / (512 + 1536), result.hit_rate, 1e-6)
    assert.near(2 / (60 + 2 * result.latency_mean_s), result.requests_per_s, 1e-6)
  end)

  it("takes an AIPerf turn that repeats its session's first block as the whole prompt", function()
    local result = replay((PLAIN:gsub("{", '{"session_id": "a", ')))
    assert.equal(expected.hit_rate, result.hit_rate)
  end)

  it("can be in Bailian's form, with seconds, blocks of 16 and chains of chats", function()
    local form = '{"chat_id": %d, "parent_chat_id": %d, "timestamp": %s, "input_length": 40, '
      .. '"output_length": 5, "type": "text", "turn": 1, "hash_ids": [7, 8, %d]}\n'
    local trace = sim.trace(form:format(1, -1, 0.5, 1), form:format(2, 1, 60.5, 2),
      form:format(3, 2, 120.5, 3))
    local _, output = sim.run("--policies library:session --trace", trace)
    assert.matches("in Bailian's form: 3 requests in 120 s.* 53.3%%.* 100.0%%", output)
  end)

  describe("in WEKA's form", function()
    local SESSION = [[{
  "id": "one", "block_size": 64, "hash_id_scope": "local",
  "requests": [
    {"t": 0, "in": 130, "out": 1, "hash_ids": [1, 2], "think_time": 0},
    {"t": 1, "type": "subagent", "requests": [{"t": 0, "in": 70, "out": 1, "hash_ids": [9]}]},
    {"t": 900, "in": 200, "out": 1, "hash_ids": [1, 2, 3], "think_time": 890}
  ]
}
]]

    it("is a directory of sessions, whose ids are their own, with sub-agents", function()
      local directory = process.temp_dir({ ["a.json"] = SESSION, ["b.json"] = SESSION, x = "?" })
      local result = sim.results("--workers 1 --policies default --trace", directory)[1]
      assert.same({ 6, 128 / 400 }, { result.served, result.hit_rate })
      assert.near(6 / 300, result.requests_per_s, 1e-4) -- the pause is cut
      assert.same(result, replay(SESSION, (SESSION:gsub("\n", ""))))
    end)

    it("is repeated by agents with new text", function()
      local words = "--agents 2 --max-think-s 9 --duration-s 2000 --policies default --workers 1"
      local result = sim.results(words .. " --trace", sim.trace(SESSION))[1]
      assert.near(2 * 3 / (9 + 1), result.requests_per_s, 0.01)
      assert.near(128 / 400, result.hit_rate, 0.01)
    end)
  end)

  for message, text in pairs({
    ["2: hash_ids: invalid JSON"] = A .. B:sub(1, B:find("%[") - 1),
    ["3: timestamp is missing"] = "\r\n\r\n" .. A:gsub("timestamp", "time"),
    ["1: hash_ids is missing"] = A:gsub("hash_ids", "ids"),
    ["1: timestamp: expected a number, found a string"] = line('"0"', { 1 }),
    ["1: timestamp: too large for a time in milliseconds"] = line("1.7e18", { 1 }),
    ["1: input_length: expected a whole number from 1 to 16777216"] = A:gsub("1025", "-5"),
    ["1: output_length: expected a whole number from 0 to 16777216"] = line(0, { 1 }, 2 ^ 25),
    ["1: hash_ids has 2 ids, but 32 tokens make 1 blocks of 512"] = A:gsub("1025", "32"),
    ["2: block_size is 500 here, but 512"] = A .. B:gsub("{", '{"block_size": 500, '),
    ["1: expected one object on each line, found an array"] = "[\n" .. A .. "]",
    ["1: the prompt is given as text_input"] = '{"timestamp": 0, "text_input": "Hello"}',
    ["1: delay: expected a time from 0"] = A:gsub('"timestamp": 0', '"delay": -1'),
    ["1: requests[1]: out is missing"] = '{"requests": [{"in": 1, "out": 1, "hash_ids": []},'
      .. '{"in": 1, "hash_ids": []}]}',
    ["1: the file is in UTF-16"] = "\255\254{\0",
    ["1: the file is compressed"] = "\31\139\8\0",
    [" the trace has no requests"] = "\n\n",
  }) do
    it("is refused with trace.jsonl:" .. message, function()
      local errors = sim.refusal(1, "--policies default --trace", sim.trace(text))
      assert.matches("trace.jsonl:" .. message, errors, 1, true)
    end)
  end

  it("is refused if it is missing, a directory, or one endless line", function()
    local directory = process.temp_dir()
    local words = "--policies default --trace"
    assert.matches("none: No such file", sim.refusal(1, words, directory .. "/none"))
    assert.matches("Is a directory", sim.refusal(1, words, directory))
    assert.matches(":1: longer than the limit", sim.refusal(1, words, "/dev/zero"))
  end)
end)
