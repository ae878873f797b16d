-- Each recipe of examples/gateways, in its real program.

local Gateway = require("tests.gateways.gateway")
local Puppet = require("tests.proxy.puppet")
local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")

local EVENT = 'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'
local HELD_STREAM = { Puppet.STREAM_HEAD, Puppet.HOLD, Puppet.chunk(EVENT), Puppet.HOLD,
  Puppet.chunk("data: [DONE]\n\n"), Puppet.STREAM_END }
local POLICY = [[return { accept = function(request)
  if request.tenant == "greedy" then
    return nil, "over its quota", { status = 429, retry_after_s = 7 }
  elseif request.tenant == "private" then
    request.cache_salt = "secret"
  end
end }]]

local function ext_proc(request_mode, response_mode)
  return function(router)
    return Gateway.start_ext_proc(router, Gateway.modes(request_mode, response_mode))
  end
end

local DUPLEX = "FULL_DUPLEX_STREAMED"
local RECIPES = {
  { "Envoy, duplex", "envoy", ext_proc(DUPLEX, DUPLEX), edits = true, sees = "pieces" },
  { "Envoy, buffered", "envoy", ext_proc("BUFFERED", "STREAMED"), edits = true, sees = "pieces" },
  { "Envoy, with replies bypassed", "envoy", ext_proc(DUPLEX, "NONE"), edits = true, sees = "end" },
  { "Envoy's ext_authz", "envoy", Gateway.start_ext_authz },
  { "nginx", "nginx", Gateway.start_nginx, edits = true, sees = "pieces" },
  { "HAProxy", "haproxy", Gateway.start_haproxy, sees = "pieces" },
}

