local Policy = require("kvroute.policy")
local support = require("tests.support.policy")
local testing = require("kvroute.testing")

local has = support.has

local function load(files, options)
  return Policy.load(support.directory(files), options)
end

local function score_of(files)
  return support.fleet(files):route(testing.prompt(16)).chosen.score
end

local function scoring(expression)
  return "return { score = function(worker, request) return " .. expression .. " end }"
end

describe("a policy directory", function()
  local log = support.capture_log(before_each, after_each)

  it("may be empty, with a warning", function()
    assert(load({ ["score_spec.lua"] = "" }))

    assert.matches("has no Lua file, so every hook is the default", log[1])
  end)

  it("gets the default for each missing file and hook", function()
    local fleet = support.fleet({
      ["score.lua"] = scoring("worker.credit_tokens"),
      ["key.lua"] = "return { group = function() return 'prefix' end }",
      ["gate.lua"] = "return {}",
    })
    local prompt = testing.prompt(64)
    fleet:store(2, prompt, { tier = "cpu", cache_salt = "red" })

    assert.same({ false, "non_local_locality" }, { fleet:store(1, prompt, { locality = "FAR" }) })
    assert.equal(48, fleet:route(prompt, { cache_salt = "red" }).chosen.score)
    assert.equal(0, fleet:route(prompt).chosen.score)
    assert.same({
      gate = false, key = false, group = true, weight = false, score = true, pick = false,
      finish = false, start = false, split = false, accept = false, done = false, hold = false,
      order = false,
    }, fleet.router:policy_info().defined)
  end)

  it("may require siblings and subfolders, each run once", function()
    assert.equal(42, score_of({
      ["tally.lua"] = "return { loads = 0 }",
      ["lib/half.lua"] = "local t = require('tally') t.loads = t.loads + 1 return 21",
      ["gate.lua"] = "require('lib.half') return {}",
      ["score.lua"] = "local half = require('lib.half')\n"
        .. scoring("2 * half * require('tally').loads"),
    }))
  end)

  it("may build on the default and on the library", function()
    local plain = testing.fleet({ policy = false }):route(testing.prompt(16)).chosen.score
    local function on_top_of(module)
      local expression = ("require('%s').score(worker, request) + 100"):format(module)
      return score_of({ ["score.lua"] = scoring(expression) })
    end

    assert.near(plain + 100, on_top_of("default.score"), 1e-9)
    assert.equal(100, on_top_of("library.least-requests.score"))
  end)

  it("may keep values and helpers beside its hooks, and drafts beside its files", function()
    assert.equal(1, score_of({
      ["score.lua"] = "return { LIMIT = 3, _helper = type, score = function() return 1 end }",
      ["score_spec.lua"] = "not Lua",
      ["score.lua~"] = "not Lua",
      [".#score.lua"] = "not Lua",
      ["_gate.lua"] = "not Lua",
      ["score2.lua"] = scoring("2"),
    }))
  end)

  it("has a version that follows the content of its files, and nothing else", function()
    local function version(files)
      return assert(load(files)):info().version
    end
    local plain = version({ ["score.lua"] = scoring("1") })

    assert.matches("^%x+$", plain)
    assert.equal(plain, version({ ["score.lua"] = scoring("1"), ["score_spec.lua"] = "" }))
    assert.not_equal(plain, version({ ["score.lua"] = scoring("2") }))
    local parent = "require('lib.a') return {}"
    assert.not_equal(version({ ["score.lua"] = parent, ["lib/a.lua"] = "return 1" }),
      version({ ["score.lua"] = parent, ["lib/a.lua"] = "return 2" }))
  end)

  for form, saved in pairs({
    ["a BOM"] = function(text) return "\239\187\191" .. text end,
    ["CRLF"] = function(text) return (text:gsub("\n", "\r\n")) end,
    ["a BOM, CRLF and blank lines"] = function(text)
      return "\239\187\191" .. text:gsub("\n", "\r\n") .. "\r\n\r\n \t\r\n"
    end,
  }) do
    it("loads the same with " .. form .. ", and blames the same line", function()
      local files = { ["seven.lua"] = saved("-- caf\195\169\nreturn #[[six\n7!!]]") }
      files["score.lua"] = saved("local seven = require('seven')\n\n" .. scoring("seven"))
      assert.equal(7, score_of(files))

      has("/score.lua:3: ", select(2, load({ ["score.lua"] = saved("\n\n" .. scoring("x")) })))
      has("/score.lua:2: ", select(2, load({ ["score.lua"] = saved("\nreturn { score = 1 }") })))
    end)
  end

  --- The file, its text, and what the refusal says from the line number on.
  local MISTAKES = {
    { "score.lua", "\nreturn {", "2: unexpected symbol" },
    { "score.lua", "\nif 1 != 2 then end", "2: 'then' expected near '!'; Lua writes != as ~=" },
    { "score.lua", "\255\254r\0e\0", "1: the file is in UTF-16; save it as UTF-8" },
    { "score.lua", string.dump(function() end), "1: the file starts with an escape character" },
    { "score.lua", "", "1: the file must return a table of hooks" },
    { "score.lua", "\nerror('no')", "2: no" },
    { "score.lua", "\nfunction score() end", "2: 'score' would be a global" },
    { "weight.lua", "\nreturn { gpu = 1 }", "2: the file must return a table of hooks" },
    { "score.lua", "return {\nscroe = function() end }", "2: 'scroe' is no hook; did you mean" },
    { "score.lua", "return {\ngate = function() end }", "2: the hook 'gate' belongs in gate.lua" },
    { "score.lua", "return { function() end }", "1: each hook needs its name" },
    { "key.lua", "return {\nkey = 'k' }", "2: the hook 'key' must be a function, not a string" },
    { "scores.lua", scoring("1"), "1: kvroute reads no such file" },
    { "Gate.lua", "return {}", "1: kvroute reads no such file" },
    { "score.lua.txt", "return {}", "1: kvroute reads no such file" },
    { "policy.lua", scoring("1"), "1: kvroute reads no such file" },
    { "score.lua", "require('gone')", "1: cannot require 'gone': the policy directory has no" },
    { "score.lua", "require('../up')", "1: require takes a file of the policy directory" },
    { "score.lua", "require('score')", "1: score.lua is required while it is still loading" },
    { "score.lua", "require('ffi')", "1: policies cannot use 'ffi'" },
    { "score.lua", scoring("worker.credit_token"), "1: worker has no field 'credit_token'; did" },
    { "score.lua", scoring("request.gpu_tokens"), "1: request has no field 'gpu_tokens'; the" },
    { "score.lua", scoring("worker.gpu_tokens / worker.active_tokens"), "1: score must return a" },
    { "score.lua", scoring("-worker.engine_waiting"), "1: attempt to perform arithmetic on field" },
    { "score.lua", scoring("kvroute.log('%d', 'x')"), "1: bad argument #2 to 'format'" },
    { "key.lua", "return { key = function(s) return s.cache_salt end }", "1: key must return a" },
    { "gate.lua", "return { gate = function() end }", "1: gate must return true, or false" },
    { "score.lua", "return { finish = function(_, o) return o.okay end }", "1: outcome has no" },
  }
  for _, mistake in ipairs(MISTAKES) do
    local file, text, message = unpack(mistake)
    it(("is refused with %s:%s"):format(file, message), function()
      local directory = support.directory({ [file] = text })

      local loaded, refusal = Policy.load(directory)

      assert.is_nil(loaded)
      has(("%s/%s:%s"):format(directory, file, message), refusal)
    end)
  end

  it("blames the required file that is at fault", function()
    local _, message = load({ ["gate.lua"] = "require('lib.a')", ["lib/a.lua"] = "\n\nx = 1" })

    has("/lib/a.lua:3: 'x' would be a global", message)
  end)

  it("may count on labels that the samples lack", function()
    local files = { ["score.lua"] = scoring("({ eu = 1, us = 2 })[worker.labels.zone] * 2") }
    local workers = { { labels = { zone = "eu" } }, { labels = { zone = "us" } } }

    assert.routes_to(2, support.fleet(files, { workers = workers }):route(testing.prompt(16)))
  end)

  it("keeps no state and no count from the samples", function()
    local fleet = support.fleet({
      ["score.lua"] = "local calls = 0\nreturn { score = function() kvroute.count('calls')\n"
        .. "calls = calls + 1 return calls end }",
    }, { workers = 1 })

    assert.equal(1, fleet:route(testing.prompt(16)).chosen.score)
    assert.same({ calls = 1 }, fleet:counters())
  end)

  it("is refused past the limits on its files", function()
    has("score.lua", select(2, load({ ["score.lua"] = "return {}" .. (" "):rep(2 ^ 20) })))
    local files = {}
    for i = 1, 257 do
      files["_" .. i .. ".lua"] = ""
    end
    has("at most 256 Lua files", select(2, load(files)))
    has("cannot read the policy directory", select(2, Policy.load(support.directory({}) .. "/x")))
  end)
end)
