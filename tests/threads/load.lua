-- Client processes that keep a proxy busy with chats that an engine has cached.

local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")
local tls = require("tests.support.tls")

local Load = {}
Load.__index = Load

--- Flags for a router that follows the cache whatever the load, so that any miss is its error.
function Load.flags()
  local score = "return { score = function(worker) return worker.credit_tokens end }"
  return "--tokens", "ask", "--policies", process.temp_dir({ ["score.lua"] = score })
end

--- Has each engine cache its own chats, and starts the clients. Every other one keeps its
--- connection alive.
function Load.start(rig, client_count)
  local bodies = {}
  for i = 1, 9 do
    bodies[i] = Rig.chat({ Rig.words("chat" .. i, 64), "Go on." })
    assert(rig.engines[i % #rig.engines + 1]:request("POST", Rig.CHAT, bodies[i]).status == 200)
  end
  rig:settle()
  local self = setmetatable({ stop_file = process.temp_dir() .. "/stop" }, Load)
  for i = 1, client_count do
    local options = { port = rig.router.proxy_port, bodies = bodies, stop_file = self.stop_file }
    options.ca_file = http.tls_ports[options.port] and tls.files() or nil
    options.keep_alive = i % 2 == 0
    local argv = { "luajit", "tests/threads/client.lua", http.encode(options) }
    self[i] = process.spawn(argv, { env = { LUA_PATH = package.path } })
  end
  return self
end

--- Waits until the router's proxy has had `count` more requests.
function Load.await_requests(router, count)
  local function requests()
    return router:metric("kvroute_http_requests_total", "proxy")
  end
  local wanted = requests() + count
  process.wait_for(function() return requests() >= wanted end, count .. " more requests")
end

--- Stops the clients. Returns the sums of `hits` and `misses`, and the list of `failures`.
function Load:stop()
  process.write_file(self.stop_file, "")
  local sums = { hits = 0, misses = 0, failures = {} }
  for _, client in ipairs(self) do
    assert(client:wait() == 0, client:log())
    local counts = http.decode(client:stdout())
    sums.hits, sums.misses = sums.hits + counts.hits, sums.misses + counts.misses
    for _, failure in ipairs(counts.failures) do
      table.insert(sums.failures, failure)
    end
  end
  return sums
end

return Load
