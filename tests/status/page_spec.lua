local Browser = require("tests.support.browser")
local Daemon = require("tests.support.daemon")
local Engine = require("tests.support.engine")
local events = require("tests.support.events")
local process = require("tests.support.process")

local MARKUP = [[<img src=x onerror="document.title='owned'"><b>&amp;\n</b>]]

describe("the status page", function()
  it("is served without the token, and may load nothing from elsewhere", function()
    local router = Daemon.start({ env = { KVROUTE_TOKEN = "a-token-for-the-page" } })
    finally(function() router:stop() end)
    local first, second = router:request("GET", "/"), router:request("GET", "/")
    local policy = first.headers["content-security-policy"]

    assert.equal(200, first.status)
    assert.matches("^default%-src 'none'; script%-src 'nonce%-%x+';", policy)
    assert.are_not.equal(policy, second.headers["content-security-policy"])
    assert.equal(401, router:request("GET", "/history").status)
  end)
end)

if not Browser.installed() then
  return pending("the status page in a browser (needs chromium and chromium-driver)")
end

describe("the status page in a browser", function()
  local browser, router

  lazy_setup(function() browser = Browser.start() end)
  lazy_teardown(function() browser:stop() end)
  after_each(function()
    browser:open("about:blank")
    browser:errors()
    router:stop()
  end)

  local function start(options)
    router = Daemon.start(options)
    browser:open(router.url)
  end

  it("says what to do when there is nothing to show", function()
    start()

    browser:wait_for_text("#workers", "--worker URL")
    assert.equal("live", browser:text("#connection"))
    assert.same({}, browser:errors())
  end)

  it("follows workers, their blocks by tier, their load and refused events", function()
    local publisher, prompt = events.publisher(), events.prompt(5)
    finally(function() publisher:close() end)
    start()
    router:register({ instance_id = 7, endpoint = publisher.endpoint })
    publisher:await_subscriber()
    publisher:send(events.stored(prompt), events.stored(events.prompt(3), { medium = "CPU" }),
      events.stored(prompt, { medium = "FS" }), events.stored(prompt, { medium = "OBJ" }))
    router:route({ 1, 2, 3, 4, 5, 6, 7, 8, 9 }, { reserve = true })

    browser:wait_for_text("#refusals", "unknown_medium\t2")
    process.wait_for(function()
      return browser:text("#workers"):find("7\tm\tup\texact\t1\t9%s+5\t3\t")
    end, function() return browser:text("#workers") end)
    router:call("POST", "/drain", { instance_id = 7 })
    browser:wait_for_text("#workers", "draining")
    assert.same({}, browser:errors())
  end)

  it("draws predicted against delivered hits, and opens a decision into its candidates", function()
    local a, b = Engine.start(), Engine.start()
    finally(function() a:stop() b:stop() end)
    start({ "--worker", a.url, "--worker", b.url, proxy = true })
    a:await_subscribers()
    b:await_subscribers()
    local body = { model = "m", prompt = ("word "):rep(80), max_tokens = 1 }
    local reply
    process.wait_for(function()
      reply = router:proxy("POST", "/v1/completions", body)
      return browser:run([[
        const drawn = (name) => document.querySelector("path." + name)?.getAttribute("d");
        return Boolean(drawn("predicted")?.includes("L") && drawn("delivered")?.includes("L"))]])
    end, "two curves")
    assert.matches("Delivered hits, last minute\n%d+%.%d%%", browser:text("#tiles"))

    browser:click("#decisions tr[data-id]")
    browser:wait_for_text(".candidates", a.url)
    browser:wait_for_text(".candidates", b.url)
    assert.matches(reply.headers["x-kvroute-worker"] .. " ✓", browser:text(".chosen"), 1, true)
    browser:wait_for_text("#decisions-hint", "paused")
    browser:click("#decisions tr[data-id]")
    assert.equal("", browser:text(".candidates"))
    assert.same({}, browser:errors())
  end)

  it("shows the policy's version and its last error", function()
    local directory = process.temp_dir({ ["score.lua"] = "return {}" })
    start({ "--policies", directory })

    browser:wait_for_text("#policy", router:call("GET", "/policy").version)
    process.write_file(directory .. "/score.lua", "\nreturn {{")
    browser:wait_for_text("#policy", "score.lua:2:")
  end)

  it("shows markup in names, reasons and errors as text", function()
    local publisher = events.publisher()
    finally(function() publisher:close() end)
    local directory = process.temp_dir({
      ["gate.lua"] = 'return { gate = function() return false, "<b>\\"no\\"</b>" end }',
    })
    start({ "--policies", directory })
    router:register({ instance_id = 1, endpoint = publisher.endpoint, model_name = MARKUP })
    router:route({ 1 }, { model_name = MARKUP })
    publisher:await_subscriber()
    publisher:send(events.stored(events.prompt(1)))
    process.write_file(directory .. "/score.lua", ("error(%q)"):format(MARKUP))

    for _, part in ipairs({ "#workers", "#decisions", "#policy" }) do
      browser:wait_for_text(part, MARKUP)
    end
    browser:wait_for_text("#refusals", '<b>"no"</b>')
    assert.equal(0, browser:run('return document.querySelectorAll("img, b").length'))
  end)

  it("asks for the token, refuses a wrong one, and keeps the right one over a reload", function()
    start({ env = { KVROUTE_TOKEN = "a-token-for-the-page" } })

    browser:wait_for_text("#login", "bearer token")
    browser:submit("#token", "wröng→")
    browser:wait_for_text("#connection", "refused")
    assert.equal("", browser:text("main"))
    browser:submit("#token", "a-token-for-the-page")
    browser:wait_for_text("#workers", "None yet")
    browser:open(router.url)
    browser:wait_for_text("#workers", "None yet")
  end)

  it("says when the router is gone, and recovers when it is back", function()
    start()
    browser:wait_for_text("#connection", "live")

    router:stop()
    browser:wait_for_text("#connection", "not updating")
    router = Daemon.start({ listen = "127.0.0.1:" .. router.port })
    browser:wait_for_text("#connection", "live")
  end)
end)
