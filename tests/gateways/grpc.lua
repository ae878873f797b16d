-- A bare gRPC client, which stands in a gateway's place and can misbehave. Messages are strings of
-- protobuf: `field` builds them, and `dig` reads them.

local ffi = require("ffi")
local socket = require("socket")

ffi.cdef([[
typedef struct { char *name, *value; size_t name_size, value_size; uint8_t flags; } hpack_header;
int nghttp2_hd_inflate_new(void **inflater);
long nghttp2_hd_inflate_hd2(void *inflater, hpack_header *header, int *flags, const char *bytes,
                            size_t size, int is_final);
int nghttp2_hd_inflate_end_headers(void *inflater);
]])
local nghttp2 = ffi.load("nghttp2")

local DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
local END_STREAM, ACK, END_HEADERS = 1, 1, 4
local LARGE_WINDOW, FRAME_BYTES = 2 ^ 30, 16384

local grpc = { PROCESS = "/envoy.service.ext_proc.v3.ExternalProcessor/Process" }

local function big_endian(number, size)
  return size == 0 and ""
    or big_endian(math.floor(number / 256), size - 1) .. string.char(number % 256)
end

local function number_at(bytes, from, to)
  return from > to and 0 or 256 * number_at(bytes, from, to - 1) + bytes:byte(to)
end

local function varint(number)
  return number < 128 and string.char(number)
    or string.char(128 + number % 128) .. varint(math.floor(number / 128))
end

--- A number, or else the strings joined.
function grpc.field(tag, ...)
  if type(...) == "number" then
    return varint(8 * tag) .. varint(...)
  end
  local bytes = table.concat({ ... })
  return varint(8 * tag + 2) .. varint(#bytes) .. bytes
end

--- Every value of that field.
function grpc.values(message, wanted)
  local at, found = 1, {}
  local function read_varint()
    local byte = message:byte(at)
    at = at + 1
    return byte < 128 and byte or byte - 128 + 128 * read_varint()
  end
  while at <= #message do
    local key, value = read_varint(), read_varint()
    if key % 8 == 2 then
      value, at = message:sub(at, at + value - 1), at + value
    end
    found[#found + 1] = math.floor(key / 8) == wanted and value or nil
  end
  return found
end

--- The value at that path of field numbers, or nil.
function grpc.dig(message, tag, ...)
  if tag and message then
    return grpc.dig(grpc.values(message, tag)[1], ...)
  end
  return message
end

function grpc.framed(message)
  return "\0" .. big_endian(#message, 4) .. message
end

local Client, Call = {}, {}
Client.__index, Call.__index = Client, Call

function Client:write(type, flags, id, payload)
  assert(self.socket:send(
    big_endian(#payload, 3) .. string.char(type, flags) .. big_endian(id, 4) .. payload))
end

--- `window` is how many bytes each call may be sent, for good.
function grpc.connect(port, window)
  local tcp = assert(socket.connect("127.0.0.1", port))
  local self = setmetatable({ socket = tcp, calls = {}, next_id = 1 }, Client)
  local inflater = ffi.new("void *[1]")
  nghttp2.nghttp2_hd_inflate_new(inflater)
  self.inflater = inflater[0]
  tcp:settimeout(20)
  tcp:setoption("tcp-nodelay", true)
  tcp:send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
  self:write(SETTINGS, 0, 0, "\0\4" .. big_endian(window or LARGE_WINDOW, 4))
  self:write(WINDOW_UPDATE, 0, 0, big_endian(LARGE_WINDOW, 4))
  self:sync()
  return self
end

local function read_headers(self, call, bytes)
  local header, flags = ffi.new("hpack_header"), ffi.new("int[1]")
  repeat
    local used = nghttp2.nghttp2_hd_inflate_hd2(self.inflater, header, flags, bytes, #bytes, 1)
    bytes = bytes:sub(1 + assert(used >= 0 and tonumber(used)))
    if flags[0] >= 2 then
      call.headers[ffi.string(header.name, header.name_size)] =
        ffi.string(header.value, header.value_size)
    end
  until flags[0] % 2 == 1
  nghttp2.nghttp2_hd_inflate_end_headers(self.inflater)
end

--- Reads one frame, and returns its type.
function Client:pump()
  local head = assert(self.socket:receive(9))
  local size, type, flags = number_at(head, 1, 3), head:byte(4, 5)
  local payload = size > 0 and assert(self.socket:receive(size)) or ""
  local call = self.calls[number_at(head, 6, 9)] or { window = 0 }
  self.must_reconnect = self.must_reconnect or type == GOAWAY
  if type == DATA then
    call.unread = call.unread .. payload
  elseif type == HEADERS then
    read_headers(self, call, payload)
  elseif type == WINDOW_UPDATE then
    call.window = call.window + number_at(payload, 1, 4)
  elseif type == SETTINGS and flags ~= ACK then
    self.first_window = number_at(payload:match("^......%z\4(....)"), 1, 4)
    self:write(SETTINGS, ACK, 0, "")
  end
  call.is_over = call.is_over or type == RST_STREAM or (type == HEADERS and flags % 2 == END_STREAM)
  return type
end

--- Returns once the server has read all that was sent.
function Client:sync()
  self:write(PING, 0, 0, "12345678")
  repeat until self:pump() == PING
end

function Client:call(path)
  local call = { client = self, id = self.next_id, unread = "", headers = {} }
  call.window, self.calls[call.id], self.next_id = self.first_window, call, call.id + 2
  local block = ""
  for _, pair in ipairs({ { ":method", "POST" }, { ":scheme", "http" }, { ":authority", "picker" },
    { ":path", path or grpc.PROCESS }, { "content-type", "application/grpc" } }) do
    block = block .. "\0" .. string.char(#pair[1]) .. pair[1] .. string.char(#pair[2]) .. pair[2]
  end
  self:write(HEADERS, END_HEADERS, call.id, block)
  return setmetatable(call, Call)
end

function Client:close()
  self.socket:close()
end

--- Sends DATA frames of at most `frame_bytes`, within the window, until the call is over.
function Call:write(bytes, frame_bytes)
  local at = 1
  while at <= #bytes and not self.is_over do
    local piece = bytes:sub(at, at - 1 + math.min(frame_bytes or FRAME_BYTES, self.window))
    if piece == "" then
      self.client:pump()
    else
      self.client:write(DATA, 0, self.id, piece)
      at, self.window = at + #piece, self.window - #piece
    end
  end
  return self
end

function Call:send(...)
  return self:write(grpc.framed(table.concat({ ... })))
end

function Call:half_close()
  self.client:write(DATA, END_STREAM, self.id, "")
  return self
end

function Call:reset()
  self.client:write(RST_STREAM, 0, self.id, big_endian(2, 4))
end

function Call:grant_window()
  self.client:write(WINDOW_UPDATE, 0, self.id, big_endian(LARGE_WINDOW, 4))
end

--- The next message, or nil at the call's end.
function Call:read()
  while #self.unread < 5 or #self.unread < 5 + number_at(self.unread, 2, 5) do
    if self.is_over then
      return nil
    end
    self.client:pump()
  end
  local last = 5 + number_at(self.unread, 2, 5)
  local message = self.unread:sub(6, last)
  self.unread = self.unread:sub(last + 1)
  return message
end

--- Reads to the end. Returns the gRPC status and its message.
function Call:status()
  repeat until not self:read()
  return tonumber(self.headers["grpc-status"]), self.headers["grpc-message"]
end

return grpc
