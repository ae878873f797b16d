-- Starts the parts of a daemon spec, and stops them all: `after_each(scene.close)`.
-- Every exchange with a router from here is held to docs/openapi.json.

local Daemon = require("tests.support.daemon")
local Engine = require("tests.support.engine")
local events = require("tests.support.events")
local http = require("tests.support.http")
local openapi = require("tests.support.openapi")
local process = require("tests.support.process")
local socket = require("socket")

local scene = {}

local closers = {}

local function own(part, close)
  table.insert(closers, function() close(part) end)
  return part
end

function scene.close()
  local failure
  while #closers > 0 do
    local ok, problem = pcall(table.remove(closers, 1))
    failure = failure or (not ok and problem)
  end
  assert(not failure, failure)
end

function scene.router(options)
  local router = own(Daemon.start(options), Daemon.stop)
  function router.request(_, method, path, body, headers)
    local reply = Daemon.request(router, method, path, body, headers)
    openapi.check(method, path, body, reply)
    return reply
  end
  return router
end

function scene.engine(settings)
  local engine = Engine.start(settings)
  return own(engine, engine.stop)
end

function scene.publisher(options)
  local publisher = events.publisher(options)
  return own(publisher, publisher.close)
end

--- The HOST:PORT of a socket of the spec's own, which never answers.
function scene.address()
  local listener = assert(socket.bind("127.0.0.1", 0))
  return "127.0.0.1:" .. select(2, own(listener, listener.close):getsockname())
end

function scene.connection(router)
  local connection = assert(http.connect(router.port))
  return own(connection, connection.close)
end

--- A `prefix` that caps the data of a process. A sanitizer's own would pass any cap.
function scene.memory_cap(mb)
  local is_sanitized = process.read_file(process.binary("kvroute")):find("__asan_init", 1, true)
  return is_sanitized and {} or { "prlimit", ("--data=%d"):format(mb * 2 ^ 20) }
end

--- A configuration of the workers 1 to `count`, which all bind one socket. `edit` is Lua that may
--- change the `worker` numbered `i`.
function scene.fleet_file(count, edit)
  local directory = process.temp_dir()
  local source = [[
    local workers = {}
    for i = 1, %d do
      local worker = { instance_id = i, model = "m", events = %q, bind = true, topic = "t" .. i }
      %s
      workers[i] = worker
    end
    return { workers = workers }]]
  source = source:format(count, "ipc://" .. directory .. "/events", edit or "")
  return process.write_file(directory .. "/kvroute.lua", source)
end

--- Registers a publisher as a rank. Its `deliver` sends a batch and waits until queries see it.
function scene.rank(router, instance_id, fields)
  fields = fields or {}
  local publisher = scene.publisher({ rank = fields.dp_rank })
  fields.instance_id, fields.endpoint = instance_id, publisher.endpoint
  router:register(fields)
  function publisher.deliver(_, ...)
    router:settle(instance_id, publisher:send(...), fields.dp_rank)
  end
  return publisher:await_subscriber()
end

--- The warning with this reason in an entry of /workers or one of its listeners, or nil.
function scene.warning(entry, reason)
  for _, warning in ipairs(entry.warnings) do
    if warning.reason == reason then
      return warning.message
    end
  end
end

--- Runs `kvroute serve` with arguments that it must refuse. Returns its status and its errors.
function scene.refusal(arguments, options)
  local argv = { process.binary("kvroute"), "serve", "--listen", "127.0.0.1:0", unpack(arguments) }
  local status, _, errors = process.run(argv, options)
  return status, errors
end

return scene
