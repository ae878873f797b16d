local events = require("tests.support.events")
local openapi = require("tests.support.openapi")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

-- kvroute takes this spelling for a name beyond loopback, yet it binds 127.0.0.1 alone.
local BEYOND = "127.1:0"

local OPEN = { ["/"] = true, ["/health"] = true, ["/ready"] = true, ["/metrics"] = true }

--- Asks every documented route with these headers. All but the open ones must give `status`.
local function assert_guarded(router, headers, status)
  for path, item in pairs(openapi.document.paths) do
    local method, operation = next(item)
    local reply = router:request(method:upper(), path:gsub("{id}", "1"), "{}", headers)
    assert.equal(OPEN[path] and 200 or status, reply.status, path)
    assert.equal(OPEN[path], operation.security and true, path)
  end
end

describe("the control port", function()
  after_each(scene.close)

  it("does not open beyond loopback without a token", function()
    local env = { KVROUTE_TOKEN = false }
    local status, errors = scene.refusal({ "--listen", BEYOND }, { env = env })
    assert.equal(1, status)
    assert.matches(
      "--token-file FILE or KVROUTE_TOKEN, or waive it with --no-auth",
      errors,
      1,
      true
    )
  end)

  it("opens there with a token, or with the waiver", function()
    local env = { KVROUTE_TOKEN = "sesame" }
    local guarded = scene.router({ listen = BEYOND, env = env })
    local waived = scene.router({ "--no-auth", listen = BEYOND })

    assert.equal(401, guarded:request("GET", "/workers").status)
    assert.equal(200, waived:request("GET", "/workers", nil, { host = "kvroute.svc" }).status)
    assert_guarded(waived, { origin = "http://elsewhere.example" }, 403)
  end)

  it("asks for the whole token on every route but the open ones, and never logs it", function()
    local file = process.write_file(process.temp_dir() .. "/token", "\xef\xbb\xbfsesame\r\n")
    local router = scene.router({ "--token-file", file })

    assert_guarded(router, {}, 401)
    for _, wrong in ipairs({ "Bearer sesam", "Bearer sesamesesame", "Bearer ", "Basic sesame" }) do
      local reply = router:request("GET", "/workers", nil, { authorization = wrong })
      assert.same({ 401, "Bearer" }, { reply.status, reply.headers["www-authenticate"] })
    end
    local headers = { authorization = "bearer sesame", host = "kvroute.svc" }
    assert.equal(200, router:request("GET", "/workers", nil, headers).status)
    assert.is_true(router:metric("kvroute_control_denied_total", '"token"') > 4)
    assert.not_matches("sesam", router:log())
  end)

  it("refuses a token file that is empty or absent", function()
    local directory = process.temp_dir({ empty = "\n" })
    assert.matches("one word", select(2, scene.refusal({ "--token-file", directory .. "/empty" })))
    assert.matches("No such file", select(2, scene.refusal({ "--token-file", directory .. "/x" })))
  end)

  it("cannot be driven by another site's page", function()
    local router = scene.router()

    assert_guarded(router, { origin = "http://elsewhere.example" }, 403)
    assert_guarded(router, { origin = "http://127.0.0.1:1" }, 403)
    assert_guarded(router, { origin = "null" }, 403)
    assert_guarded(router, { ["sec-fetch-site"] = "cross-site" }, 403)
    local renamed = "127.0.0.1.elsewhere.example:" .. router.port
    assert_guarded(router, { host = renamed, origin = "http://" .. renamed }, 403)

    local preflight = router:request("OPTIONS", "/register", nil, { origin = "http://x.example" })
    assert.same({ 405 }, { preflight.status, preflight.headers["access-control-allow-origin"] })
    for _, type in ipairs({ "text/plain", "text/plain; application/json", false }) do
      assert.equal(
        415,
        router:request("POST", "/register", "{}", { ["content-type"] = type }).status
      )
    end
  end)

  it("serves its own page, under any local name", function()
    local router = scene.router()
    for _, host in ipairs({ "127.0.0.1:1", "localhost:8090", "[::1]:8090" }) do
      local headers =
        { host = host, origin = "http://" .. host, ["sec-fetch-site"] = "same-origin" }
      assert.equal(200, router:request("POST", "/reload", nil, headers).status)
    end
  end)

  it("is not reachable through the proxy's port", function()
    local router = scene.router({ proxy = true })
    for path, item in pairs(openapi.document.paths) do
      local status = router:proxy(next(item):upper(), path:gsub("{id}", "1"), "{}").status
      assert.equal(path == "/health" and 200 or 404, status, path)
    end
  end)
end)

describe("secrets", function()
  after_each(scene.close)

  it("stay out of the log, the metrics and every listing, whatever goes wrong", function()
    local engine = scene.engine({ api_key = "secret-key" })
    local spec = ("%s,key_file=%s/key"):format(engine.url, process.temp_dir({ key = "secret-key" }))
    local env = { KVROUTE_TOKEN = "secret-token" }
    local router =
      scene.router({ "--worker", spec, proxy = true, env = env, token = "secret-token" })
    process.wait_for(function() return router:request("GET", "/ready").status == 200 end)
    local prompt, salted = events.prompt(), { model_name = "plain", cache_salt = "secret-salt" }
    prompt.tokens[1] = 987654321
    scene.rank(router, 1, { model_name = "plain" }):deliver(
      events.stored(prompt, { cache_salt = "secret-salt" }),
      events.stored(prompt, { cache_salt = "secret-salt", medium = "FS" }),
      events.stored(prompt, { cache_salt = "secret-salt", block_size = "x" })
    )
    local function chat(key)
      local messages = { { role = "user", content = "secret-prompt" } }
      local body =
        { model = "m", messages = messages, cache_salt = "secret-salt", user = "secret-user" }
      return router:proxy(
        "POST",
        "/v1/chat/completions",
        body,
        { authorization = "Bearer " .. key }
      )
    end

    assert.equal(8, router:route(prompt.tokens, salted).cached_tokens)
    router:route(prompt.tokens, { model_name = "plain", session = "secret-user", reserve = true })
    assert.equal(200, chat("secret-key").status)
    assert.equal(401, chat("secret-but-wrong").status)
    router:proxy("POST", "/v1/completions", '{"model": "m", "prompt": "secret-prompt')
    router:request("POST", "/route", '{"token_ids": [987654321, secret-prompt')
    router:request("GET", "/secret-path?secret-query", nil, { authorization = "Bearer secret" })
    router:request("GET", "/workers", nil, { authorization = "Bearer secret" })
    engine:kill()
    assert.is_true(chat("secret-key").status >= 500)

    local paths = { "/metrics", "/workers", "/policy", "/history", "/decisions" }
    for _, decision in ipairs(router:call("GET", "/decisions")) do
      paths[#paths + 1] = "/decisions/" .. decision.id
    end
    assert.is_true(#paths >= 9)
    for _, path in ipairs(paths) do
      local shown = router:request("GET", path).body .. router:log()
      assert.not_matches("secret", shown)
      assert.not_matches("987654321", shown)
    end
  end)
end)
