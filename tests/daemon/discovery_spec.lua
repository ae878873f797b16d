local Resolver = require("tests.support.resolver")
local process = require("tests.support.process")
local replicas = require("tests.support.replicas")

local NAME, LOOKUPS = "engines.prod.svc.cluster.test", "kvroute_discovery_lookups_total"

describe("discovery by DNS", function()
  local resolver, first

  before_each(function()
    resolver = replicas.own(Resolver.start({ [NAME] = { a = { "127.0.0.1" } } }))
    first = replicas.engine({ replay_batches = 2 })
  end)
  after_each(replicas.stop_all)

  local function url_at(host)
    return ("http://%s:%d"):format(host, first.port)
  end

  local function start(...)
    return replicas.router({
      env = { LOCALDOMAIN = "other.test svc.cluster.test", RES_OPTIONS = "ndots:5 timeout:1" },
      "--resolver", resolver.address, "--discover-interval", "0.02", ...,
    })
  end

  local function discover(...)
    return replicas.await_ready(start("--discover", url_at(NAME), ...))
  end

  local function hosts(router)
    local list = {}
    for i, worker in ipairs(router:workers()) do
      list[i] = worker.url:match("//(.*):")
    end
    table.sort(list)
    return table.concat(list, " ")
  end

  local function await_hosts(router, expected)
    process.wait_for(function() return hosts(router) == expected end, function()
      return ("%q, not %q, from %s"):format(expected, hosts(router), router.process:describe())
    end)
  end

  it("adds and removes workers, and leaves the others' caches alone", function()
    local second = replicas.engine({ host = "127.0.0.2", port = first.port })
    local router = discover()
    assert.equal("127.0.0.1", hosts(router))
    replicas.warm(router, first, 5)

    resolver:serve({ [NAME] = { a = { "127.0.0.2", "127.0.0.1", "127.0.0.2" } } })
    await_hosts(router, "127.0.0.1 127.0.0.2")
    second:await_subscribers()
    assert.equal(replicas.PROMPT_TOKENS, replicas.hit(router, 1))

    resolver:serve({ [NAME] = { a = { "127.0.0.2" } } })
    await_hosts(router, "127.0.0.2")
  end)

  it("lets a worker that has gone finish its requests", function()
    local router = discover()
    local id = router:route(replicas.prompt(1), { reserve = true }).reservation_id
    resolver:serve({})
    router:wait_for_log("have changed: it has 0")
    assert.equal("127.0.0.1", hosts(router))

    router:call("DELETE", "/reservations/" .. id)
    await_hosts(router, "")
  end)

  local FAILURES = { fails = { code = Resolver.SERVFAIL }, ["is silent"] = { silent = true } }
  for title, entry in pairs(FAILURES) do
    it("removes nobody while the resolver " .. title, function()
      local router = discover()
      resolver:serve({ [NAME] = entry })
      replicas.await_metric(router, entry.silent and 1 or 5, LOOKUPS, 'result="failed"')

      assert.equal("127.0.0.1", hosts(router))
      assert.matches("could not be looked up, so its workers stay", router:log())
    end)
  end

  it("removes nobody when only the search domain that has the name is silent", function()
    local router = replicas.await_ready(start("--discover", url_at("engines.prod")))
    resolver:serve({ [NAME] = { silent = true } })
    replicas.await_metric(router, 1, LOOKUPS, 'result="failed"')

    assert.equal(0, router:metric(LOOKUPS, 'result="none"'))
  end)

  it("looks past a search domain that fails, and takes a closing dot as given", function()
    resolver:serve({
      [NAME] = { a = { "127.0.0.1" } },
      [NAME .. ".other.test"] = { a = { "127.0.0.2" } },
      ["engines.prod.other.test"] = { code = Resolver.SERVFAIL },
    })

    await_hosts(start("--discover", url_at("engines.prod")), "127.0.0.1")
    await_hosts(start("--discover", url_at(NAME .. ".")), "127.0.0.1")
  end)

  it("finds IPv6 addresses in a search domain though the bare name fails", function()
    resolver:serve({
      [NAME] = { aaaa = { "::1" } },
      ["engines.prod"] = { code = Resolver.SERVFAIL },
    })

    await_hosts(start("--discover", url_at("engines.prod")), "[::1]")
  end)

  it("removes nobody when the resolver has gone", function()
    local router = discover()
    resolver:stop()
    replicas.await_metric(router, 5, LOOKUPS, 'result="failed"')

    assert.equal("127.0.0.1", hosts(router))
  end)

  it("follows search domains and aliases", function()
    resolver:serve({ [NAME] = { alias = true, a = { "127.0.0.1" } } })

    await_hosts(start("--discover", url_at("engines.prod")), "127.0.0.1")
  end)

  it("takes IPv6 addresses only where there is no IPv4 one", function()
    resolver:serve({ [NAME] = { a = { "127.0.0.1" }, aaaa = { "::1" } } })
    local router = discover()
    assert.equal("127.0.0.1", hosts(router))

    resolver:serve({ [NAME] = { aaaa = { "::1" } } })
    await_hosts(router, "[::1]")
  end)

  it("reads an answer that is too large for a datagram", function()
    local addresses = {}
    for i = 1, 200 do
      addresses[i] = "127.0.1." .. i
    end
    resolver:serve({ [NAME] = { a = addresses } })
    local router = start("--discover", url_at(NAME))

    replicas.await_metric(router, 200, "kvroute_discovery_addresses")
    assert.equal(200, #router:workers())
  end)

  it("moves event endpoints to each address, and keeps the other fields", function()
    local events = first.events[1]:gsub("127.0.0.1", NAME)
    local router = start("--discover", url_at(NAME) .. ",labels.zone=east,events=" .. events)
    local listener = process.wait_for(function() return router:listener(first.url) end)

    assert.equal(first.events[1], listener.endpoint)
    assert.equal("east", listener.labels.zone)
  end)

  it("gives a discovered worker its saved cache back", function()
    local path = process.temp_dir() .. "/state"
    local router = discover("--state", path)
    replicas.warm(router, first, 5)
    router:stop()

    assert.equal(replicas.PROMPT_TOKENS, replicas.hit(discover("--state", path), 1))
  end)

  it("lets a joining replica find its workers before it takes the caches", function()
    first = replicas.engine({ replay = false })
    local peer = replicas.ready_router({ "--worker", first.url })
    replicas.warm(peer, first, 5)
    resolver:serve({ [NAME] = { a = { "127.0.0.1" }, delay_s = 0.1 } })

    assert.equal(replicas.PROMPT_TOKENS, replicas.hit(discover("--peer", peer.url), 1))
  end)

  it("follows the configuration's names on a reload", function()
    resolver:serve({ [NAME] = { a = { "127.0.0.1" } }, ["b.test"] = { a = { "127.0.0.2" } } })
    local path = process.temp_dir() .. "/kvroute.lua"
    local function configure(name)
      process.write_file(path, ("return { discover = { %q } }"):format(url_at(name)))
    end
    configure(NAME)
    local router = start("--config", path)
    await_hosts(router, "127.0.0.1")

    configure("b.test")
    router:signal("HUP")
    await_hosts(router, "127.0.0.2")
  end)

  it("refuses what it cannot discover, with the cause", function()
    local function refusal(spec, address)
      local status, _, log = process.run({
        process.binary("kvroute"), "serve", "--listen", "127.0.0.1:0",
        "--discover", spec, "--resolver", address or resolver.address,
      })
      assert.not_equal(0, status)
      return log
    end

    assert.matches("is an address, not a DNS name", refusal(first.url))
    assert.matches("takes no instance_id", refusal(url_at(NAME) .. ",instance_id=3"))
    assert.matches("not an IPv4 address", refusal(url_at(NAME), "dns.test:53"))
  end)
end)
