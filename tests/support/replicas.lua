-- What the specs of restarts, replicas and discovery share.

local Daemon = require("tests.support.daemon")
local Engine = require("tests.support.engine")
local process = require("tests.support.process")

local replicas = { PROMPT_TOKENS = 64 }

local running = {}

--- Returns `thing`, which stop_all() will stop.
function replicas.own(thing)
  running[#running + 1] = thing
  return thing
end

--- For after_each. Stops the newest first.
function replicas.stop_all()
  while #running > 0 do
    table.remove(running):stop()
  end
end

function replicas.engine(settings)
  return replicas.own(Engine.start(settings))
end

function replicas.is_ready(router)
  return router:request("GET", "/ready").status == 200
end

function replicas.await_ready(router)
  process.wait_for(function() return replicas.is_ready(router) end, function()
    return "/ready of " .. router.process:describe()
  end)
  return router
end

function replicas.router(options)
  return replicas.own(Daemon.start(options))
end

function replicas.ready_router(options)
  return replicas.await_ready(replicas.router(options))
end

--- Token ids that share no block with those of another `number`.
function replicas.prompt(number, length)
  local tokens = {}
  for i = 1, length or replicas.PROMPT_TOKENS do
    tokens[i] = i == 1 and number or i
  end
  return tokens
end

--- Has the engine itself serve a prompt, and so cache it.
function replicas.cache(engine, number, fields)
  local body = { model = Daemon.MODEL, prompt = replicas.prompt(number), max_tokens = 1 }
  for name, value in pairs(fields or {}) do
    body[name] = value
  end
  local reply = engine:request("POST", "/v1/completions", body)
  assert(reply.status == 200, reply.body)
end

--- The longest GPU hit that the router reports for a prompt.
function replicas.hit(router, number, fields)
  local best = 0
  for _, instance in pairs(router:query(replicas.prompt(number), fields)) do
    best = math.max(best, instance.gpu)
  end
  return best
end

--- Waits until the router has applied all that the engine has sent. `id` is by default its URL.
function replicas.settle(router, engine, id)
  for i, seq in ipairs(engine:stats().last_seq) do
    if seq >= 0 then
      router:settle(id or engine.url, seq, i - 1)
    end
  end
end

--- Has the router learn prompts 1 to `count`, each before the next, as the engine's short replay
--- buffer could overtake its first request. `options` may have `id` and the requests' `fields`.
function replicas.warm(router, engine, count, options)
  options = options or {}
  engine:await_subscribers()
  for number = 1, count do
    replicas.cache(engine, number, options.fields)
    replicas.settle(router, engine, options.id)
  end
end

--- Waits until a metric, as for Daemon:metric, has at least that value.
function replicas.await_metric(router, value, name, label)
  process.wait_for(function() return router:metric(name, label) >= value end, function()
    return ("%s %s to reach %s in %s"):format(name, label or "", value, router.process:describe())
  end)
end

--- Waits until the state file is no older than this call. One save may be under way already.
function replicas.await_save(router)
  local name, label = "kvroute_snapshot_saves_total", 'result="ok"'
  replicas.await_metric(router, router:metric(name, label) + 2, name, label)
end

return replicas
