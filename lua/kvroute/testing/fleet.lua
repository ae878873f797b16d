-- Workers that a spec plays, behind a real router. Each method raises if a hook failed during it,
-- since the default's answer would hide the mistake.

local Decision = require("kvroute.testing.decision")
local Policy = require("kvroute.policy")
local Router = require("kvroute.router")
local misuse = require("kvroute.misuse")

local MODEL = "model"
local MEDIA = { gpu = "GPU", cpu = "CPU", disk = "STORAGE", external = "EXTERNAL" }

--- Which of a prompt's blocks an event names, and the event's own fields.
---@class kvroute.BlockOptions
---@field tier? kvroute.Tier "gpu"
---@field tokens? integer for a store, only this many from the start
---@field keep? integer for an eviction, spare this many from the start
---@field lora_name? string
---@field cache_salt? string
---@field medium? string in place of `tier`
---@field locality? string
---@field ownership? string
---@field group_idx? integer
---@field kind? string
---@field sliding_window? integer

---@class kvroute.RouteOptions
---@field lora_name? string
---@field cache_salt? string
---@field max_tokens? integer
---@field session? string
---@field headers? table<string, string>
---@field reserve? boolean book the load, and leave a guess

local EVENT_FIELDS = "tier lora_name cache_salt medium locality ownership group_idx"

---@param name string
---@param options any
---@param keys string
---@return table # a copy
local function checked(name, options, keys)
  local known, copy = {}, {}
  for key in keys:gmatch("%S+") do
    known[key] = true
  end
  for key, value in pairs(misuse.check_keys(name, options, known)) do
    copy[key] = value
  end
  return copy
end

---@generic T
---@param result T?
---@param message? string
---@return T
local function must(result, message)
  return result or misuse.raise("%s", message)
end

---@class kvroute.Fleet
---@field router kvroute.Router
---@field workers kvroute.RouterWorker[] by id
---@field now_s number
---@field private block_size integer
---@field private hashes table<string, integer> by parent and tokens, as an engine's would be
---@field private hash_count integer
---@field private failures integer
local Fleet = {}
Fleet.__index = Fleet

---@param directory? string
---@param seed? integer
---@param block_size integer
---@return kvroute.Fleet
function Fleet.new(directory, seed, block_size)
  local self = { router = Router.new(), workers = {}, now_s = 0, block_size = block_size }
  self.hashes, self.hash_count, self.failures = {}, 0, 0
  self.router:set_policy(must(Policy.load(directory, { seed = seed })))
  return setmetatable(self, Fleet)
end

--- Adds a worker, and returns its id.
---@param options? { labels?: table, capacity_tokens?: integer, eventless?: boolean }
---@return integer
function Fleet:add(options)
  local config = checked("a worker", options, "labels capacity_tokens eventless")
  config.instance_id, config.model = #self.workers + 1, MODEL
  config.options = { copies_as_set = true } -- so one eviction undoes any number of stores
  self.workers[config.instance_id] = must(self.router:add_worker(config))
  return config.instance_id
end

