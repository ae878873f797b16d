local Rig = require("tests.proxy.rig")
local process = require("tests.support.process")
local replicas = require("tests.support.replicas")

local words = Rig.words

describe("what was learned from tags, after a restart", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local FIRST = { "Be brief.", words("a", 400) }
  local FOLLOW_UP = Rig.chat({ FIRST[1], FIRST[2], "Yes", words("b", 50) })

  local function post(body)
    local reply, engine = rig:post(body)
    assert.equal(200, reply.status)
    rig:settle()
    return reply, engine
  end

  local function serve(...)
    replicas.await_ready(rig:serve({ "--tokens", "never", ... }))
  end

  --- Has a router see a chat's first turn, and stops it. By then the replay buffers have lost that
  --- turn. Returns the chat's engine and the state file.
  local function saved_chat()
    local path = process.temp_dir() .. "/state"
    rig:engine({ replay_batches = 2, render = false })
    rig:engine({ replay_batches = 2, render = false })
    serve("--state", path)
    local _, home = post(Rig.chat(FIRST))
    for number = 1, 4 do
      replicas.cache(home, number)
      rig:settle()
    end
    rig.router:stop()
    return home, path
  end

  local function promised(reply)
    return tonumber(reply.headers["x-kvroute-cached-tokens"])
  end

  it("places the next turn exactly, through --state", function()
    local home, path = saved_chat()
    serve("--state", path)
    local truth = home:hit(FOLLOW_UP)
    local reply, chosen = post(FOLLOW_UP)

    assert.is_true(truth >= 400)
    assert.matches("^learned;", reply.headers["x-kvroute-tokens"])
    assert.same({ home.url, truth }, { chosen.url, promised(reply) })
  end)

  it("is lost without the file, as the replay is too short", function()
    saved_chat()
    serve()
    local reply = post(FOLLOW_UP)

    assert.not_matches("^learned;", reply.headers["x-kvroute-tokens"])
    assert.equal(0, promised(reply))
  end)

  it("promises nothing on an engine that restarted meanwhile", function()
    local home, path = saved_chat()
    home:restart()
    serve("--state", path)

    assert.equal(0, promised((post(FOLLOW_UP))))
  end)
end)
