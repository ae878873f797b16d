local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")

local CHAT, words = Rig.CHAT, Rig.words

describe("what the proxy shows of its work", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local function hits(engine)
    local found = {}
    for _, kind in ipairs({ "best", "predicted", "reported" }) do
      found[kind] = rig.router:metric("kvroute_proxy_cached_tokens_total", kind, engine.url .. '"')
    end
    return found
  end

  it("names the worker, the hit and a decision that lists every candidate", function()
    rig:fleet(3)
    local _, home = rig:post(Rig.chat(words("a", 100)))
    rig:settle()
    local reply = rig:post(Rig.chat(words("a", 100)))

    local headers = reply.headers
    assert.equal(home.url, headers["x-kvroute-worker"])
    assert.equal("96", headers["x-kvroute-cached-tokens"])
    local decision = rig.router:call("GET", "/decisions/" .. headers["x-request-id"])
    assert.same({ CHAT, home.url, 200 }, { decision.via, decision.worker, decision.status })
    assert.same({ 96, 3 }, { decision.delivered_tokens, #decision.candidates })
    for _, candidate in ipairs(decision.candidates) do
      assert.equal(candidate.chosen and 96 or 0, candidate.cached_tokens)
    end
  end)

  it("keeps a client's own request id, and lets no engine forge its headers", function()
    local forged = "X-Kvroute-Worker: other\r\nX-Request-Id: other\r\n"
    local engine = rig:puppet({ [CHAT] = { Puppet.reply({}, 200, forged) } })
    rig:serve()
    local reply = rig:post(Rig.chat("Hi"), CHAT, { ["x-request-id"] = "mine" })

    assert.equal("mine", reply.headers["x-request-id"])
    assert.equal(engine.url, reply.headers["x-kvroute-worker"])
    assert.equal(engine.url, rig:decision(reply).worker)
  end)

  it("sets the best, predicted and reported hits side by side", function()
    local holder, other = rig:engine(), rig:engine()
    other.spec = ",labels.favourite=yes"
    rig:serve({ score = "return { score = function(w) return w.labels.favourite and 1 or 0 end }" })
    holder:request("POST", CHAT, Rig.chat(words("a", 200)))
    other:request("POST", CHAT, Rig.chat(words("a", 40)))
    rig:settle()

    local body = Rig.chat(words("a", 200))
    rig:post(body)
    assert.same({ best = holder:hit(body), predicted = 48, reported = 48 }, hits(other))
  end)

  it("reads the reported hit from each kind of stream, and times its first token", function()
    rig:fleet(2)
    local text = words("a", 100)
    for path, body in pairs({
      [CHAT] = Rig.chat(text, { stream_options = { include_usage = true } }),
      ["/v1/completions"] = { prompt = text, stream_options = { include_usage = true } },
      ["/v1/responses"] = { input = text },
      ["/v1/messages"] = { messages = { { role = "user", content = text } }, max_tokens = 2 },
    }) do
      body.stream = true
      rig:post(body, path)
      assert.equal(96, rig:decision((rig:post(body, path))).delivered_tokens, path)
    end
    assert.equal(8, rig.router:metric("kvroute_proxy_time_to_first_token_seconds_count", "true"))
  end)

  it("warns of lasting over-prediction, until it ends", function()
    local function reporting(hit)
      local usage = { prompt_tokens = 100, prompt_tokens_details = { cached_tokens = hit } }
      return { [CHAT] = { Puppet.reply({ usage = usage }) } }
    end
    local engine = rig:puppet(reporting(0))
    rig:serve()
    local function repeat_chat(count)
      for _ = 1, count do
        rig:post(Rig.chat(words("a", 100)))
      end
      return rig.router:metric("kvroute_proxy_overpredicting")
    end

    assert.equal(0, repeat_chat(12))
    assert.equal(1, repeat_chat(12))
    assert.matches(engine.port .. ": over%-prediction", rig.router:log())
    assert.equal("over_prediction", rig.router:worker(engine.url).warnings[1].reason)
    engine:set(reporting(96))
    assert.equal(0, repeat_chat(20))
  end)

  for name, settings in pairs({ tokens = { block_size = 128 }, text = { events = false } }) do
    it("does not warn of " .. name .. " that fill no block", function()
      rig:fleet(2, settings)
      for _, engine in ipairs(rig.engines) do
        engine:request("POST", CHAT, Rig.chat(words("b", 200))) -- shows its block size
      end
      rig:settle()
      for _ = 1, 45 do
        rig:post({ prompt = words("a", settings.block_size and 100 or 10) }, "/v1/completions")
      end
      assert.equal(45, rig.router:metric("kvroute_proxy_requests_total", '"ok"'))
      assert.equal(0, rig.router:metric("kvroute_proxy_overpredicting"))
    end)
  end

  it("records a trace with no text, which the simulator replays", function()
    local path = process.temp_dir() .. "/trace.jsonl"
    rig:fleet(2, nil, { "--tokens", "ask", "--trace-out", path })
    local first = rig:post(Rig.chat(words("secret", 300), { max_tokens = 7, user = "secret" }))
    rig:post(Rig.chat({ "Be brief.", words("secret", 300), "Yes", "Why?" }))
    rig:post(Rig.chat(words("secret", 300), { cache_salt = "secret" }))
    rig.router:stop()

    local text, lines = process.read_file(path), {}
    for line in text:gmatch("[^\n]+") do
      lines[#lines + 1] = http.decode(line)
    end
    assert.is_nil(text:find("secret"))
    assert.equal(3, #lines)
    assert.equal(first.json.usage.prompt_tokens, lines[1].input_length)
    assert.equal(7, lines[1].output_length)
    assert.equal(lines[1].hash_ids[4], lines[2].hash_ids[4])
    assert.not_equal(lines[1].hash_ids[1], lines[3].hash_ids[1])

    local status, report = process.run({
      process.binary("kvroute"), "sim", "--trace", path, "--workers", "1", "--json",
      "--policies", "policies",
    })
    assert.equal(0, status)
    assert.is_true(http.decode(report)[1].hit_rate > 0.25, report)
  end)

  it("serves on when the trace cannot be written", function()
    rig:fleet(1, nil, { "--trace-out", "/dev/full" })
    rig:post(Rig.chat("Hi"))
    rig.router:wait_for_log("cannot write the trace: No space left")
    assert.equal(200, rig:post(Rig.chat("Hi")).status)
  end)

  it("keeps salts, keys and prompts out of its log, metrics and pages", function()
    local first = rig:fleet(2, { render = false })
    local fields = { cache_salt = "hushsalt", user = "hushuser" }
    local headers = { authorization = "Bearer hushkey" }
    local reply = rig:post(Rig.chat(words("hush", 100), fields), CHAT, headers)
    rig:post('{"messages":[{"content":hush}],"cache_salt":"hushsalt"}')
    rig:post({ input = "hush", cache_salt = "hushsalt" }, "/v1/responses")
    rig:post("hush", "/hush?hush")
    first:kill()
    rig:post(Rig.chat(words("hush", 50), fields), CHAT .. "?key=hush", headers)

    local decision = "/decisions/" .. reply.headers["x-kvroute-request-id"]
    for _, page in ipairs({ "/metrics", "/workers", "/decisions", decision, "/policy" }) do
      assert.is_nil(rig.router:request("GET", page).body:find("hush"), page)
    end
    assert.is_nil(rig.router:log():find("hush"))
  end)
end)
