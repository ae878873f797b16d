-- The soak's router and engines, and the things that go wrong with them.

local Daemon = require("tests.support.daemon")
local Engine = require("tests.support.engine")
local process = require("tests.support.process")

-- The caches are small, so that most requests evict something.
local ENGINES = {
  { blocks = 400 },
  { blocks = 200, host_blocks = 600 },
  { blocks = 300, ranks = 2 },
  { blocks = 150, block_size = 32, replay = false, render = false },
  { blocks = 400, replay_batches = 50 },
  { blocks = 400, events = false, tokenize = false, render = false },
}

local PAIRS = {
  { blocks = 400, nixl = true },
  { blocks = 300, nixl = true, ranks = 2 },
  { blocks = 400, nixl = true },
  { blocks = 200, nixl = true, host_blocks = 600 },
  { blocks = 300, nixl = true, replay = false },
  { blocks = 300, nixl = true, echo_session = false },
}
local PREFILLERS = 2 -- the first of those

-- Guesses and what is learned fill their limits early, so that any later growth is a leak.
local CONFIGURATION = "return { guess_mb = 1, learned_mb = 1, first_output_s = 3 }"
local QUEUE = "return { hold = function(worker) return worker.active_requests >= 2 end }"

local function scoring(body)
  return "return { split = function() return math.random() < 0.7 end, "
    .. "score = function(worker, request) " .. body .. " end }"
end

local GOOD_POLICIES = {
  { "score.lua", "return {}" },
  { "score.lua", scoring("return worker.credit_tokens - 100 * worker.active_requests") },
  { "score.lua", scoring("return -worker.active_tokens") },
  { "weight.lua", "return { weight = function(tier) return tier == 'gpu' and 1 or 0.5 end }" },
  { "gate.lua", "return {}" },
  { "gate.lua", "return { gate = function(event) return event.block_count % 7 ~= 0, 'soak' end }" },
}

-- Those that count their calls pass the check at loading, and fail on live traffic.
local function later(action)
  return "local calls = 0 "
    .. scoring("calls = calls + 1 if calls > 150 then " .. action .. " end return 0")
end

local BROKEN_POLICIES = {
  { "score.lua", "return { score = function(" },
  { "score.lua", "while true do end" },
  { "score.lua", scoring("return worker.no_such_field + 1") },
  { "score.lua", later("error('late')") },
  { "score.lua", later("while true do end") },
  { "score.lua", later("local t = {} for i = 1, 1e9 do t[i] = ('x'):rep(1e4) .. i end") },
  { "gate.lua", "return { gate = 5 }" },
}

local Fleet = {}
Fleet.__index = Fleet

