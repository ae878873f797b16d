local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local openai = require("tests.support.openai")
local process = require("tests.support.process")
local tls = require("tests.support.tls")

local PYTHON = openai.PYTHON

describe("OpenAI's Python client", function()
  if not openai.installed() then
    pending(openai.MISSING)
    return
  end
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local function run(...)
    return process.run({ PYTHON, "tests/proxy/openai_client.py", rig.router.proxy_url, ... },
      { timeout_s = 120, env = { SSL_CERT_FILE = tls.everywhere and tls.files() } })
  end

  it("gets every kind of reply, streamed and not, and the proxy's errors", function()
    local engine = rig:fleet(1, { ranks = 2 })
    local status, output, log = run(
      "chat", "streamed_chat", "completion", "streamed_completion", "response", "streamed_response",
      "unknown_model"
    )

    assert.equal(0, status, log)
    local text = "This reply comes"
    assert.same({
      chat = { text, engine.url },
      streamed_chat = text,
      completion = text,
      streamed_completion = text,
      response = text,
      streamed_response = text,
      unknown_model = "model_not_found",
    }, http.decode(output))
  end)

  it("raises an error on a truncated stream", function()
    local event = Puppet.chunk('data: {"choices":[{"delta":{"content":"a"}}]}\n\n')
    rig:puppet({ [Rig.CHAT] = { Puppet.STREAM_HEAD, event, Puppet.CLOSE } })
    rig:serve()

    local status, _, log = run("streamed_chat")
    assert.equal(1, status)
    assert.matches("incomplete chunked read", log)
  end)
end)
