-- Workers that a spec plays, behind a real router. Each method raises if a hook failed during it,
-- since the default's answer would hide the error.

local Decision = require("kvroute.testing.decision")
local Policy = require("kvroute.policy")
local Request = require("kvroute.testing.request")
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

---@class kvroute.FleetWorker
---@field labels? table<string, string>
---@field capacity_tokens? integer
---@field eventless? boolean
---@field model? string "model"
---@field role? "both"|"prefill"|"decode"
---@field max_model_len? integer
---@field adapters? string[] that it has loaded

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
---@field configs kvroute.FleetWorker[] by id
---@field sent kvroute.TestRequest[] the submitted requests, in the order that they were sent
---@field now_s number
---@field private submitted table<kvroute.Job, kvroute.TestRequest>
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
  self.configs, self.sent, self.submitted = {}, {}, {}
  self.hashes, self.hash_count, self.failures = {}, 0, 0
  self.router:set_policy(must(Policy.load(directory, { seed = seed })))
  return setmetatable(self, Fleet)
end

--- Adds a worker, and returns its id.
---@param options? kvroute.FleetWorker
---@return integer
function Fleet:add(options)
  local config = checked("a worker", options,
    "labels capacity_tokens eventless model role max_model_len adapters")
  local id = #self.workers + 1
  config.model, config.role = config.model or MODEL, config.role or "both"
  local worker = must(self.router:add_worker({
    instance_id = id,
    model = config.model,
    labels = config.labels,
    capacity_tokens = config.capacity_tokens,
    eventless = config.eventless,
    options = { copies_as_set = true }, -- so one eviction undoes any number of stores
  }))
  worker:set_role(config.role)
  worker:set_max_model_len(config.max_model_len or 0)
  self.workers[id], self.configs[id] = worker, config
  self:settle()
  return id
end

---@param id integer
---@return kvroute.RouterWorker
function Fleet:worker(id)
  return self.workers[id] or misuse.wrong("a worker's id", "from 1 to " .. #self.workers, id)
end

--- Sends the held requests that can go now, and raises if a hook has failed.
---@private
function Fleet:settle()
  for job, decision, message in self.router.release, self.router do
    self.submitted[job]:placed(decision, message)
  end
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
function Fleet:publish(id, event)
  local tier = event.tier or "gpu"
  event.medium = event.medium or MEDIA[tier] or misuse.wrong("tier", misuse.list(MEDIA), tier)
  event.tier = nil
  local reason = must(self:worker(id):apply({ events = { event } }))[1].reason
  self:settle()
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
  return self:publish(id, event)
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
  return self:publish(id, event)
end

--- Sets a worker's load, to which reservations add.
---@param id integer
---@param load kvroute.Load
function Fleet:load(id, load)
  self:worker(id):set_outside_load(load)
  self:settle()
end

--- Sets the engine's own figures, which are unknown again after five seconds.
---@param id integer
---@param report kvroute.Report|{ metrics?: table<string, number> }
function Fleet:report(id, report)
  local figures = checked("report", report, "running waiting kv_usage metrics")
  for name, value in pairs(figures.metrics or {}) do
    must(self:worker(id):set_metric(name, value))
  end
  figures.metrics = nil
  self:worker(id):report(figures)
end

---@param seconds number
function Fleet:advance(seconds)
  self.now_s = self.now_s + seconds
  repeat
  until not self.router:tick(self.now_s)
  self:settle()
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
  self:settle()
  for _, overlap in ipairs(overlaps) do
    if overlap.instance_id == id then
      return overlap.tokens.external
    end
  end
  return 0
end

--- Asks `score` and `pick` alone. Fleet:submit runs every hook.
---@param prompt integer[]
---@param options? kvroute.RouteOptions
---@return kvroute.TestDecision
function Fleet:route(prompt, options)
  local keys = "lora_name cache_salt max_tokens session headers reserve"
  local decision = must(self.router:route(request_for(prompt, checked("a request", options, keys))))
  self:settle()
  return Decision.wrap(decision)
end

--- Takes a request as the proxy would, from `accept` on. The result changes when a held request is
--- sent or refused. One that was sent stays in flight until Fleet:finish.
---@param prompt integer[]
---@param options? kvroute.SubmitOptions
---@return kvroute.TestRequest
function Fleet:submit(prompt, options)
  local config = checked("a request", options,
    "model lora_name cache_salt max_tokens session headers tenant priority path stream body")
  config.model = config.model or MODEL
  local request = Request.submit(self, tokens_of(prompt), config)
  if request.job then
    self.submitted[request.job] = request
  end
  self:settle()
  return request
end

--- A submitted request's try fails, and it is placed again on the other workers.
---@param request kvroute.TestRequest
---@param outcome? kvroute.JobOutcome an engine's error
function Fleet:retry(request, outcome)
  must(request.job and request.reservation_id, "only a submitted request in flight can be retried")
  request:retry(outcome or { result = "engine_error", status = 500 })
  self:settle()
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

--- A reserved or submitted request gave its first output, which ends a pair's prefill.
---@param decision kvroute.TestDecision|kvroute.TestRequest
function Fleet:prefill_complete(decision)
  if decision.job then
    decision:end_prefill()
  end
  must(self.router:prefill_complete(reservation_of(decision)))
  self:settle()
end

--- A reserved or submitted request ended. A held one can end too, as when its client leaves.
---@param decision kvroute.TestDecision|kvroute.TestRequest
---@param outcome? kvroute.JobOutcome
function Fleet:finish(decision, outcome)
  if decision.job then
    self.submitted[decision.job] = nil
    decision:finish(outcome)
  else
    must(self.router:finish(reservation_of(decision), outcome))
  end
  self:settle()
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
