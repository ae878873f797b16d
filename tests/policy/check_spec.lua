local process = require("tests.support.process")
local support = require("tests.support.policy")

local has = support.has

local function run(path)
  return process.run({ process.binary("kvroute"), "check", path })
end

--- Returns the status, the errors less the directory's name, and the output.
local function check(files)
  local directory = support.directory(files)
  local status, output, errors = run(directory)
  return status, errors:gsub(directory:gsub("%p", "%%%0") .. "/", ""), output
end

--- A score that runs `code` only on requests that no sample is like.
local function unreached(code)
  return "return { score = function(worker, request)\nif request.session == 'rare' then\n" .. code
    .. "\nend\nreturn 1 end }"
end

describe("kvroute check", function()
  it("lists where each hook comes from", function()
    local status, errors, output = check({ ["score.lua"] = "\n" .. unreached("") })

    assert.same({ 0, "" }, { status, errors })
    assert.matches(": ok, version %x+\n  gate +default\n.*  score +score.lua:2\n", output)
  end)

  it("passes the shipped policies, with no warning", function()
    local _, folders = process.run({ "sh", "-c", "ls -d policies policies/library/*/" })
    for folder in folders:gmatch("%S+") do
      local status, _, errors = run(folder)
      assert.same({ 0, "" }, { status, errors }, folder)
    end
  end)

  it("takes a hook file for its directory", function()
    local directory = support.directory({ ["score.lua"] = "return {}", ["key.lua"] = "return" })

    has("/key.lua:1: ", select(3, run(directory .. "/score.lua")))
  end)

  for message, files in pairs({
    ["score.lua:3: 'totl' is not defined"] = { ["score.lua"] = unreached("return totl") },
    ["score.lua:3: it uses the global 'os' (a nil value); policies have only math"] =
      { ["score.lua"] = unreached("return os.time()") },
    ["score.lua:3: 'total' would be a global"] = { ["score.lua"] = unreached("total = 1") },
    ["score.lua:3: worker has no field 'gpu_token'; did you mean 'gpu_tokens'?"] =
      { ["score.lua"] = unreached("return worker.gpu_token") },
    ["score.lua:3: event.type is never 'BlockStored'"] =
      { ["score.lua"] = unreached("local event = {} return event.type == 'BlockStored'") },
    ["weight.lua:1: tier is never 'GPU'; did you mean 'gpu'?"] =
      { ["weight.lua"] = 'return { weight = function(tier) return tier == "GPU" and 1 or 0 end }' },
    ["socre.lua:1: kvroute reads no such file, and no other file requires it; did you mean score"] =
      { ["socre.lua"] = "return {}" },
    ["score2.lua:1: kvroute reads no such file, and no other file requires it; `score` belongs"] =
      { ["score.lua"] = "return {}", ["score2.lua"] = unreached("") },
    ["score.lua:1: 'pik' is no hook; did you mean 'pick'?"] =
      { ["score.lua"] = "return { pik = function() end }" },
    ["score.lua:2: ran past the time limit"] =
      { ["score.lua"] = "return { score = function()\nwhile true do end end }" },
    ["score.lua:1: \\x1b[2J\\x0anext"] = { ["score.lua"] = "error('\\27[2J\\nnext')" },
  }) do
    it("fails with " .. message, function()
      local status, errors = check(files)

      assert.equal(1, status)
      assert.equal(message, errors:sub(1, #message))
    end)
  end

  it("takes no comment, string, test for `os` or own table for a mistake", function()
    local status, errors = check({
      ["score.lua"] = unreached([==[
        -- worker.gpu_token, event.type == "x"
        --[[ request.sesion
        event.tier == "y" ]]
        local clock = os and os.clock()
        local outcome, tier = { oks = "worker.gpu_token" }, request.headers.tier
        return tier == "gold" and #outcome.oks or 0]==]),
    })

    assert.same({ 0, "" }, { status, errors })
  end)

  for message, files in pairs({
    ["no file here defines a hook"] = {},
    ["score.lua:1: score excluded every worker"] =
      { ["score.lua"] = "return { score = function() end }" },
    ["gate.lua:1: gate refused a plain store"] =
      { ["gate.lua"] = "return { gate = function(e) return e.locality == 'LOCAL' end }" },
    ["score.lua:1: attempt to perform arithmetic on field 'speed'"] =
      { ["score.lua"] = "return { score = function(w) return w.labels.speed * 2 end }" },
  }) do
    it("passes, and warns: " .. message, function()
      local status, errors = check(files)

      assert.equal(0, status)
      has("warning: " .. message, errors)
    end)
  end

  it("does not warn of a policy that wants a label", function()
    local score = "return { score = function(w) return w.labels.pool == 'a' and 1 or nil end }"

    assert.same({ 0, "" }, { unpack({ check({ ["score.lua"] = score }) }, 1, 2) })
  end)

  it("fails on a directory that is not there", function()
    local status, _, errors = run(process.temp_dir() .. "/gone")

    assert.equal(1, status)
    has("gone: cannot read the policy directory", errors)
  end)
end)
