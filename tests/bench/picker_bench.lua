-- The CPU time of a request, and of a streamed chunk, behind a real Envoy: the picker's, Envoy's,
-- and Envoy's with no picker at all. Requests go one at a time, so nothing is batched.

local Gateway = require("tests.gateways.gateway")
local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")

local REQUESTS, STREAMS, STREAM_TOKENS, PROMPT_WORDS = 3000, 16, 1000, 500
local DUPLEX = "FULL_DUPLEX_STREAMED"

if not Gateway.envoy then
  print("skipped: it needs envoy on the PATH, or in $ENVOY")
  return
end

local function cpu_us(pid)
  local _, out = process.run({ "sh", "-c", ("cat /proc/%d/task/*/schedstat"):format(pid) })
  local total = 0
  for ns in out:gmatch("(%d+) %d+ %d+") do
    total = total + ns / 1000
  end
  return total
end

local rig = Rig.new()
local engine = rig:fleet(1, { token_ms = 0 }, { "--picker", "127.0.0.1:0", "--tls", "picker" })
local prompt = Rig.words("t", PROMPT_WORDS)

local function send_requests(gateway, count)
  local connection = assert(http.connect(gateway.port))
  local body = http.encode(Rig.chat(prompt, { max_tokens = 1 }))
  for _ = 1, count or REQUESTS do
    assert(connection:request("POST", Rig.CHAT, body).status == 200)
  end
  connection:close()
  return count or REQUESTS
end

local function read_streams(gateway)
  engine:set({ token_ms = 2 })
  local connections, events = {}, 0
  for i = 1, STREAMS do
    connections[i] = gateway:open(Rig.chat(prompt, { stream = true, max_tokens = STREAM_TOKENS }))
  end
  for _, connection in ipairs(connections) do
    events = events + select(2, connection:read().body:gsub("data: ", ""))
    connection:close()
  end
  engine:set({ token_ms = 0 })
  return events
end

local function measure(gateway, load)
  local picker_us, envoy_us = cpu_us(rig.router.pid), cpu_us(gateway.process.pid)
  local count = load(gateway)
  return (cpu_us(rig.router.pid) - picker_us) / count,
    (cpu_us(gateway.process.pid) - envoy_us) / count
end

local header = "{key: x-gateway-destination-endpoint, value: '127.0.0.1:" .. engine.port .. "'}"
local SETUPS = {
  { "no picker", {
    { "{remove: [%l-]+}", "{append: {header: " .. header .. "}}" },
    { "name: pick\n", "name: pick\n                    disabled: true\n" },
  } },
  { "duplex", Gateway.modes(DUPLEX, DUPLEX) },
  { "buffered, streamed", Gateway.modes("BUFFERED", "STREAMED") },
  { "replies bypassed", Gateway.modes(DUPLEX, "NONE") },
}

print(("%-20s %18s %18s"):format("CPU in us", "a request", "a chunk"))
print(("%-20s %9s %8s %9s %8s"):format("", "kvroute", "Envoy", "kvroute", "Envoy"))
for _, setup in ipairs(SETUPS) do
  local gateway = Gateway.start_ext_proc(rig.router, setup[2])
  send_requests(gateway, 100)
  local picker_us, envoy_us = measure(gateway, send_requests)
  print(("%-20s %9.1f %8.1f %9.1f %8.1f"):format(setup[1], picker_us, envoy_us,
    measure(gateway, read_streams)))
  gateway:stop()
end
rig:stop()
process.clean_up()
