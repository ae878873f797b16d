-- libzmq through the FFI: as much of it as specs need.

local ffi = require("ffi")

ffi.cdef([[
void *zmq_ctx_new(void);
int zmq_ctx_set(void *context, int option, int value);
void *zmq_socket(void *context, int type);
int zmq_close(void *socket);
int zmq_bind(void *socket, const char *endpoint);
int zmq_connect(void *socket, const char *endpoint);
int zmq_setsockopt(void *socket, int option, const void *value, size_t size);
int zmq_getsockopt(void *socket, int option, void *value, size_t *size);
int zmq_send(void *socket, const void *data, size_t size, int flags);
int zmq_msg_init(void *message);
int zmq_msg_recv(void *message, void *socket, int flags);
void *zmq_msg_data(void *message);
int zmq_msg_more(const void *message);
const char *zmq_strerror(int number);
]])

-- Loaded globally, so that it is never unloaded under its own threads.
ffi.load("libzmq.so.5", true)
local C = ffi.C

local TYPES = { SUB = 2, DEALER = 5, ROUTER = 6, XPUB = 9 }
local LINGER, SUBSCRIBE, SNDHWM, RCVHWM, LAST_ENDPOINT, XPUB_VERBOSE = 17, 6, 23, 24, 32, 40
local MAX_SOCKETS, DONTWAIT, SNDMORE = 2, 1, 2

local context = C.zmq_ctx_new()
C.zmq_ctx_set(context, MAX_SOCKETS, 8192)
local frame = ffi.new("uint64_t[8]")
C.zmq_msg_init(frame)

local function failure()
  return ffi.string(C.zmq_strerror(ffi.errno()))
end

local zmq = {}
local Socket = {}
Socket.__index = Socket

--- `kind` is "SUB", "XPUB", "DEALER" or "ROUTER". Its queues have no limit, and a SUB takes every
--- topic.
function zmq.socket(kind)
  local handle = C.zmq_socket(context, TYPES[kind])
  assert(handle ~= nil, failure())
  for option, value in pairs({ [LINGER] = 0, [SNDHWM] = 0, [RCVHWM] = 0, [XPUB_VERBOSE] = 1 }) do
    C.zmq_setsockopt(handle, option, ffi.new("int[1]", value), ffi.sizeof("int"))
  end
  if kind == "SUB" then
    C.zmq_setsockopt(handle, SUBSCRIBE, "", 0)
  end
  return setmetatable({ handle = ffi.gc(handle, C.zmq_close) }, Socket)
end

--- Returns the endpoint with its port, or nil and why. The default is a free loopback port.
function Socket:bind(endpoint)
  if C.zmq_bind(self.handle, endpoint or "tcp://127.0.0.1:*") ~= 0 then
    return nil, failure()
  end
  local name = ffi.new("char[256]")
  C.zmq_getsockopt(self.handle, LAST_ENDPOINT, name, ffi.new("size_t[1]", 256))
  return ffi.string(name)
end

function Socket:connect(endpoint)
  assert(C.zmq_connect(self.handle, endpoint) == 0, failure())
  return self
end

--- `frames` is a list of strings.
function Socket:send(frames)
  for i, data in ipairs(frames) do
    assert(C.zmq_send(self.handle, data, #data, i < #frames and SNDMORE or 0) >= 0, failure())
  end
end

--- Returns the next message's frames, or nil if none has come.
function Socket:receive()
  local frames = {}
  repeat
    local size = C.zmq_msg_recv(frame, self.handle, DONTWAIT)
    if size < 0 then
      return nil
    end
    frames[#frames + 1] = ffi.string(C.zmq_msg_data(frame), size)
  until C.zmq_msg_more(frame) == 0
  return frames
end

function Socket:close()
  if self.handle then
    C.zmq_close(ffi.gc(self.handle, nil))
    self.handle = nil
  end
end

return zmq