local function describe_recipe(recipe)
  local rig = Rig.new()
  local gateway, first, second, puppet, log

  setup(function()
    first, second = rig:engine(), rig:engine()
    puppet = rig:puppet({ ["/v1/models"] = Puppet.models("vllm", "scripted") })
    local directory = process.temp_dir({ ["request.lua"] = POLICY })
    log = process.temp_dir() .. "/access.log"
    rig:serve({ "--picker", "127.0.0.1:0", "--tls", "picker", "--hook", "127.0.0.1:0",
      "--policies", directory, "--access-log", log })
    gateway = recipe[3](rig.router)
  end)
  after_each(function() rig:await_active(0) end)
  teardown(function()
    gateway:stop()
    rig:stop()
  end)

  local function scripted(steps, content)
    puppet:set({ [Rig.CHAT] = steps })
    return Rig.chat(content or "hi", { model = "scripted" })
  end

  local function last_seen()
    local seen = puppet:seen(Rig.CHAT)
    return seen[#seen]
  end

  local function await_result(id)
    return process.wait_for(function()
      local line = process.read_file(log):match('[^\n]*"' .. id .. '"[^\n]*\n')
      return line and http.decode(line)
    end, "the access log's line")
  end

  it("sends a chat to the engine that has it", function()
    for i, engine in ipairs({ first, second, second, first }) do
      local chat = Rig.chat(Rig.words("topic" .. i, 600))
      engine:request("POST", Rig.CHAT, chat)
      rig:settle()
      local before = engine:stats().completed

      assert.equal(200, gateway:post(chat).status)
      assert.equal(before + 1, engine:stats().completed)
    end
  end)

  it("passes a large body and its reply unchanged", function()
    local body = http.encode(scripted({ Puppet.reply({ text = ("b"):rep(90000) }) },
      ("a"):rep(1500000)))

    assert.equal(90000, #gateway:post(body).json.text)
    assert.is_true(last_seen().body == body)
  end)

  it("lists the models, or has an engine do so", function()
    assert.equal("list", gateway:request("GET", "/v1/models").json.object)
  end)

  it("never lets a client name a destination, a prefiller or a rank", function()
    gateway:post(scripted({ Puppet.reply({}) }), {
      ["x-gateway-destination-endpoint"] = "127.0.0.1:" .. first.port,
      ["x-prefiller-host-port"] = "127.0.0.1:" .. first.port,
      ["x-data-parallel-rank"] = "7",
      ["x-mine"] = "kept",
    })
    local headers = last_seen().headers

    assert.equal("kept", headers["x-mine"])
    assert.equal("127.0.0.1:" .. puppet.port, headers["x-gateway-destination-endpoint"])
    assert.is_nil(headers["x-prefiller-host-port"])
    assert.is_nil(headers["x-data-parallel-rank"])
  end)

  it("gives the client a policy's refusal of its tenant", function()
    local reply = gateway:post(Rig.chat("hi"), { ["x-llm-d-inference-fairness-id"] = "greedy" })

    assert.equal(429, reply.status)
    assert.equal("7", reply.headers["retry-after"])
    assert.matches("over its quota", reply.json.error.message)
  end)

  it("gives 503 with no worker", function()
    local id = ('{"instance_id":%d}'):format(rig.router:worker(puppet.url).instance_id)
    rig.router:call("POST", "/drain", id)
    local status = gateway:post(scripted({ Puppet.reply({}) })).status
    rig.router:call("POST", "/undrain", id)

    assert.equal(503, status)
  end)

  it(recipe.edits and "applies a policy's salt" or "refuses a body that needs a salt", function()
    local count = #puppet:seen(Rig.CHAT)
    local reply = gateway:post(scripted({ Puppet.reply({}) }),
      { ["x-gateway-inference-fairness-id"] = "private" })

    if recipe.edits then
      assert.equal(200, reply.status)
      assert.equal("secret", http.decode(last_seen().body).cache_salt)
    else
      assert.is_true(reply.status > 500)
      assert.equal(count, #puppet:seen(Rig.CHAT))
    end
  end)

  if not recipe.sees then
    return
  end

  it("books a stream until its end, and its prefill until its first output", function()
    local connection = gateway:open(scripted(HELD_STREAM), { ["x-request-id"] = "whole" })
    assert.equal(200, connection:read_head().status)
    assert.equal(recipe.sees == "pieces", rig:load().pending_prefill_tokens > 0)

    puppet:release()
    assert.equal(EVENT, connection:read_chunk())
    process.wait_for(function() return rig:load().pending_prefill_tokens == 0 end, "no prefill")
    assert.equal(1, rig:load().active_requests)

    puppet:release()
    repeat until assert(connection:read_chunk()) == ""
    connection:close()
    local line = await_result("whole")
    assert.same({ "ok", 200 }, { line.result, line.status })
  end)

  it("releases the load of a client that leaves", function()
    local connection = gateway:open(scripted(HELD_STREAM), { ["x-request-id"] = "left" })
    connection:read_head()
    connection:close()

    assert.equal(recipe.sees == "pieces" and "cancelled" or "ok", await_result("left").result)
  end)
end

for _, recipe in ipairs(RECIPES) do
  if Gateway[recipe[2]] then
    describe(recipe[1], function() describe_recipe(recipe) end)
  else
    pending(("%s (needs %s; see docs/gateways.md)"):format(recipe[1], recipe[2]))
  end
end

local with_envoy = Gateway.envoy and it or pending
with_envoy("Envoy's override_host retries down the list, and the load follows", function()
  local rig = Rig.new()
  local failing = rig:puppet({ [Rig.CHAT] = { Puppet.reply({}, 503) } })
  local working = rig:puppet({ [Rig.CHAT] = HELD_STREAM })
  failing.spec, working.spec = ",labels.score=2", ",labels.score=1"
  rig:serve({ "--picker", "127.0.0.1:0", "--tls", "picker", "--picker-endpoints", "2",
    score = "return { score = function(worker) return tonumber(worker.labels.score) end }" })
  local endpoint = "{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: %d}}}}"
  local policy = process.read_file("docs/gateways.md")
    :match("```yaml\n(load_balancing_policy.-)```")
  local gateway = Gateway.start_ext_proc(rig.router, {
    { "timeout: 0s", "timeout: 0s, retry_policy: {retry_on: 5xx}" },
    { "type: ORIGINAL_DST.*", policy:gsub("\n", "\n      ")
      .. ("load_assignment: {cluster_name: engines, endpoints: [{lb_endpoints: [%s, %s]}]}")
      :format(endpoint:format(working.port), endpoint:format(failing.port)) },
  })
  finally(function()
    gateway:stop()
    rig:stop()
  end)

  local connection = gateway:open(Rig.chat("hi"))
  assert.equal(200, connection:read_head().status)
  assert.equal(1, #failing:seen(Rig.CHAT))
  assert.equal(0, rig.router:listener(failing.url).load.active_requests)
  assert.equal(1, rig.router:listener(working.url).load.active_requests)
  connection:close()
end)
