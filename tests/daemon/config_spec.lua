local events = require("tests.support.events")
local http = require("tests.support.http")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

local function config_file(source, others)
  return process.write_file(process.temp_dir(others) .. "/kvroute.lua", source)
end

local function worker(id, publisher, more)
  local entry = "{ instance_id = %s, model = 'm', events = %q, %s }"
  return entry:format(id, publisher.endpoint, more or "")
end

local function fleet(...)
  return ("return { workers = { %s } }"):format(table.concat({ ... }, ", "))
end

describe("the configuration", function()
  after_each(scene.close)

  it("sets ports, policies and workers, with paths that start from its own directory", function()
    local engine = scene.engine({ api_key = "sesame" })
    local path = config_file(
      [[
      local url = os.getenv("ENGINE")
      return {
        listen = "127.0.0.1:0",
        policies = "policy",
        token_file = "token",
        media = { FS = "disk" },
        workers = { { url, key_file = "key", labels = { zone = ("east"):upper() } } },
      }]],
      { token = "open\n", key = "sesame\n" }
    )
    local policy = path:gsub("kvroute.lua", "policy")
    process.run({ "mkdir", policy })
    process.write_file(policy .. "/score.lua", "return { score = function() return 42 end }")
    local env = { ENGINE = engine.url }
    local router = scene.router({ "--config", path, listen = false, token = "open", env = env })

    local listener = process.wait_for(function() return router:listener(engine.url) end)
    assert.same({ zone = "EAST" }, listener.labels)
    assert.equal("config", router:worker(engine.url).origin)
    assert.equal(42, router:route({ 1 }).score)
  end)

  it("yields to flags, which add to its lists", function()
    local publisher = scene.publisher()
    local path = config_file((fleet(worker(1, publisher)):gsub("{", "{ log_format = 'json',", 1)))
    local flag = "instance_id=2,model=m,labels.a=b=c,lookahead,events=" .. publisher.endpoint
    local router = scene.router({ "--config", path, "--worker", flag, "--log-format", "text" })

    assert.same({ "config", "flag" }, { router:worker(1).origin, router:worker(2).origin })
    assert.same({ a = "b=c" }, router:listener(2).labels)
    assert.matches("^%d+%-%d+%-%d+T[%d:.]+Z info: ", router:log())
  end)

  it("reads the same with a BOM, CRLF and blank lines", function()
    local source = "\n\n" .. fleet(worker('"18446744073709551615"', scene.publisher())) .. "\n\n"
    local router =
      scene.router({ "--config", config_file("\xef\xbb\xbf" .. source:gsub("\n", "\r\n")) })
    assert.equal("18446744073709551615", router:workers()[1].name)

    local broken = config_file("\xef\xbb\xbfreturn {\r\n\r\n  lisen = 1,\r\n}\r\n")
    assert.matches(":3: lisen: ", select(2, scene.refusal({ "--config", broken })))
  end)

  it("is checked by kvroute check, with the policies that it names", function()
    local function check(source, files)
      return process.run({ process.binary("kvroute"), "check", config_file(source, files) })
    end
    local sound = [==[
      local seed = { a = "{ a = 1, a = 2, \" “", b = { a = 1 }, c = [[ , a = ]] } -- , a = 3
      string.find = nil
      return { seed = seed.b.a, workers = { "http://localhost:1, model=m , drain" } }]==]
    assert.equal(0, (check(sound)))
    assert.equal(0, (check(process.read_file("docs/operating.md"):match("```lua(.-)```"))))

    local policy = process.temp_dir({ ["score.lua"] = "\nreturn { score = 1 + }" })
    local typo = "return { score = function(w)\nreturn w.dp_rank == 99 and maht.huge or 1 end }"
    local unreached = process.temp_dir({ ["score.lua"] = typo })
    for source, complaint in pairs({
      ["return {\nlisen = 1 }"] = "kvroute.lua:2: lisen: unknown key 'lisen'; did you mean",
      [("return { shadow = %q }"):format(policy)] = "score.lua:2:",
      ["return { policy_time_limit_s = 5000 }"] = "time limit",
      ["return { policies = 'absent' }"] = "kvroute.lua: policies: ",
      [("return { policies = %q }"):format(unreached)] = "score.lua:2:",
    }) do
      local status, _, errors = check(source)
      assert.equal(1, status, source)
      assert.matches(complaint, errors, 1, true)
    end
  end)

  it("gets a warning from kvroute check where the daemon would need more", function()
    for setting, warning in pairs({
      ["listen = '0.0.0.0:1'"] = "KVROUTE_TOKEN",
      ["proxy = '127.0.0.1:8090'"] = "the same address",
      ["trace_out = 'x'"] = "--trace-out needs --proxy",
      ["token_file = 'absent'"] = "absent: No such file",
      ["workers = { 'http://localhost:1,key_file=absent' }"] = "key_file",
    }) do
      local path = config_file("return { " .. setting .. " }")
      local status, _, errors = process.run({ process.binary("kvroute"), "check", path })
      assert.equal(0, status)
      assert.matches(warning, errors, 1, true)
    end
  end)

  it("is stopped in a slow pattern, and later edits still load", function()
    local path = config_file(fleet())
    local router = scene.router({ "--config", path })

    process.write_file(path, 'return { seed = ("a"):rep(1e5):find(".-.-.-.-b") }')
    router:wait_for_log("kvroute.lua: still running after 3 s", 120) -- of CPU time
    process.write_file(path, fleet(worker(1, scene.publisher())))
    process.wait_for(function() return router:worker(1) end, "the next edit")
  end)

  it("reads a pipe once, and leaves it alone on a reload", function()
    local command = 'exec "$0" "$@" < <(echo "return { seed = 1 }")'
    local router = scene.router({ "--config", "/dev/stdin", prefix = { "bash", "-c", command } })
    assert.equal("ok", router:call("POST", "/reload").status)
  end)

  it("is refused with the place of a mistake, and a suggestion", function()
    local address = scene.address()
    local function keys(text) return "return {\n" .. text .. "\n}" end
    local function second(text) return keys("workers = {\n'http://HOST',\n" .. text .. "}") end

    for source, complaint in pairs({
      [keys("lisen = 'x'")] = ":2: lisen: unknown key 'lisen'; did you mean 'listen'?",
      [keys("state_interval = 1")] = "did you mean 'state_interval_s'?",
      [keys("listen = 8090")] = ":2: listen: expected a string, found 8090",
      [keys("listen = 'localhost'")] = ":2: listen: ",
      [keys("no_auth = 'yes'")] = ":2: no_auth: expected false or true, found the string 'yes'",
      [keys("log_format = json")] = ":2: unknown name 'json'; does it lack its quotes?",
      [keys("idle_s = 0/0")] = ":2: idle_s: expected a number",
      [keys("index_mb = 1.5")] = ":2: index_mb: expected a whole number",
      [keys("media = { FS = 'tape' }")] = ":2: media.FS: expected a tier",
      [keys("media = { GPU = 'disk' }")] = ":2: media.GPU: this medium is built in",
      [keys("media = { 'FS' }")] = ":2: media: an entry has no name",
      [keys("workers = 'http://HOST'")] = ":2: workers: expected a list",
      [keys("workers = { url = 'http://HOST' }")] = ":2: workers: expected a list",
      [second("{ urll = 'x' }")] = ":4: workers[2].urll: unknown key 'urll'; did you mean 'url'?",
      [second("'ftp://HOST'")] = ":4: workers[2]: url: ",
      [second("'http://HOST/'")] = "workers[2]: it is listed twice",
      [second("{ model = 'm' }")] = "workers[2]: instance_id: missing",
      [second("{ instance_id = 2^60 }")] = ":4: workers[2].instance_id: expected a whole number",
      [second("{ labels = { a = {} } }")] = ":4: workers[2].labels.a: expected a string",
      [second("true")] = "workers[2]: expected a URL or a table",
      [keys("shutdown_timeout = 1")] = "did you mean 'shutdown_s'?",
      [keys("policy = 'x'")] = "did you mean 'policies'?",
      [keys("workers = {},\nworkers = {}")] = ":3: 'workers' is set twice, first on line 2",
      [second("{ model = 'a', --[[ } ]] model = 'b' }")] = ":4: 'model' is set twice",
      [second("'http://HOST,http://HOST'")] = ":4: workers[2]: it has two addresses",
      [keys("listen = “x”")] = ":2: there is a curly quote here",
      [keys("\194\160 seed = 1")] = ":2: there is a no-break space here",
      ["\255\254r\0e\0t\0"] = "saved as UTF-16",
      ['{ "listen": "x" }'] = "it must be Lua that ends in return {",
      ["return {\r\rlisen = 1 }"] = ":3: lisen: ",
      ["return {"] = ":1: unexpected symbol",
      ["listen = 'x'"] = ":1: 'listen' is a global",
      ["local unused = 1"] = ": it must return a table",
      ["\nio.write('x')"] = ":2: unknown name 'io'; a configuration cannot use it",
      ["\nwhile true do end"] = ":2: still running",
      ["local s = 'x' while true do s = s .. s end"] = "memory",
      ["error({})"] = "no string",
    }) do
      local status, errors =
        scene.refusal({ "--config", config_file((source:gsub("HOST", address))) })
      assert.equal(2, status, source)
      assert.matches("kvroute.lua", errors, 1, true)
      assert.matches(complaint, errors, 1, true)
    end
  end)

  it("adds, edits and removes workers on a reload, and the others keep their caches", function()
    local a, b, c, prompt = scene.publisher(), scene.publisher(), scene.publisher(), events.prompt()
    local path = config_file(fleet(worker(1, a), worker(2, b)))
    local router = scene.router({ "--config", path })
    router:settle(1, a:await_subscriber():send(events.stored(prompt)))
    scene.rank(router, 9)

    local edited = worker(1, a, "labels = { zone = 'west' }, drain = true")
    process.write_file(path, fleet(edited, worker(3, c)))
    process.wait_for(function() return router:worker(3) end, "the new worker")
    assert.is_nil(router:worker(2))
    assert.equal("api", router:worker(9).origin)
    assert.same({ "west", "draining" }, { router:listener(1).labels.zone, router:worker(1).state })
    assert.equal(8, router:query(prompt.tokens)["1"].gpu)

    process.write_file(path, fleet(worker(1, b), (worker(3, c):gsub("'m'", "'other'"))))
    router:call("POST", "/reload")
    assert.same({ b.endpoint, "up" }, { router:listener(1).endpoint, router:worker(1).state })
    assert.same({}, router:query(prompt.tokens))
    assert.equal("other", router:worker(3).model_name)
  end)

  it("lets a removed worker finish its requests, or come back meanwhile", function()
    local source = fleet(worker(1, scene.publisher()))
    local path = config_file(source)
    local router = scene.router({ "--config", path })
    local booked = router:route({ 1 }, { reserve = true })
    local function state_after(edit)
      process.write_file(path, edit)
      router:call("POST", "/reload")
      return router:worker(1).state
    end

    assert.equal("draining", state_after(fleet()))
    assert.equal("up", state_after(source))
    assert.equal("draining", state_after(fleet()))
    router:call("DELETE", "/reservations/" .. booked.reservation_id)
    process.wait_for(function() return not router:worker(1) end, "its departure")
  end)

  it("hands a bound endpoint from a worker that leaves to one that comes", function()
    local path = scene.fleet_file(20)
    local router = scene.router({ "--config", path })

    process.write_file(path, (process.read_file(path):gsub("instance_id = i", "%0 + 100")))
    router:call("POST", "/reload")
    assert.same({ 20, "t1" }, { #router:workers(), router:listener(101).topic })
  end)

  it("follows a ConfigMap's swapped link", function()
    local publisher, mount = scene.publisher(), process.temp_dir()
    local function link(source)
      process.run({ "ln", "-s", process.temp_dir({ c = source }), mount .. "/..data_tmp" })
      assert(os.rename(mount .. "/..data_tmp", mount .. "/..data"))
    end
    link(fleet(worker(1, publisher)))
    process.run({ "ln", "-s", "..data/c", mount .. "/c" })
    local router = scene.router({ "--config", mount .. "/c" })

    link(fleet(worker(2, publisher)))
    process.wait_for(function() return router:worker(2) and not router:worker(1) end, "the swap")
  end)

  it("keeps the fleet through a broken edit, and says what needs a restart", function()
    local source = fleet(worker(1, scene.publisher()))
    local path = config_file(source)
    local router = scene.router({ "--config", path })

    process.write_file(path, "return { wrokers = {} }")
    assert.matches("kvroute.lua:1: wrokers", router:request("POST", "/reload").json.error)
    assert.is_table(router:worker(1))

    process.write_file(path, (source:gsub("{", "{ index_mb = 64,", 1)))
    local config = router:call("POST", "/reload").config
    assert.same({ http.null, "index_mb" }, { config.reload_error, config.needs_restart })
    router:wait_for_log("`index_mb` takes effect only after a restart")
  end)

  it("is documented, key by key and flag by flag", function()
    local manual, count = process.read_file("docs/operating.md"), 0
    local tables = process.read_file("src/daemon/config/config.c")
      .. process.read_file("src/fleet/spec.c")
    for key in tables:gmatch('{%u+%("?([%l_]+)"?[,)]') do
      count = count + 1
      assert(manual:find("`" .. key .. "`", 1, true), key)
    end
    local _, help = process.run({ process.binary("kvroute"), "serve", "--help" })
    for flag in help:gmatch("\n  (%-%-[%l-]+) [%u%l]") do
      assert(manual:find("`" .. flag, 1, true), flag)
    end
    assert.is_true(count > 40)
  end)
end)

describe("a bad flag", function()
  after_each(scene.close)

  it("is named, with its cause", function()
    local address = scene.address()
    local url = "http://" .. address
    for complaint, arguments in pairs({
      ["did you mean --policies?"] = { "--polices", "x" },
      ["--proxy: "] = { "--proxy", "8000" },
      ["--log-format: expected 'text' or 'json'"] = { "--log-format", "xml" },
      ["--tokens: expected learn, ask or never"] = { "--tokens", "guess" },
      ["--tls: expected proxy, control"] = { "--tls", "all" },
      ["--medium: expected NAME=TIER"] = { "--medium", "FS" },
      ["--worker ftp://" .. address .. ": url: "] = { "--worker", "ftp://" .. address },
      ["did you mean 'events'?"] = { "--worker", url .. ",evnts=x" },
      ["endpoint: "] = { "--worker", url .. ",events=5557" },
      ["labels.NAME=VALUE"] = { "--worker", url .. ",labels=x" },
      ["absent.lua: No such file"] = { "--config", "absent.lua" },
    }) do
      local status, errors = scene.refusal(arguments)
      assert.equal(2, status, errors)
      assert.matches(complaint, errors, 1, true)
    end
  end)
end)

describe("a worker's ca_file in the configuration", function()
  it("is found from the file's own directory", function()
    local source = 'return { workers = { { "https://localhost:1", ca_file = "tls.crt" } } }'
    local folder = process.temp_dir({ ["kvroute.lua"] = source })
    local check = { process.binary("kvroute"), "check", folder .. "/kvroute.lua" }
    assert.equal(1, (process.run(check)))
    require("tests.support.tls").make(folder)
    assert.equal(0, (process.run(check)))
  end)
end)

describe("a flag that needs another", function()
  it("stops the start, so that no port is left open in plain text by mistake", function()
    local files = { "--tls-cert", "a", "--tls-key", "b" }
    for complaint, arguments in pairs({
      ["--tls needs --tls-cert"] = { "--tls", "control" },
      ["need each other"] = { "--tls", "control", "--tls-cert", "a" },
      ["--tls-cert needs --tls,"] = files,
      ["--tls proxy needs --proxy"] = { "--tls", "proxy", unpack(files) },
      ["--picker-health needs --picker"] = { "--picker-health", "127.0.0.1:0" },
    }) do
      local status, errors = scene.refusal(arguments)
      assert.equal(1, status, errors)
      assert.matches(complaint, errors, 1, true)
    end
  end)
end)