local function pick(list)
  return list[math.random(#list)]
end

local function register(self, engine)
  self.router:register({ instance_id = engine.id, url = engine.url, role = engine.role })
end

function Fleet.start(counts, has_pairs)
  local self = setmetatable({ counts = counts, engines = {}, cures = {}, killed_s = {} }, Fleet)
  self.policies = process.temp_dir({ ["queue.lua"] = QUEUE, ["score.lua"] = GOOD_POLICIES[2][2] })
  local config = process.temp_dir({ ["kvroute.lua"] = CONFIGURATION })
  self.router = Daemon.start({
    "--config", config .. "/kvroute.lua", "--policies", self.policies,
    "--state", config .. "/state", "--state-interval", "5",
    proxy = true,
  })
  for id, settings in ipairs(has_pairs and PAIRS or ENGINES) do
    local engine = Engine.start(settings)
    engine:set({ token_ms = 2, prefill_us_per_token = 20, adapters = { "a1", "a2" } })
    engine.id, self.engines[id] = id, engine
    engine.role = has_pairs and (id <= PREFILLERS and "prefill" or "decode") or nil
    register(self, engine)
  end
  return self
end

function Fleet.adapter()
  return "a" .. math.random(4)
end

function Fleet:any()
  return pick(self.engines)
end

--- A mishap that changes one of an engine's settings, while its health check keeps passing.
local function setting(name, ill, well)
  return function(_, engine)
    engine:set({ [name] = ill })
    return function() engine:set({ [name] = well }) end
  end
end

-- A mishap that lasts returns its cure.
local MISHAPS = {
  ["engines failing with 500"] = setting("fail_status", 500, 0),
  ["engines hanging"] = setting("hang", true, false),
  ["engines overloaded"] = setting("fail_status", 429, 0),
  ["engine restarts"] = function(self, engine)
    assert(engine:stats().corruptions == 0, "a decoder was given a handle that it must not use")
    engine:kill()
    self.killed_s[engine.url] = process.now()
    return function() engine:restart() end
  end,
  ["engine freezes"] = function(_, engine)
    engine:freeze()
    return function() engine:thaw() end
  end,
  ["runs of batches lost but replayable"] = function(_, engine)
    engine:lose(math.random(5))
  end,
  ["runs of batches lost for good"] = function(_, engine)
    engine:lose(math.random(5), true)
  end,
  ["cache resets"] = function(_, engine)
    engine:request("POST", "/reset_prefix_cache", "")
  end,
  ["tokenizer stalls"] = setting("tokenize_ms", 5000, 0),
  ["adapter changes"] = function(self, engine)
    engine:set({ adapters = { self.adapter(), "b" .. math.random(1e6) } })
  end,
  ["workers that left and came back"] = function(self, engine)
    self.router:call("POST", "/unregister", { instance_id = engine.id, model_name = "m" })
    return function() register(self, engine) end
  end,
  ["workers that were drained and replaced"] = function(self, engine)
    self.router:call("POST", "/drain", { instance_id = engine.id })
    return function()
      self.router:call("POST", "/unregister", { instance_id = engine.id, model_name = "m" })
      engine.id = engine.id + #ENGINES
      register(self, engine)
    end
  end,
}

local MISHAP_NAMES = {}
for name in pairs(MISHAPS) do
  table.insert(MISHAP_NAMES, name)
end
table.sort(MISHAP_NAMES)

local function ailing(self)
  local count = 0
  for _ in pairs(self.cures) do
    count = count + 1
  end
  return count
end

--- Strikes an engine that is well, unless half are not. The kinds take turns, so that a short run
--- has them all.
function Fleet:strike()
  local engine = self:any()
  if not self.cures[engine] and ailing(self) < #ENGINES / 2 then
    self.turn = (self.turn or 0) % #MISHAP_NAMES + 1
    local name = MISHAP_NAMES[self.turn]
    local cure = MISHAPS[name](self, engine)
    self.cures[engine] = cure and { apply = cure, due_s = process.now() + 4 * math.random() ^ 3 }
    self.counts[name] = self.counts[name] + 1
  end
end

--- Applies the cures that are due by `time_s`.
function Fleet:heal(time_s)
  for engine, cure in pairs(self.cures) do
    if cure.due_s <= time_s then
      self.cures[engine] = nil
      cure.apply()
    end
  end
end

function Fleet:write_policy(name, source)
  process.write_file(self.policies .. "/" .. name, source)
end

--- A broken file would block every later edit, so the next edit mends it. The first two edits are
--- one that is refused and one that is taken, so that a short run has both.
function Fleet:edit_policy()
  if self.broken_file then
    self:write_policy(self.broken_file, "return {}")
  end
  self.edits = (self.edits or 0) + 1
  local broken = self.edits == 1 or self.edits > 2 and math.random() < 0.5
  local policies = broken and BROKEN_POLICIES or GOOD_POLICIES
  local name, source = unpack(self.edits == 1 and policies[1] or pick(policies))
  self:write_policy(name, ("%s -- %d"):format(source, math.random(1e9)))
  self.broken_file = broken and name
  local kind = broken and "broken policy edits" or "good policy edits"
  self.counts[kind] = self.counts[kind] + 1
end

--- Asks what an open status page and Prometheus would.
function Fleet:observe()
  for _, path in ipairs({ "/", "/workers", "/history", "/policy", "/decisions", "/metrics" }) do
    self.router:call("GET", path)
  end
end

function Fleet:stop()
  self.router:stop()
  for _, engine in ipairs(self.engines) do
    engine:stop()
  end
end

return Fleet
