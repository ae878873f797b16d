-- What was written against a release, or stored by it, still works. The files in 0.1.0/ came from
-- that release and are never edited. Its policy's specs run from there too.

local codec = require("kvroute.codec")
local cjson = require("cjson")
local kvroute = require("kvroute")
local mime = require("mime")
local process = require("tests.support.process")
local surface = require("tests.release.surface")
local testing = require("kvroute.testing")

local RELEASE = "tests/release/0.1.0/"

local function run(...)
  local status, text, errors = process.run({ process.binary("kvroute"), ... })
  assert(status == 0, errors)
  return text
end

describe("release 0.1.0", function()
  it("keeps its functions, struct layouts, constants, flags, routes and metrics", function()
    local now, lost = surface.read(), {}
    for line in io.lines(RELEASE .. "surface.txt") do
      lost[#lost + 1] = not now[line] and line or nil
    end
    assert.same({}, lost)
  end)

  it("has its configuration and its policy directory accepted", function()
    assert.matches("kvroute.lua", run("check", RELEASE .. "kvroute.lua"))
    assert.matches("score", run("check", RELEASE .. "policies"))
  end)

  it("lets a policy call default.score and default.finish", function()
    local fleet = testing.fleet({ workers = 2, policy = RELEASE .. "wrapper" })
    local prompt = testing.prompt(4096)
    fleet:store(2, prompt)
    local decision = fleet:route(prompt, { reserve = true })
    assert.routes_to(2, decision)
    fleet:finish(decision)
  end)

  it("has its trace replayed whole", function()
    local result = cjson.decode(run("sim", "--trace", RELEASE .. "trace.jsonl", "--json",
      "--workers", "1", "--policies", RELEASE .. "policies"))[1]
    assert.same({ 0, 0 }, { result.refused, result.policy_errors })
    assert.is_true(result.hit_rate > 0.1)
  end)

  it("has every event of its tap recording applied", function()
    local router = kvroute.Router.new()
    local worker = assert(router:add_worker({ instance_id = 1, model = "m" }))
    local lines, tokens = io.lines(RELEASE .. "tap.jsonl"), 0
    assert.equal(1, cjson.decode(lines()).version)
    for line in lines do
      local payload = mime.unb64(cjson.decode(line).payload)
      assert(worker:ingest(payload))
      tokens = tokens + #assert(codec.decode(payload)).events[1].tokens
    end
    assert.same({ 288, 3 }, { tokens, worker:info().events_applied })
  end)
end)