---@param id integer
---@return kvroute.RouterWorker
function Fleet:worker(id)
  return self.workers[id] or misuse.wrong("a worker's id", "from 1 to " .. #self.workers, id)
end

---@private
function Fleet:check_hooks()
  local info, failures = self.router:policy_info(), 0
  for _, count in pairs(info.errors) do
    failures = failures + count
  end
  if failures > self.failures then
    self.failures = failures
    misuse.raise("the policy failed: %s", info.last_error)
  end
end

--- The hashes of the whole blocks among the prompt's first `count` tokens.
---@private
---@param prompt integer[]
---@param count integer
---@param identity kvroute.BlockOptions
---@return integer[]
function Fleet:hash_blocks(prompt, count, identity)
  local hashes = {}
  local parent = ("%q%q"):format(identity.lora_name or "", identity.cache_salt or "")
  for last = self.block_size, count, self.block_size do
    local key = parent .. ":" .. table.concat(prompt, ",", last - self.block_size + 1, last)
    if not self.hashes[key] then
      self.hash_count = self.hash_count + 1
      self.hashes[key] = self.hash_count
    end
    hashes[#hashes + 1], parent = self.hashes[key], tostring(self.hashes[key])
  end
  return hashes
end

---@private
---@param id integer
---@param event table
---@return boolean, string?
function Fleet:send(id, event)
  local tier = event.tier or "gpu"
  event.medium = event.medium or MEDIA[tier] or misuse.wrong("tier", misuse.list(MEDIA), tier)
  event.tier = nil
  local reason = must(self:worker(id):apply({ events = { event } }))[1].reason
  self:check_hooks()
  if reason then
    return false, reason
  end
  return true
end

---@param prompt any
---@return integer[]
local function tokens_of(prompt)
  return type(prompt) == "table" and prompt or misuse.wrong("prompt", "a list of tokens", prompt)
end

--- The worker caches the prompt's whole blocks. Returns true, or false and the gate's reason.
---@param id integer
---@param prompt integer[]
---@param options? kvroute.BlockOptions
---@return boolean, string?
function Fleet:store(id, prompt, options)
  local event = checked("a store", options, EVENT_FIELDS .. " tokens kind sliding_window")
  local count = math.min(options and options.tokens or math.huge, #tokens_of(prompt))
  if count < self.block_size then
    misuse.raise("%d tokens are less than a block of %d, so no engine would store them", count,
      self.block_size)
  end
  event.hashes = self:hash_blocks(prompt, count, event)
  event.type, event.block_size, event.tokens = "stored", self.block_size, {}
  for i = 1, #event.hashes * self.block_size do
    event.tokens[i] = prompt[i]
  end
  return self:send(id, event)
end

--- The worker drops the prompt's blocks. Returns true, or false and the gate's reason.
---@param id integer
---@param prompt integer[]
---@param options? kvroute.BlockOptions
---@return boolean, string?
function Fleet:evict(id, prompt, options)
  local event = checked("an eviction", options, EVENT_FIELDS .. " keep")
  local hashes = self:hash_blocks(prompt, #tokens_of(prompt), event)
  event.type, event.hashes = "removed", {}
  for i = #hashes, math.floor((event.keep or 0) / self.block_size) + 1, -1 do
    event.hashes[#event.hashes + 1] = hashes[i]
  end
  event.keep, event.lora_name, event.cache_salt = nil, nil, nil
  return self:send(id, event)
end

--- Sets a worker's load, to which reservations add.
---@param id integer
---@param load kvroute.Load
function Fleet:load(id, load)
  self:worker(id):set_outside_load(load)
end

--- Sets the engine's own figures, which are unknown again after five seconds.
---@param id integer
---@param report kvroute.Report
function Fleet:report(id, report)
  self:worker(id):report(report)
end

---@param seconds number
function Fleet:advance(seconds)
  self.now_s = self.now_s + seconds
  repeat
  until not self.router:tick(self.now_s)
  self:check_hooks()
end

---@param prompt integer[]
---@param options table a copy, which becomes the request
---@return kvroute.RouteRequest
local function request_for(prompt, options)
  options.model = MODEL
  options.prompt =
    { tokens = tokens_of(prompt), lora_name = options.lora_name, cache_salt = options.cache_salt }
  options.lora_name, options.cache_salt = nil, nil
  return options
end

--- How much of the prompt a worker can reuse, from any tier.
---@param id integer
---@param prompt integer[]
---@param options? { lora_name?: string, cache_salt?: string }
---@return integer
function Fleet:cached(id, prompt, options)
  self:worker(id)
  local request = request_for(prompt, checked("a query", options, "lora_name cache_salt"))
  local overlaps = must(self.router:query(request))
  self:check_hooks()
  for _, overlap in ipairs(overlaps) do
    if overlap.instance_id == id then
      return overlap.tokens.external
    end
  end
  return 0
end

---@param prompt integer[]
---@param options? kvroute.RouteOptions
---@return kvroute.TestDecision
function Fleet:route(prompt, options)
  local keys = "lora_name cache_salt max_tokens session headers reserve"
  local decision = must(self.router:route(request_for(prompt, checked("a request", options, keys))))
  self:check_hooks()
  return Decision.wrap(decision)
end

--- Routes the prompt many times, and returns how often each worker was chosen, by id.
---@param prompt integer[]
---@param times integer
---@param options? kvroute.RouteOptions
---@return integer[]
function Fleet:spread(prompt, times, options)
  local counts = {}
  for id = 1, #self.workers do
    counts[id] = 0
  end
  for _ = 1, times do
    local id = self:route(prompt, options).instance_id
    if id then
      counts[id] = counts[id] + 1
    end
  end
  return counts
end

---@param decision kvroute.TestDecision
---@return kvroute.U64
local function reservation_of(decision)
  return must(decision.reservation_id, "only a request routed with { reserve = true } can finish")
end

--- A reserved request gave its first output.
---@param decision kvroute.TestDecision
function Fleet:prefill_complete(decision)
  must(self.router:prefill_complete(reservation_of(decision)))
end

--- A reserved request ended.
---@param decision kvroute.TestDecision
---@param outcome? { ok?: boolean, cached_tokens?: number, output_tokens?: number }
function Fleet:finish(decision, outcome)
  must(self.router:finish(reservation_of(decision), outcome))
  self:check_hooks()
end

--- What the policy has counted with kvroute.count, by name.
---@return table<string, number>
function Fleet:counters()
  return self.router:policy_info().counters
end

for name, method in pairs(Fleet) do
  if name ~= "new" and type(method) == "function" then
    Fleet[name] = function(self, ...)
      if getmetatable(self) ~= Fleet then
        misuse.raise("call it with a colon, as in fleet:%s()", name)
      end
      return method(self, ...)
    end
  end
end

return Fleet
