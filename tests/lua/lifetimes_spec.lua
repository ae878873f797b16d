local kvroute = require("kvroute")
local process = require("tests.support.process")
local raises = require("tests.support.policy").raises

local function collect()
  collectgarbage()
  collectgarbage()
end

--- Each policy maps an arena of 64 MiB, which shows whether it was freed.
local function mapped_mib()
  return tonumber(process.read_file("/proc/self/status"):match("VmSize:%s*(%d+)")) / 1024
end

describe("the Lua wrappers", function()
  for name, new in pairs({
    index = kvroute.Index.new,
    relay = kvroute.Relay.new,
    router = kvroute.Router.new,
  }) do
    it(("refuse a closed %s, and close it only once"):format(name), function()
      local object = new()

      object:close()
      object:close()

      raises(("this %s is closed"):format(name), function() object:stats() end)
      object = nil
      collect()
    end)
  end

  for name, new in pairs({ policy = kvroute.Policy.load, router = kvroute.Router.new }) do
    process.with_gc64(it, pending)(("free a %s that is collected"):format(name), function()
      collect()
      local before, held = mapped_mib(), {}
      for i = 1, 8 do
        held[i] = new()
      end
      assert.is_true(mapped_mib() > before + 64 * (#held - 1))

      held = nil -- luacheck: ignore
      collect()

      assert.is_true(mapped_mib() < before + 64)
    end)
  end

  it("keep a router alive for its worker, until it is closed", function()
    local worker = kvroute.Router.new():add_worker({ instance_id = 7, model = "m" })
    collect()

    assert.equal(7, worker:info().instance_id)
    worker.owner:close()
    raises("this worker is closed", function() worker:info() end)
  end)

  it("leave a policy to the router that took it over", function()
    local router, policy = kvroute.Router.new(), assert(kvroute.Policy.load("library:lmetric"))
    local version = policy:info().version

    router:set_policy(policy)

    raises("this policy is closed, removed or handed over", function() policy:info() end)
    raises("handed over", function() router:set_shadow(policy) end)
    policy:close()
    policy = nil -- luacheck: ignore
    collect()
    assert.equal(version, router:policy_info().version)
  end)

  it("keep arguments alive while the collector runs at every step", function()
    local pause, pace = collectgarbage("setpause", 0), collectgarbage("setstepmul", 100000)
    finally(function()
      collectgarbage("setpause", pause)
      collectgarbage("setstepmul", pace)
    end)
    local relay = kvroute.Relay.new()

    for i = 1, 4 do
      local payload = kvroute.codec.encode({ events = { { type = "stored", hashes = { i },
        tokens = { i, 2 }, block_size = 2, lora_name = ("a"):rep(99) .. i } } })
      local event = relay:apply(1, kvroute.codec.decode(payload)).events[1]
      assert.same({ { i, 2 }, ("a"):rep(99) .. i }, { event.tokens, event.lora_name })
    end
  end)

  it("say that they need LuaJIT", function()
    local _, _, errors = process.run({ "luajit", "-e", "jit = nil require('kvroute.testing')" },
      { env = { LUA_PATH = package.path } })

    assert.matches("run specs with `busted %-%-lua=luajit`", errors)
  end)

  it("say where they looked for the library", function()
    local status, _, errors = process.run({ "luajit", "-e", "require('kvroute')" },
      { env = { LUA_PATH = package.path, KVROUTE_BUILD = "/nonexistent", LD_PRELOAD = false } })

    assert.equal(1, status)
    assert.matches("set KVROUTE_BUILD.*/nonexistent/libkvroute.so", errors)
  end)
end)
