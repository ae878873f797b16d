-- A running `kvroute serve`, on free loopback ports.
--
--   local router = Daemon.start({ "--worker", url, proxy = true })
--   finally(function() router:stop() end) -- fails on a sanitizer's report or an unclean exit

local http = require("tests.support.http")
local process = require("tests.support.process")
local tls = require("tests.support.tls")

local Daemon = {}
Daemon.__index = Daemon

Daemon.MODEL = "m"

--- The list part of `options` is more arguments. The rest is optional:
---   proxy   true, or a port, opens the proxy at `proxy_port`
---   tls     true serves the proxy over TLS
---   listen  the control port's address; false leaves it to the configuration
---   token   sent with each request to the control port
---   env     as for process.spawn
---   prefix  words to put before the command, such as { "prlimit", "--nofile=64" }
function Daemon.start(options)
  options = options or {}
  local argv = { unpack(options.prefix or {}) }
  local function add(...)
    for _, word in ipairs({ ... }) do
      argv[#argv + 1] = word
    end
  end
  add(process.binary("kvroute"), "serve")
  if options.proxy and os.getenv("KVROUTE_IO_THREADS") then
    add("--io-threads", os.getenv("KVROUTE_IO_THREADS"))
  end
  add(unpack(options))
  if options.proxy and (options.tls or tls.everywhere) then
    add(tls.flags("proxy"))
  end
  if options.listen ~= false then
    add("--listen", options.listen or "127.0.0.1:0")
  end
  if options.proxy then
    add("--proxy", "127.0.0.1:" .. (options.proxy == true and 0 or options.proxy))
  end
  local child = process.spawn(argv, { env = options.env })
  local self = setmetatable({ process = child, pid = child.pid, token = options.token }, Daemon)
  self.port = tonumber(child:wait_for_log("control port at http://%S+:(%d+)%D", 120))
  local scheme, port = child:log():match("proxy at (https?)://%S+:(%d+)%D")
  if port then
    self.proxy_port, self.proxy_url = tonumber(port), scheme .. "://127.0.0.1:" .. port
    http.tls_ports[self.proxy_port] = scheme == "https"
  end
  self.url = "http://127.0.0.1:" .. self.port
  return self
end

for _, name in ipairs({ "log", "wait_for_log", "signal", "wait", "stop", "kill" }) do
  Daemon[name] = function(self, ...)
    if self.proxy_port and (name == "stop" or name == "kill" or name == "wait") then
      http.tls_ports[self.proxy_port] = nil -- the next server on that port may be plain
    end
    return self.process[name](self.process, ...)
  end
end

local function answered(self, reply, failure)
  return reply or error(("no reply (%s) from %s"):format(failure, self.process:describe()), 3)
end

--- Asks the control port. Returns `{status, headers, body, json}`.
function Daemon:request(method, path, body, headers)
  local fields = { authorization = self.token and "Bearer " .. self.token }
  for name, value in pairs(headers or {}) do
    fields[name:lower()] = value
  end
  return answered(self, http.request(self.port, method, path, body, fields))
end

--- Asks the proxy.
function Daemon:proxy(method, path, body, headers)
  return answered(self, http.request(self.proxy_port, method, path, body, headers))
end

--- Returns the reply's JSON, and fails unless it is a success.
function Daemon:call(method, path, body)
  local reply = self:request(method, path, body)
  if reply.status >= 300 then
    error(("%s %s: %d %s"):format(method, path, reply.status, reply.body), 2)
  end
  return reply.json
end

local function post(self, path, body, fields)
  body.model_name = Daemon.MODEL
  for name, value in pairs(fields or {}) do
    body[name] = value
  end
  return self:call("POST", path, body)
end

function Daemon:register(fields)
  return post(self, "/register", {}, fields)
end

--- Returns the reply's `instances`, keyed by id as a string.
function Daemon:query(token_ids, fields)
  return post(self, "/query", { token_ids = token_ids }, fields).instances
end

function Daemon:route(token_ids, fields)
  return post(self, "/route", { token_ids = token_ids }, fields)
end

function Daemon:workers()
  return self:call("GET", "/workers")
end

--- The entry of /workers with this instance id or URL, or nil.
function Daemon:worker(id_or_url)
  for _, worker in ipairs(self:workers()) do
    if worker.instance_id == id_or_url or worker.url == id_or_url then
      return worker
    end
  end
end

--- One rank's listener in /workers, or nil.
function Daemon:listener(id_or_url, rank)
  local worker = self:worker(id_or_url)
  return worker and worker.listeners[tostring(rank or 0)]
end

--- Waits until the rank's batch `seq` is visible to queries.
function Daemon:settle(id_or_url, seq, rank)
  process.wait_for(function()
    return (self:listener(id_or_url, rank) or {}).last_seq == seq
  end, function()
    return ("batch %d in %s"):format(seq, self:request("GET", "/workers").body)
  end)
end

--- The sum of a metric's series, or of those whose labels contain every given text, such as
--- 'tier="gpu"'. 0 if there is none.
function Daemon:metric(name, ...)
  local sum = 0
  for line in self:request("GET", "/metrics").body:gmatch("[^\n]+") do
    local series, labels, value = line:match("^([%w_]+)(.*) (%S+)$")
    local wanted = series == name
    for _, label in ipairs({ ... }) do
      wanted = wanted and labels:find(label, 1, true)
    end
    sum = sum + (wanted and tonumber(value) or 0)
  end
  return sum
end

return Daemon
