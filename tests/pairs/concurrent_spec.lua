-- The connectors whose two calls run together: SGLang's, and vLLM's Mooncake.

local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")

local CHAT, HOLD = Rig.CHAT, Puppet.HOLD
local FIRST, REST = Puppet.reply({ from = "prefill" }), Puppet.reply({ from = "decode" })

local function sent(engine, count)
  local request = engine:await(CHAT, count)
  return http.decode(request.body), request
end

describe("a pair whose calls run together", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  local function sglang(mode, steps, dp_size)
    local info = { Puppet.reply({ disaggregation_mode = mode, disaggregation_bootstrap_port = 8123,
      dp_size = dp_size or 1 }) }
    return rig:puppet({ [CHAT] = steps, ["/v1/models"] = Puppet.models("sglang", "m"),
      ["/server_info"] = info, ["/model_info"] = info })
  end

  it("meets in one room on SGLang, at the prefiller's chosen rank", function()
    local prefiller, decoder = sglang("prefill", { HOLD, FIRST }, 4),
      sglang("decode", { HOLD, REST })
    rig:serve({ score = "return { score = function(w) return w.dp_rank == 2 and 1 or 0 end }" })
    local client = rig:open(Rig.chat("Hi", { bootstrap_room = 7, routed_dp_rank = 1 }))
    local ours, request = sent(prefiller)
    assert.same(ours, (sent(decoder)))
    assert.same({ "127.0.0.1", 8123, 2, "2" }, { ours.bootstrap_host, ours.bootstrap_port,
      ours.disagg_prefill_dp_rank, request.headers["x-data-parallel-rank"] })
    assert.is_true(ours.bootstrap_room ~= 7 and not ours.routed_dp_rank)
    prefiller:release()
    decoder:release()
    local reply = client:read()
    assert.same({ "decode", prefiller.url, "2" }, { reply.json.from,
      reply.headers["x-kvroute-prefill-worker"], reply.headers["x-kvroute-prefill-dp-rank"] })
  end)

  it("closes the other side of a failure, and meets again in a new room", function()
    local prefiller = sglang("prefill", { HOLD, Puppet.reply({}, 500) })
    local decoder = sglang("decode", { HOLD, REST })
    rig:serve()
    local client = rig:open(Rig.chat("Hi"))
    local room = select(2, sent(decoder)).body:match('"bootstrap_room":(%d+)')
    sent(prefiller)
    prefiller:set({ [CHAT] = { FIRST } })
    prefiller:release()
    assert.not_equal(room, select(2, sent(decoder, 2)).body:match('"bootstrap_room":(%d+)'))
    process.wait_for(function() return decoder:state().left == 1 end, "the first decode's cancel")
    decoder:release()
    assert.equal("decode", client:read().json.from)
  end)

  it("answers 503 on SGLang with no prefiller, as its decoders cannot prefill", function()
    local decoder = sglang("decode", { REST })
    rig:serve()
    local reply = rig:post(Rig.chat("Hi"))
    assert.equal(503, reply.status)
    assert.matches("prefill worker", reply.json.error.message)
    assert.same({}, decoder:seen(CHAT))
  end)

  it("shares a transfer id over Mooncake, and names the prefiller's engine", function()
    local prefiller = rig:puppet({ [CHAT] = { HOLD, FIRST },
      ["/query"] = { Puppet.reply({ ["0"] = { engine_id = "engine-7", worker_addr = {} } }) } })
    local decoder = rig:puppet({ [CHAT] = { HOLD, REST } })
    prefiller.spec = ",role=prefill,connector=mooncake,bootstrap_port=" .. prefiller.port
    decoder.spec = ",role=decode,connector=mooncake"
    rig:serve({ score = "return { split = function() return true end }" })
    process.wait_for(function() return prefiller:seen("/query")[1] end)
    rig.router:workers()

    local client = rig:open(Rig.chat("Hi", { stream = true }))
    local first, first_request = sent(prefiller)
    local second, second_request = sent(decoder)
    local id = assert(first.kv_transfer_params.transfer_id)
    assert.same({ false, 1, { do_remote_decode = true, do_remote_prefill = false,
      transfer_id = id } },
      { first.stream, first.max_tokens, first.kv_transfer_params })
    assert.same({ true, 2, { do_remote_decode = false, do_remote_prefill = true, transfer_id = id,
      remote_bootstrap_addr = prefiller.url, remote_engine_id = "engine-7" } },
      { second.stream, second.max_tokens, second.kv_transfer_params })
    assert.equal(assert(first_request.headers["x-request-id"]),
      second_request.headers["x-request-id"])
    prefiller:release()
    decoder:release()
    assert.equal("decode", client:read().json.from)
  end)
end)

describe("a fleet with no roles", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)
  local BODY = '{"model":"m","kv_transfer_params":{}}'
  local HEADERS = { ["x-prefiller-host-port"] = "p:1" }

  it("passes transfer fields on, for a sidecar or another router", function()
    local engine = rig:behind({ REST })
    rig:post(BODY, CHAT, HEADERS)
    local request = engine:await(CHAT)
    assert.same({ BODY, "p:1" }, { request.body, request.headers["x-prefiller-host-port"] })
  end)

  it("strips them with strip_transfer_fields", function()
    local engine = rig:behind({ REST }, { "--strip-transfer-fields" })
    rig:post(BODY, CHAT, HEADERS)
    local request = engine:await(CHAT)
    assert.same({ '{"model":"m"}' }, { request.body, request.headers["x-prefiller-host-port"] })
  end)
end)
