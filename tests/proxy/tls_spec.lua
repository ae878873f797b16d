local Daemon = require("tests.support.daemon")
local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")
local tls = require("tests.support.tls")

describe("the proxy over TLS", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local function curl(...)
    return process.run({ "curl", "--silent", "--show-error", "--noproxy", "*", ... })
  end

  it("streams to curl, over TLS 1.2 and 1.3", function()
    rig:fleet(1, nil, { tls = true })
    local body = http.encode(Rig.chat("Hi", { stream = true }))
    local url = rig.router.proxy_url .. Rig.CHAT
    for _, version in ipairs({ "1.2", "1.3" }) do
      local status, output, log =
        curl("--cacert", tls.files(), "--tls-max", version, "-d", body, url)
      assert.equal(0, status, log)
      assert.matches("data: %[DONE%]\n\n$", output)
    end
  end)

  it("tells a plain client what is wrong, and logs why a handshake failed", function()
    rig:fleet(1, nil, { tls = true })
    local _, output = curl("http://127.0.0.1:" .. rig.router.proxy_port .. "/v1/models")

    assert.matches("use https://", http.decode(output).error.message)
    rig.router:wait_for_log("a TLS handshake failed: the client spoke plain HTTP")
    assert.equal(1, rig.router:metric("kvroute_http_refusals_total", "tls_handshake"))
  end)

  it("takes up a renewed certificate, and keeps its open connections", function()
    local folder = process.temp_dir()
    local cert, key = folder .. "/tls.crt", folder .. "/tls.key"
    process.run({ "cp", (tls.files()), select(2, tls.files()), folder })
    local everywhere = tls.everywhere
    tls.everywhere = false -- or the shared certificate's flags would override these
    finally(function() tls.everywhere = everywhere end)
    rig:fleet(1, nil, { "--tls", "proxy", "--tls-cert", cert, "--tls-key", key })
    local client = rig:connect()

    tls.make(folder)
    process.wait_for(function()
      return curl("--cacert", cert, rig.router.proxy_url .. "/health") == 0
    end, "the new certificate")
    assert.equal(200, client:request("POST", Rig.CHAT, Rig.chat("Hi")).status)
  end)

  it("relays to an https:// worker that its CA file vouches for", function()
    rig:fleet(1, nil, { tls = true }) -- this router passes for the engine
    local url = rig.router.proxy_url
    local front = Daemon.start({ "--worker", url .. ",ca_file=" .. tls.files(), proxy = true })
    finally(function() front:stop() end)
    process.wait_for(function() return front:worker(url).health == "up" end, "the worker")

    local body = Rig.chat(Rig.words("a", 20000), { stream = true })
    local reply = front:proxy("POST", Rig.CHAT, body)
    assert.same({ 200, true }, { reply.status, reply.complete })
    assert.equal(url, reply.headers["x-kvroute-worker"])
  end)

  it("names the cause when it cannot trust a worker", function()
    rig:fleet(1, nil, { tls = true })
    local front = Daemon.start({ "--worker", rig.router.proxy_url, proxy = true })
    finally(function() front:stop() end)

    front:wait_for_log("the TLS handshake failed: self%-signed certificate")
  end)
end)
