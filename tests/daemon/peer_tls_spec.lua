local Daemon = require("tests.support.daemon")
local http = require("tests.support.http")
local process = require("tests.support.process")
local replicas = require("tests.support.replicas")
local tls = require("tests.support.tls")

local FULL, FETCHES = replicas.PROMPT_TOKENS, "kvroute_snapshot_fetches_total"

describe("joining through an https:// peer", function()
  local engine, port

  -- The engine forgets its first batches, so only the peer knows of prompt 1.
  setup(function()
    engine = replicas.engine({ replay_batches = 4 })
    local child = replicas.own(process.spawn({
      process.binary("kvroute"), "serve", "--listen", "127.0.0.1:0", "--worker", engine.url,
      tls.flags("control"),
    }))
    port = tonumber(child:wait_for_log("control port at https://%S+:(%d+)%D", 120))
    http.tls_ports[port] = true
    local peer = setmetatable({ process = child, port = port }, Daemon)
    replicas.warm(replicas.await_ready(peer), engine, 10)
  end)

  teardown(function()
    http.tls_ports = {}
    replicas.stop_all()
  end)

  local function join(host, ...)
    local url = ("https://%s:%d"):format(host, port)
    return replicas.ready_router({ "--worker", engine.url, "--peer", url, ... })
  end

  local function assert_refused(router)
    assert.equal(0, replicas.hit(router, 1))
    assert.equal(0, router:metric(FETCHES, 'result="ok"'))
    assert.equal(1, router:metric(FETCHES, 'result="error"'))
    assert.matches("certificate", router:log())
  end

  for _, host in ipairs({ "127.0.0.1", "localhost" }) do
    it("takes the cache of a peer at " .. host .. " that --peer-ca-file vouches for", function()
      local router = join(host, "--peer-ca-file", (tls.files()))

      assert.equal(FULL, replicas.hit(router, 1))
      assert.equal(1, router:metric(FETCHES, 'result="ok"'))
    end)
  end

  it("refuses a certificate that the system's authorities do not know", function()
    assert_refused(join("127.0.0.1"))
  end)

  it("refuses a certificate that the given authority did not sign", function()
    assert_refused(join("127.0.0.1", "--peer-ca-file", (tls.make(process.temp_dir()))))
  end)
end)
