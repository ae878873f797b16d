-- A simulated vLLM in a process of its own (tests/programs/mock_engine.c).
--
--   local engine = Engine.start({ ranks = 2, token_ms = 5 })
--   finally(function() engine:stop() end)
--
-- The settings are those of src/sim/mock_engine/mock_engine.h; `host` and `port` give the address.

local http = require("tests.support.http")
local process = require("tests.support.process")
local socket = require("socket")

local Engine = {}
Engine.__index = Engine

local function merge(into, from)
  for name, value in pairs(from or {}) do
    into[name] = value
  end
  return into
end

local function control(self, path, body)
  local reply, failure = http.request(self.control_port, "POST", path, body or "")
  if not reply or reply.status ~= 200 then
    error(("%s: %s, from %s"):format(path, failure or reply.body, self.process:describe()), 3)
  end
  return reply.json
end

local function port_of(endpoint)
  return endpoint and tonumber(endpoint:match("%d+$")) or 0
end

--- Starts the process, and pins its ports for the next start.
local function launch(self)
  local settings = self.settings
  self.process = process.spawn({ process.binary("tests/mock_engine"), http.encode(settings) })
  self.control_port = tonumber(self.process:wait_for_log("controls on port (%d+)\n"))
  self.port = tonumber(self.process:log():match("engine on port (%d+)"))
  self.pid, self.host = self.process.pid, settings.host or "127.0.0.1"
  self.url = ("http://%s:%d"):format(self.host, self.port)
  self.events, self.replay = {}, {}
  settings.port, settings.event_ports, settings.replay_ports = self.port, {}, {}
  for i, rank in ipairs(control(self, "/stats").ranks) do
    self.events[i] = rank.events ~= http.null and rank.events or nil
    self.replay[i] = rank.replay ~= http.null and rank.replay or nil
    settings.event_ports[i] = port_of(self.events[i])
    settings.replay_ports[i] = port_of(self.replay[i])
  end
  return self
end

--- The engine has `url`, `port`, and the endpoints `events` and `replay`, listed by rank from 1.
function Engine.start(settings)
  return launch(setmetatable({ settings = merge({}, settings) }, Engine))
end

--- Changes settings while it runs. They outlast a restart.
function Engine:set(settings)
  control(self, "/set", settings)
  merge(self.settings, settings)
end

--- Asks the engine itself. Returns `{status, headers, body, json}`.
function Engine:request(method, path, body, headers)
  local connection = assert(http.connect(self.port, self.host))
  local reply, failure = connection:request(method, path, body, headers)
  connection:close()
  return assert(reply, failure)
end

--- The token ids of a request to any of the inference routes.
function Engine:tokens(body)
  return control(self, "/truth", body).tokens
end

--- How many tokens of the request a rank truly holds: on the GPU, and on either tier.
function Engine:hit(body, rank)
  return unpack(control(self, "/truth", body).hits[(rank or 0) + 1])
end

--- Returns `requests`, `running`, `completed`, `aborted`, `tokenizations`, `prompt_tokens`,
--- `cached_tokens`, `failed`, the pairs' `remote_prefills`, `leases`, `expired_leases`, `pulls` and
--- `corruptions`, `last_seq` (by rank from 1; -1 before any batch), and `last_request`, which has
--- `path`, `body` and `headers` with names in lower case. Each of `ranks` has the
--- `gpu_blocks` and `cpu_blocks` that it holds.
function Engine:stats()
  local stats = merge(control(self, "/stats"), { running = 0, last_seq = {} })
  for i, rank in ipairs(stats.ranks) do
    stats.running, stats.last_seq[i] = stats.running + rank.running, rank.last_seq
  end
  if stats.last_request then
    local headers = {}
    for name, value in pairs(stats.last_request.headers) do
      headers[name:lower()] = value
    end
    stats.last_request.headers = headers
  end
  return stats
end

--- Waits until every rank has that many subscribers, by default one.
function Engine:await_subscribers(count)
  process.wait_for(function()
    for _, rank in ipairs(self:stats().ranks) do
      if rank.subscribers < (count or 1) then
        return false
      end
    end
    return true
  end, "subscribers to " .. self.url)
end

--- Each rank's next `count` batches reach no subscriber. Replay has them, unless `for_good`.
function Engine:lose(count, for_good)
  control(self, for_good and "/lose_for_good" or "/lose", tostring(count))
end

function Engine:freeze()
  self.process:signal("STOP")
end

function Engine:thaw()
  self.process:signal("CONT")
end

--- Keeps the kernel from giving a dead engine's ports to anyone who asks for a free one. A socket
--- that is bound and does not listen refuses connections, and lets the next engine bind beside it.
local function reserve_ports(self)
  self.reserved = self.reserved or {}
  local settings = self.settings
  for _, ports in ipairs({ { self.port }, settings.event_ports, settings.replay_ports }) do
    for _, port in ipairs(ports) do
      if port ~= 0 and not self.reserved[port] then
        local tcp = socket.tcp4()
        tcp:setoption("reuseaddr", true)
        self.reserved[port] = tcp:bind(self.host, port) and tcp
      end
    end
  end
end

function Engine:kill()
  self.process:kill()
  reserve_ports(self)
end

function Engine:stop()
  self.process:stop()
  reserve_ports(self)
end

--- Kills it if it runs, and starts it on the same ports with an empty cache.
function Engine:restart()
  self:kill()
  launch(self)
end

return Engine
