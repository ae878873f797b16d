-- Returns a loopback port for a program that cannot choose its own. A socket that is bound and does
-- not listen keeps the kernel from giving the port to anyone else, and lets the program bind it.

local socket = require("socket")

local held = {}

return function()
  local tcp = socket.tcp4()
  tcp:setoption("reuseaddr", true)
  assert(tcp:bind("127.0.0.1", 0))
  held[#held + 1] = tcp
  return tonumber((select(2, tcp:getsockname())))
end
