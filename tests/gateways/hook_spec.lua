-- The hook's own routes. recipes_spec.lua has the real gateways.

local Gateway = require("tests.gateways.gateway")
local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")

describe("the hook", function()
  local rig = Rig.new()
  local engine, port

  before_each(function()
    engine = rig:fleet(1, {}, { "--hook", "127.0.0.1:0" })
    port = Gateway.port_of(rig.router, "hook")
  end)
  after_each(function() rig:stop() end)

  local function pick(headers)
    return http.request(port, "POST", "/pick" .. Rig.CHAT, Rig.chat("hi"), headers)
  end

  it("books a request until its reservation is released, once", function()
    local reply = pick()
    local reservation = "/reservations/" .. reply.headers["x-kvroute-reservation"]
    assert.equal("127.0.0.1:" .. engine.port, reply.headers["x-gateway-destination-endpoint"])
    assert.equal("", reply.body)
    assert.is_true(rig:load().pending_prefill_tokens > 0)

    assert.equal(200, http.request(port, "POST", reservation .. "/prefill_complete").status)
    assert.same({ 1, 0 }, { rig:load().active_requests, rig:load().pending_prefill_tokens })
    assert.equal(400, http.request(port, "DELETE", reservation .. "?status=fine").status)
    assert.equal(200, http.request(port, "DELETE", reservation).status)
    assert.equal(0, rig:load().active_requests)
    assert.equal(404, http.request(port, "DELETE", reservation).status)
  end)

  it("releases a reservation after its time, and does not blame the engine", function()
    for _ = 1, 8 do
      pick({ ["x-kvroute-ttl-s"] = "1" })
    end
    rig:await_active(0)

    assert.equal(8, rig.router:metric("kvroute_hook_expired_total"))
    assert.equal(8, rig.router:metric("kvroute_proxy_requests_total", 'outcome="ok"'))
  end)

  it("names the cause of a bad question", function()
    assert.matches("from 1 to 86400", pick({ ["x-kvroute-ttl-s"] = "0" }).json.error.message)
    assert.matches("put /pick before", http.request(port, "POST", Rig.CHAT, {}).json.error.message)
    assert.equal(404, http.request(port, "GET", "/reservations/1").status)
  end)

  it("stops cleanly with a reservation open", function()
    pick()
    rig.router:stop()
    assert.equal(0, rig.router:wait())
  end)
end)
