local http = require("tests.support.http")
local process = require("tests.support.process")

describe("kvroute demo", function()
  local scratch

  before_each(function()
    scratch = process.temp_dir()
  end)

  local function start(...)
    return process.spawn({ process.binary("kvroute"), "demo", ... }, { env = { TMPDIR = scratch } })
  end

  local function leftovers()
    return (select(2, process.run({ "ls", "-A", scratch })))
  end

  local function wait_until_closed(port)
    process.wait_for(function() return not http.request(port, "GET", "/health") end, "it to close")
  end

  it("shows its six scenes, exits with 0 and leaves nothing behind", function()
    local demo = start()

    assert.equal(0, demo:wait(120), demo:log())
    assert.equal(6, select(2, demo:stdout():gsub("✓", "")))
    assert.matches("x-kvroute-tokens: learned;wait_ms=0", demo:stdout(), 1, true)
    assert.matches('reason="unknown_medium"} 1', demo:stdout(), 1, true)
    assert.not_matches("[%z\1-\9\27]", demo:stdout()) -- no colours in a pipe
    assert.equal("", demo:stderr())
    assert.equal("", leftovers())
  end)

  it("stays up with --keep, and prints a curl that hits the cache the second time", function()
    local demo = start("--keep")
    local curl = demo:wait_for_log("\n(curl [^\n]+)\n", 120)
    local port = tonumber(demo:wait_for_log("Status page +http://127.0.0.1:(%d+)/"))
    local function cached_tokens()
      local _, out = process.run({ "sh", "-c", curl }, { env = { no_proxy = "*" } })
      return tonumber(out:lower():match("x%-kvroute%-cached%-tokens: (%d+)"))
    end

    assert.equal(0, cached_tokens())
    process.wait_for(function() return cached_tokens() > 0 end, "a hit")
    assert.matches("<title>kvroute", http.request(port, "GET", "/").body)
    demo:stop()
    assert.equal("", leftovers())
    wait_until_closed(port)
  end)

  it("keeps users chatting with --keep, under a policy that can be edited", function()
    local demo = start("--keep")
    local path = demo:wait_for_log("Policy to edit +([^\n]+)\n", 120)
    local port = tonumber(demo:wait_for_log("Status page +http://127.0.0.1:(%d+)/"))
    assert.equal(process.read_file("policies/score.lua"), process.read_file(path))

    process.write_file(path, "return { pick = function() return nil, 'closed' end }")
    process.wait_for(function()
      return http.request(port, "GET", "/decisions?limit=1").json[1].refusal == "closed"
    end, "a refused chat")
    demo:stop()
  end)

  it("takes the router with it when it is killed", function()
    local demo = start("--keep")
    local port = tonumber(demo:wait_for_log("Status page +http://127.0.0.1:(%d+)/", 120))
    demo:kill()
    wait_until_closed(port)
  end)

  it("says why it cannot start", function()
    scratch = scratch .. "/absent"
    local demo = start()

    assert.equal(1, demo:wait())
    assert.matches("TMPDIR", demo:stderr())
  end)
end)
