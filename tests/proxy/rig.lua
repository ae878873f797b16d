-- A proxy in front of some engines, and the requests that specs send it.
--
--   local rig = Rig.new()
--   after_each(function() rig:stop() end)

local Daemon = require("tests.support.daemon")
local Engine = require("tests.support.engine")
local Puppet = require("tests.proxy.puppet")
local http = require("tests.support.http")
local process = require("tests.support.process")

local Rig = {}
Rig.__index = Rig

Rig.CHAT = "/v1/chat/completions"

function Rig.new()
  return setmetatable({ engines = {}, connections = {} }, Rig)
end

--- `count` tokens, to the simulated engine, that no other `topic` starts with.
function Rig.words(topic, count)
  local words = {}
  for i = 1, count do
    words[i] = topic .. "x" .. i
  end
  return table.concat(words, " ")
end

--- A chat's body. The turns are the system's, then the user's and the assistant's in turn.
function Rig.chat(turns, fields)
  local body = { model = "m", max_tokens = 2, messages = {} }
  for i, content in ipairs(type(turns) == "string" and { "Be brief.", turns } or turns) do
    local role = i == 1 and "system" or i % 2 == 0 and "user" or "assistant"
    body.messages[i] = { role = role, content = content }
  end
  for name, value in pairs(fields or {}) do
    body[name] = value
  end
  return body
end

local function add(self, engine)
  table.insert(self.engines, engine)
  return engine
end

function Rig:engine(settings)
  return add(self, Engine.start(settings))
end

function Rig:puppet(routes)
  return add(self, Puppet.start(routes))
end

--- Waits until the router takes the engine to be "up" or "down".
function Rig:await_health(engine, health)
  process.wait_for(function()
    return self.router:worker(engine.url).health == health
  end, engine.url .. " to be " .. health, 40)
end

--- Waits until the router has all the events that the simulated engines have sent.
function Rig:settle()
  for _, engine in ipairs(self.engines) do
    for rank, seq in ipairs(engine.events and engine.events[1] and engine:stats().last_seq or {}) do
      if seq >= 0 then
        self.router:settle(engine.url, seq, rank - 1)
      end
    end
  end
end

--- Starts the router with every engine, and waits for them. An engine's `spec` follows its URL.
--- `options` is as for Daemon.start, and:
---   config   the text of a configuration table
---   score    the text of a score.lua
---   no_wait  return as soon as the ports are open
function Rig:serve(options)
  options = options or {}
  local files = { ["config.lua"] = "return " .. (options.config or "{}") }
  -- On a busy machine a tokenizer can miss the default deadline. A later flag overrides this one.
  local argv = { "--tokenize-timeout", "60", unpack(options) }
  argv.proxy, argv.prefix, argv.tls = true, options.prefix, options.tls
  local function flag(name, value)
    table.insert(argv, name)
    table.insert(argv, value)
  end
  flag("--config", process.temp_dir(files) .. "/config.lua")
  if options.score then
    flag("--policies", process.temp_dir({ ["score.lua"] = options.score }))
  end
  for _, engine in ipairs(self.engines) do
    flag("--worker", engine.url .. (engine.spec or ""))
  end
  self.router = Daemon.start(argv)
  for _, engine in ipairs(options.no_wait and {} or self.engines) do
    self:await_health(engine, "up")
    if engine.events and engine.events[1] then
      engine:await_subscribers()
    end
  end
  return self.router
end

--- Serves one puppet that answers chats with `steps`, and returns it.
function Rig:behind(steps, options)
  local engine = self:puppet({ [Rig.CHAT] = steps })
  self:serve(options)
  return engine
end

--- Starts `count` simulated engines and the router. Returns the engines.
function Rig:fleet(count, settings, options)
  for _ = 1, count do
    self:engine(settings)
  end
  self:serve(options)
  return unpack(self.engines)
end

--- Returns the reply, and the engine that it names.
function Rig:post(body, path, headers)
  local reply = self.router:proxy("POST", path or Rig.CHAT, body, headers)
  return reply, self:engine_of(reply)
end

function Rig:engine_of(reply)
  for _, engine in ipairs(self.engines) do
    if engine.url == reply.headers["x-kvroute-worker"] then
      return engine
    end
  end
end

function Rig:connect()
  local connection = assert(http.connect(self.router.proxy_port))
  table.insert(self.connections, connection)
  return connection
end

--- Sends a request, and returns the connection on which to read its reply.
function Rig:open(body, path, headers)
  local connection = self:connect()
  assert(connection:send("POST", path or Rig.CHAT, body, headers))
  return connection
end

--- The decision that a reply names.
function Rig:decision(reply)
  return self.router:call("GET", "/decisions/" .. reply.headers["x-kvroute-request-id"])
end

--- What is booked on all workers together.
function Rig:load()
  local total = { active_requests = 0, active_tokens = 0, pending_prefill_tokens = 0 }
  for _, worker in ipairs(self.router:workers()) do
    for _, listener in pairs(worker.listeners) do
      for name, value in pairs(listener.load) do
        total[name] = total[name] and total[name] + value
      end
    end
  end
  return total
end

function Rig:await_active(count)
  process.wait_for(function()
    return self.router:metric("kvroute_proxy_active_requests") == count
  end, count .. " requests in the proxy")
end

--- Ends everything, and fails if any request's load was left behind.
function Rig:stop()
  local router, engines, connections = self.router, self.engines, self.connections
  self.engines, self.connections = {}, {}
  for _, connection in ipairs(connections) do
    connection:close()
  end
  local ok, failure = pcall(function()
    if router and not router.process:poll() then
      self:await_active(0)
      for name, value in pairs(self:load()) do
        assert(value == 0, name .. " was not released")
      end
    end
  end)
  self.router = nil
  for _, engine in ipairs(engines) do
    engine:stop()
  end
  if router then
    router:stop()
  end
  http.tls_ports = {} -- a later plain server may get the same port
  assert(ok, failure)
end

return Rig
