-- A DNS server on loopback, over UDP and TCP: `luajit dns_server.lua ZONE_FILE`.
-- It reads the file for each query. See resolver.lua.

local cjson = require("cjson")
local socket = require("socket")

local MAX_UDP_BYTES = 512
local TYPES = { [1] = "a", [28] = "aaaa" }
local CNAME, ANSWER_FLAGS, TRUNCATED, NXDOMAIN = 5, 0x8580, 0x0200, 3
local QUESTION_NAME = 12

local function u16(number)
  return string.char(math.floor(number / 256), number % 256)
end

local function pointer(offset)
  return u16(0xC000 + offset)
end

local function record(owner, type, data)
  return owner .. u16(type) .. u16(1) .. u16(0) .. u16(5) .. u16(#data) .. data
end

local function address_bytes(text)
  local octets = { text:match("^(%d+)%.(%d+)%.(%d+)%.(%d+)$") }
  assert(#octets == 4 or text == "::1", text)
  return #octets == 4 and string.char(unpack(octets)) or ("\0"):rep(15) .. "\1"
end

--- Returns the name, the type and the question's bytes.
local function read_question(query)
  local labels, at = {}, QUESTION_NAME + 1
  while query:byte(at) > 0 do
    labels[#labels + 1] = query:sub(at + 1, at + query:byte(at))
    at = at + query:byte(at) + 1
  end
  local type = query:byte(at + 1) * 256 + query:byte(at + 2)
  return table.concat(labels, "."):lower(), type, query:sub(QUESTION_NAME + 1, at + 4)
end

local function read_zone()
  local file = assert(io.open(arg[1]))
  local zone = cjson.decode(file:read("*a"))
  file:close()
  return zone
end

local function answer(query, max_bytes)
  local name, type, question = read_question(query)
  local entry = read_zone()[name] or { code = NXDOMAIN }
  if entry.silent then
    return nil
  end
  socket.sleep(entry.delay_s or 0)
  local records, owner = {}, pointer(QUESTION_NAME)
  if entry.alias then
    records[1] = record(owner, CNAME, "\2to\0") -- four bytes, as an address has
    owner = "\2to\0"
  end
  for _, address in ipairs(entry[TYPES[type]] or {}) do
    records[#records + 1] = record(owner, type, address_bytes(address))
  end
  local flags = ANSWER_FLAGS + (entry.code or 0)
  while QUESTION_NAME + #question + #table.concat(records) > max_bytes do
    records[#records], flags = nil, ANSWER_FLAGS + TRUNCATED
  end
  local counts = u16(1) .. u16(#records) .. u16(0) .. u16(0)
  return query:sub(1, 2) .. u16(flags) .. counts .. question .. table.concat(records)
end

local function serve_datagram(udp)
  local query, host, port = udp:receivefrom()
  local reply = query and answer(query, MAX_UDP_BYTES)
  return reply and udp:sendto(reply, host, port)
end

local function serve_connection(tcp)
  local size = tcp:receive(2)
  local query = size and tcp:receive(size:byte(1) * 256 + size:byte(2))
  local reply = query and answer(query, 65535)
  if reply then
    tcp:send(u16(#reply) .. reply)
  end
  tcp:close()
end

local listener, udp, port
repeat
  listener, udp = assert(socket.bind("127.0.0.1", 0)), socket.udp()
  port = select(2, listener:getsockname())
until udp:setsockname("127.0.0.1", port)
io.write("port ", port, "\n")
io.flush()

while true do
  local ready = socket.select({ listener, udp })
  if ready[udp] then
    serve_datagram(udp)
  end
  if ready[listener] then
    serve_connection(listener:accept())
  end
end
