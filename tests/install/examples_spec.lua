-- The deployment files in examples/, with loopback in place of the hosts that they name.

local Daemon = require("tests.support.daemon")
local Engine = require("tests.support.engine")
local http = require("tests.support.http")
local process = require("tests.support.process")

local CHAT = { model = "m", prompt = ("word "):rep(80), max_tokens = 1 }

local function example(name)
  return (assert(process.read_file("examples/" .. name)))
end

--- Fails if a pattern is missing, so that no host of the example's is ever contacted.
local function replace(text, replacements)
  for pattern, replacement in pairs(replacements) do
    local count
    text, count = text:gsub(pattern, function() return replacement end)
    assert(count > 0, "the example no longer has " .. pattern)
  end
  return text
end

local function words(text)
  local list = {}
  for word in text:gmatch("%S+") do
    list[#list + 1] = word
  end
  return list
end

local function succeed(argv)
  local status, out, err = process.run(argv)
  assert(status == 0, out .. err)
  return out .. err
end

local function await_ready(router)
  process.wait_for(function() return router:request("GET", "/ready").status == 200 end, "/ready")
end

local function it_with(program, title, test)
  if process.installed(program) then
    it(title, test)
  else
    pending(("%s (needs %s)"):format(title, program))
  end
end

describe("the systemd unit and its configuration", function()
  local kvroute = process.binary("kvroute")
  local directory

  before_each(function()
    directory = process.temp_dir({ ["kvroute.lua"] = example("kvroute.lua") })
    succeed({ kvroute, "init", directory .. "/policies" })
  end)

  local function arguments(setting)
    local line = example("kvroute.service"):match("\n" .. setting .. "=kvroute ([^\n]+)")
    return words((line:gsub("/etc/kvroute", directory):gsub("${STATE_DIRECTORY}", directory)))
  end

  it("pass the check that comes before a reload", function()
    succeed({ kvroute, unpack(arguments("ExecReload")) })
  end)

  it("start a proxy, which leaves its state when it stops", function()
    local engine = Engine.start()
    finally(function() engine:stop() end)
    process.write_file(directory .. "/kvroute.lua", replace(example("kvroute.lua"), {
      ["http://vllm[^\"]*"] = engine.url,
      ['"east", "west"'] = '"east"',
      ["1, 2 do"] = "1, 1 do",
    }))
    local router = Daemon.start({ proxy = true, unpack(arguments("ExecStart"), 2) })
    await_ready(router)

    assert.equal(200, router:proxy("POST", "/v1/completions", CHAT).status)
    assert.same({ zone = "east" }, router:listener(engine.url).labels)
    router:stop()
    assert.truthy(process.read_file(directory .. "/state"))
  end)

  it_with("systemd-analyze", "satisfy systemd", function()
    local unit = replace(example("kvroute.service"), {
      ["=kvroute %f[%l]"] = "=/bin/true ",
      ["=kill "] = "=/bin/true ",
    })
    local path = process.write_file(directory .. "/kvroute.service", unit)
    local complaints = succeed({ "systemd-analyze", "verify", "--man=no", path })
    assert.not_matches("kvroute.service", complaints)
  end)
end)

describe("the Grafana dashboard", function()
  local targets = {}
  for _, panel in ipairs(http.decode(example("grafana-dashboard.json")).panels) do
    for _, target in ipairs(panel.targets) do
      targets[#targets + 1] = target
    end
  end

  it("asks only for metrics, labels and values that the daemon has", function()
    local engine = Engine.start()
    local router = Daemon.start({ "--worker", engine.url, proxy = true })
    finally(function() router:stop() engine:stop() end)
    await_ready(router)
    router:proxy("POST", "/v1/completions", { model = "m", prompt = "a", stream = true })
    router:call("POST", "/drain", ('{"instance_id":%d}'):format(router:workers()[1].instance_id))
    assert.equal(503, router:proxy("POST", "/v1/completions", CHAT).status)
    local metrics = router:request("GET", "/metrics").body

    assert.is_true(#targets > 20)
    for _, target in ipairs(targets) do
      for name, selector in target.expr:gmatch("([%w_]+)(%b{})") do
        local family = name:gsub("_bucket$", "")
        assert(metrics:find("# TYPE " .. family .. " ", 1, true), name)
        for pair in selector:gmatch('[%w_]+="[^"]*"') do
          assert(metrics:find("\n" .. name .. "{[^\n]*" .. pair), name .. " with " .. pair)
        end
        for label in target.legendFormat:gmatch("{{([%w_]+)}}") do
          assert(label == "instance" or metrics:find("\n" .. name .. "{[^\n]*" .. label .. "="),
            name .. " by " .. label)
        end
      end
    end
  end)

  it_with("promtool", "has queries that Prometheus can parse", function()
    local rules = {}
    for i, target in ipairs(targets) do
      rules[i] = { record = "query" .. i, expr = target.expr:gsub("$__rate_interval", "1m") }
    end
    local groups = http.encode({ groups = { { name = "dashboard", rules = rules } } })
    local directory = process.temp_dir({ ["rules.yaml"] = groups:gsub("\\/", "/") })
    succeed({ "promtool", "check", "rules", directory .. "/rules.yaml" })
  end)
end)
