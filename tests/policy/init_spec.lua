local process = require("tests.support.process")
local support = require("tests.support.policy")

local has = support.has

describe("kvroute init", function()
  local directory

  local function kvroute(command)
    return process.run({ process.binary("kvroute"), command, directory })
  end

  local function edit(before, after)
    local path = directory .. "/score.lua"
    process.write_file(path, (process.read_file(path):gsub(before, after)))
  end

  local function busted()
    local env = support.kit_environment()
    return process.run({ "sh", "-c", 'cd "$0" && busted', directory }, { env = env })
  end

  before_each(function()
    directory = process.temp_dir() .. "/my policies/new"
    assert.equal(0, (kvroute("init")))
  end)

  it("writes a policy that passes the check, and a spec that passes in its own folder", function()
    local status, _, complaints = kvroute("check")
    assert.same({ 0, "" }, { status, complaints })

    has("3 successes / 0 failures / 0 errors", select(2, busted()))
  end)

  it("writes a spec that tests that policy, and shows the candidates when it fails", function()
    edit("= 512", "= 5")

    local status, output = busted()

    assert.equal(1, status)
    has("score_spec.lua:27: Expected worker 1, but a prompt of 2048 tokens went to", output)
    assert.matches("\n> +2 +2023 +2048 +2048 +5\n", output)
  end)

  it("replaces no file, and adds those that are missing", function()
    process.write_file(directory .. "/score.lua", "-- mine")
    os.remove(directory .. "/score_spec.lua")

    local status, output = kvroute("init")

    assert.equal(0, status)
    assert.matches("score.lua +kept", output)
    assert.equal("-- mine", process.read_file(directory .. "/score.lua"))
    assert.is_string(process.read_file(directory .. "/score_spec.lua"))
  end)

  it("says what it cannot write", function()
    directory = directory .. "/score.lua"

    local status, _, errors = kvroute("init")

    assert.equal(1, status)
    assert.matches("cannot write .*Not a directory", errors)
  end)

  local server = "lua-language-server"
  local with_server = process.installed(server) and it or pending
  with_server("writes stubs with which lua-language-server finds just the mistakes", function()
    process.write_file(directory .. "/weight.lua", [[
      ---@param worker kvroute.Worker
      return function(worker)
        kvroute.count("calls", "one")
        return worker.gpu_token + worker.engine_waiting + kvroute.now()
      end]])
    local scratch = process.temp_dir()

    local _, output = process.run({ server, "--check", directory, "--checklevel", "Warning",
      "--logpath", scratch, "--metapath", scratch .. "/meta" }, { timeout_s = 120 })

    local places = {}
    for place in output:gmatch("([%w_]+%.lua:%d+):%d+") do
      places[place] = true
    end
    assert.same({ ["weight.lua:3"] = true, ["weight.lua:4"] = true }, places, output)
    has("gpu_token", output)
  end)
end)
