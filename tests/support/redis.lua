-- A redis-server of the spec's own, on loopback, which saves nothing.

local process = require("tests.support.process")
local socket = require("socket")

local Redis = {}
Redis.__index = Redis

local function launch(self)
  self.process = process.spawn({
    "redis-server", "--bind", "127.0.0.1", "--port", self.port, "--save", "",
    "--dir", process.temp_dir(), unpack(self.arguments),
  })
  self.process:wait_for_log("Ready to accept connections")
  return self
end

--- `arguments` are further ones for redis-server.
function Redis.start(arguments)
  local port = process.free_port()
  local self = { port = port, url = "redis://127.0.0.1:" .. port, arguments = arguments or {} }
  return launch(setmetatable(self, Redis))
end

--- Sends one command, and returns the first line of the reply.
function Redis:command(...)
  local tcp = assert(socket.connect("127.0.0.1", self.port))
  tcp:send(("*%d\r\n"):format(select("#", ...)))
  for _, word in ipairs({ ... }) do
    tcp:send(("$%d\r\n%s\r\n"):format(#word, word))
  end
  local line = assert(tcp:receive("*l"))
  tcp:close()
  return line
end

function Redis:signal(name)
  self.process:signal(name)
end

function Redis:kill()
  self.process:kill()
end

function Redis:stop()
  self.process:stop()
end

--- Starts it again on the same port.
function Redis:restart()
  self:kill()
  launch(self)
end

return Redis
