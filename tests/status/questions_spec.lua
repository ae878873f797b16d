-- The status page, asked what an operator asks.

local Browser = require("tests.support.browser")
local Rig = require("tests.proxy.rig")
local events = require("tests.support.events")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

if not Browser.installed() then
  return pending("the status page's answers (needs chromium and chromium-driver)")
end

describe("the status page", function()
  local rig = Rig.new()
  local browser

  lazy_setup(function() browser = Browser.start() end)
  lazy_teardown(function() browser:stop() end)
  after_each(function()
    browser:open("about:blank")
    browser:errors()
    rig:stop()
    scene.close()
  end)

  local function policy(files)
    return "--policies", process.temp_dir(files)
  end

  --- Waits until the element holds each of the texts.
  local function sees(selector, ...)
    for _, words in ipairs({ ... }) do
      browser:wait_for_text(selector, words)
    end
  end

  local function first_worker()
    return browser:text("#workers tr[data-id] td")
  end

  describe("says why a request went where it did", function()
    it("found by the client's id, with its timeline and every try", function()
      local failing, sound = rig:engine({ fail_status = 500 }), rig:engine()
      failing.spec, sound.spec = ",labels.zone=east", ",labels.zone=west"
      rig:serve({ score = "return { score = function(w) return w.labels.zone == 'east' and 1 or 0"
        .. " end }" })
      local headers = { ["x-request-id"] = "a&b #1/é" }
      local reply = rig:post(Rig.chat("Hi", { stream = true }), nil, headers)
      browser:open(rig.router.url)

      browser:submit("#search-id", "a&b #1/é")
      sees("#found .timeline", "Tokens", "Queue", "First token",
        failing.url .. ", 500, engine error", sound.url .. ", 200, ok")
      sees("#found", "Try 1: 2 candidates. The highest score won.", "zone=east")
      sees("#found", "Try 2: 1 candidate")
      sees("#decisions", sound.url .. " after 1 other try")

      local link = browser:run('return document.querySelector("#decisions a").href')
      assert.matches(reply.headers["x-kvroute-request-id"] .. "$", link)
      browser:open("about:blank")
      browser:open(link)
      sees("#found", "a&b #1/é")
      assert.same({}, browser:errors())
      browser:submit("#search-id", "absent")
      sees("#found", "No request here has the id absent")
    end)

    it("with enough digits to tell the winner, its ties, and how many stood", function()
      local score = "return { score = function(w) return w.instance_id <= 3 and 7.000001 or 7 end }"
      local router =
        scene.router({ "--config", scene.fleet_file(300), policy({ ["score.lua"] = score }) })
      browser:open(router.url .. "/#request=" .. router:route({ 1 }).decision_id)

      sees("#found", "300 candidates. The winner tied with 2 others.", "(tied)\t7.000001", "\t7")
      browser:click("#found [data-expand]")
      sees("#found", "\n300\t7")
    end)

    it("or why no worker took it, and that it waits in the queue", function()
      local reason = ("a long reason "):rep(15) .. "and its end"
      rig:fleet(1, nil, { policy({
        ["request.lua"] = ([[return { accept = function(request)
          request.tenant = "search"
          if request:field("refuse") then return nil, %q end
        end }]]):format(reason),
        ["queue.lua"] = "return { hold = function(_, request) return request.stream end }",
      }) })
      rig:post(Rig.chat("Hi", { refuse = true }))
      local served = rig:post(Rig.chat("Hi")).headers["x-kvroute-request-id"]
      rig:open(Rig.chat("Hi", { stream = true }), nil, { ["x-request-id"] = "held" })
      browser:open(rig.router.url .. "/#request=held")

      sees("#decisions", "refused: " .. reason, "in the queue", served)
      sees("#found", "still waiting")
      sees("#tiles", "In the queue\n1\n")
      sees("#tenants", "search\t0\t1\t")
      browser:run('document.getElementById("decision-filter").selectedIndex = 1')
      process.wait_for(function() return not browser:text("#decisions"):find(served) end)
      sees("#decisions", reason)
    end)

    it("with both legs of a pair", function()
      local prefiller, decoder = rig:engine({ nixl = true }), rig:engine({ nixl = true })
      prefiller.spec, decoder.spec = ",role=prefill", ",role=decode"
      rig:serve({ score = "return { split = function() return true end }" })
      local id = rig:post(Rig.chat(Rig.words("a", 200))).headers["x-kvroute-request-id"]
      browser:open(rig.router.url .. "/#request=" .. id)

      sees("#decisions", prefiller.url .. " → " .. decoder.url)
      sees("#found .timeline", ", prefill", ", decode")
      sees("#workers", prefiller.url .. "\tm\tprefill", decoder.url .. "\tm\tdecode")
    end)
  end)

  describe("says which worker is in trouble", function()
    it("among 300, by filtering, sorting and paging", function()
      local edit = 'worker.labels = { zone = "z" .. i % 100 }; worker.routing_group = "g" .. i % 2'
      local router = scene.router({ "--config", scene.fleet_file(300, edit) })
      browser:open(router.url)

      sees("#tiles", "0 of 300")
      assert.equal("0 of 300", browser:text("#tiles .bad"))
      sees("#warnings", "300 ranks")
      assert.equal(1, browser:run('return document.querySelectorAll("#warnings p").length'))
      for _ = 1, 11 do
        browser:click("#next-page")
      end
      assert.same({ "276–300 of 300", "276" }, { browser:text("#worker-range"), first_worker() })

      browser:click('[data-sort="Worker"]')
      assert.equal("1", first_worker())
      browser:click('[data-sort="Worker"]')
      assert.equal("300", first_worker())

      browser:submit("#worker-filter", "ZONE=z57 g1")
      assert.equal(3, browser:run('return document.querySelectorAll("#workers [data-id]").length'))
      browser:click("#workers [data-id]")
      sees("#workers .detail", "zone=z57", "g1", "/events, not connected", "t257")
      assert.same({}, browser:errors())
    end)

    it("when it rests, or is both drained and down", function()
      local failing, dead = rig:engine({ fail_status = 500 }), rig:engine()
      rig:engine()
      failing.spec = ",labels.first=yes"
      rig:serve({
        config = "{ outlier_failures = 1, outlier_rest_s = 200 }",
        score = "return { score = function(w) return w.labels.first and 1 or 0 end }",
      })
      rig:post(Rig.chat("Hi"))
      rig.router:call("POST", "/drain", { url = dead.url })
      dead:kill()
      browser:open(rig.router.url)

      sees("#workers", failing.url .. "\tm\tresting", dead.url .. "\tm\tdown, draining")
      sees("#tiles", "1 of 3", "1 down, 1 resting, 1 draining")
    end)

    it("with long names whole and ids exact, on a narrow screen too", function()
      local model = ("long-name-"):rep(15)
      local edit = ('worker.instance_id = "1844674407370955161" .. i; worker.model = %q .. i')
      local router = scene.router({ "--config", scene.fleet_file(2, edit:format(model)) })
      local id = router:route({ 1 }, { model_name = model .. 2 }).decision_id
      router:call("POST", "/unregister", '{"instance_id": 18446744073709551612}')
      browser:open(router.url .. "/#request=" .. id)

      sees("#found .chosen", "18446744073709551612 ✓")
      sees("#workers", "18446744073709551611\t" .. model .. 1)
      sees("#decisions", model .. 2)
      browser:resize(600, 900)
      finally(function() browser:resize(1280, 1100) end)
      assert.same({}, browser:run([[
        return [document.documentElement, ...document.querySelectorAll(".card > div, td")]
          .filter((node) => node.scrollWidth > node.clientWidth + 1)
          .map((node) => node.outerHTML)]]))
    end)
  end)

  describe("never looks live when it is not", function()
    it("while the router stalls, and recovers at once", function()
      local router = scene.router()
      browser:open(router.url)
      sees("#connection", "live")

      router:signal("STOP")
      finally(function() router:signal("CONT") end)
      sees("#connection", "no answer")
      assert.is_true(browser:run('return document.querySelector("main").matches(".stale")'))
      -- Each delay that the page asks for is noted, so that no clock is needed here.
      browser:run([[
        const real = setTimeout;
        window.delays = [];
        window.setTimeout = (run, ms) => real(run, ms, run === poll && delays.push(ms))]])
      router:signal("CONT")
      sees("#connection", "live")
      assert.is_true(browser:run("return delays.length > 0 && Math.max(...delays) <= 3000"))
    end)

    it("while text is selected", function()
      local router = scene.router()
      browser:open(router.url)
      sees("#workers", "None yet")

      browser:run('getSelection().selectAllChildren(document.getElementById("workers"))')
      scene.rank(router, 77)
      sees("#tiles", "of 1")
      assert.matches("None yet", browser:text("#workers"))
      assert.matches("paused", browser:run(
        'return getComputedStyle(document.getElementById("workers"), "::after").content'))
      browser:run("getSelection().removeAllRanges()")
      sees("#workers:not(.paused)", "77")
    end)

    it("while the shadow is broken", function()
      local shadow = process.temp_dir({ ["score.lua"] = [[return { score = function(_, request)
        return request.prompt_tokens == 3 and error("not three") or 1
      end }]] })
      local router = scene.router({ "--config", scene.fleet_file(1), "--shadow", shadow })
      browser:open(router.url)
      sees("#policy", "No errors")

      router:route({ 1, 2, 3 })
      sees("#policy", "The shadow's last error", "not three")
      process.write_file(shadow .. "/score.lua", "return {{")
      sees("#policy", "The last edit of the shadow was refused")
      assert.is_nil(browser:text("#policy"):find("No errors"))
    end)
  end)

  it("shows rates, failures and the time to first token", function()
    local engine = rig:fleet(1, nil, { config = "{ no_outliers = true }" })
    browser:open(rig.router.url)

    process.wait_for(function()
      engine:set({ fail_status = 0 })
      rig:post(Rig.chat("Hi", { stream = true }))
      engine:set({ fail_status = 500 })
      rig:post(Rig.chat("Hi"))
      return browser:run([[return ["#rates .all", "#rates .failed", "#first-tokens .all"]
        .every((curve) => document.querySelector(curve))]])
    end, "three curves")
    assert.matches("First token\n[%d.]+ m?s\n", browser:text("#tiles"))
    assert.matches("^[%d.]+%%$", browser:text("#tiles .bad"))
  end)

  it("shows the hits of a gateway that only calls /route", function()
    local router, prompt = scene.router(), events.prompt(4)
    scene.rank(router, 1):deliver(events.stored(prompt:slice(1, 3)))
    browser:open(router.url)

    process.wait_for(function()
      router:route(prompt.tokens)
      return browser:text("#tiles"):find("Hits of /route, last minute\n75.0%", 1, true)
    end, function() return browser:text("#tiles") end)
    sees("#chart-legend", "/route")
  end)
end)
