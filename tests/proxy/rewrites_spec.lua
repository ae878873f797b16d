-- What `accept` and `hold` do to a proxied request.

local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local process = require("tests.support.process")

local CHAT, FORM = Rig.CHAT, "/v1/audio/transcriptions"
local OK = { Puppet.reply({}) }

describe("the front door", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local function serve(files, steps)
    local engine = rig:puppet({ [CHAT] = steps or OK, [FORM] = OK })
    rig:serve({ "--policies", process.temp_dir(files) })
    return engine
  end

  local ALIAS = { ["request.lua"] = [[return { accept = function(request)
    request.model, request.cache_salt = "m", request.headers["x-tenant"]
  end }]] }

  it("splices a model and a salt over every spelling of the client's own", function()
    local engine = serve(ALIAS)
    rig:post('{"cache_salt":"x", "mod\\u0065l":"big", "n":1.0,"o":{"model":1},"cache_salt":"y"}',
      CHAT, { ["x-tenant"] = 'a"b' })
    assert.equal('{"n":1.0,"o":{"model":1},"model":"m","cache_salt":"a\\"b"}',
      engine:await(CHAT).body)
  end)

  it("removes a salt that the policy has cleared", function()
    local engine = serve(ALIAS)
    rig:post('{"model":"big","cache_salt":"theirs"}')
    assert.equal('{"model":"m"}', engine:await(CHAT).body)
  end)

  it("renames the model in a form", function()
    local engine = serve(ALIAS)
    local form = '--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n%s\r\n--b--\r\n'
    rig:post(form:format("whisper-1"), FORM,
      { ["content-type"] = "multipart/form-data; boundary=b" })
    assert.equal(form:format("m"), engine:await(FORM).body)
  end)

  it("refuses a body that it must edit and cannot read", function()
    local engine = serve(ALIAS)
    local reply = rig:post("\31\139", CHAT, { ["content-encoding"] = "gzip", ["x-tenant"] = "a" })
    assert.same({ 400, "invalid_body" }, { reply.status, reply.json.error.code })
    assert.same({}, engine:seen(CHAT))
  end)

  it("asks no tokenizer about a request that it refuses", function()
    local first, second = rig:fleet(2, nil, { "--tokens", "ask", "--policies", process.temp_dir({
      ["request.lua"] = [[return { accept = function()
        return nil, "slow down", { status = 429, retry_after_s = 2.5 }
      end }]] }) })
    local before = first:stats().tokenizations + second:stats().tokenizations
    local reply = rig:post(Rig.chat(Rig.words("a", 100)))
    assert.same({ 429, "3", "rate_limit_error" },
      { reply.status, reply.headers["retry-after"], reply.json.error.type })
    assert.equal(before, first:stats().tokenizations + second:stats().tokenizations)
  end)

  it("sends a held request when load eases, and never one whose client has left", function()
    local engine =
      serve({ ["queue.lua"] = "return { hold = function(w) return w.active_requests > 0 end }" },
      { Puppet.HOLD, OK[1] })
    local clients = {}
    for i, name in ipairs({ "first", "gone", "last" }) do
      clients[i] = rig:open(Rig.chat(name))
      rig:await_active(i)
    end
    clients[2]:close()
    rig:await_active(2)
    engine:await(CHAT)
    assert.equal(1, #engine:seen(CHAT))
    engine:release()
    assert.matches('"last"', engine:await(CHAT, 2).body)
    engine:release()
    assert.same({ 200, 200 }, { clients[1]:read().status, clients[3]:read().status })
    assert.equal(2, #engine:seen(CHAT))
  end)
end)
