-- One client's request, from `accept` to `done`, as Router:begin returns it.

local C = require("kvroute.library")
local Digest = require("kvroute.digest")
local Worker = require("kvroute.worker")
local decisions = require("kvroute.decisions")
local ffi = require("ffi")
local handle = require("kvroute.handle")
local kinds = require("kvroute.kinds")
local misuse = require("kvroute.misuse")
local structs = require("kvroute.structs")

local argument, boolean, number = kinds.argument, kinds.boolean, kinds.number
local text, u32, u64 = kinds.text, kinds.u32, kinds.u64

---@alias kvroute.Phase "whole"|"prefill"|"decode"

---@class kvroute.Target
---@field worker kvroute.RouterWorker
---@field has_adapter? boolean

---@class kvroute.JobConfig
---@field model? string
---@field id? string
---@field path? string
---@field cache_salt? string
---@field session? string
---@field tenant? string
---@field priority? number
---@field headers? table<string, string>
---@field max_tokens? integer
---@field stream? boolean
---@field dry_run? boolean
---@field body? table what `request:field` reads
---@field targets? fun(phase: kvroute.Phase): kvroute.Target[] it must not change the router

---@class kvroute.JobPrompt
---@field model string
---@field routing_group? string
---@field prompt? kvroute.Prompt
---@field texts? string[]
---@field digest? kvroute.Digest
---@field other_tokens? integer
---@field sequences? integer

---@class kvroute.PlaceOptions
---@field phase? kvroute.Phase
---@field try_number? integer
---@field held_bytes? integer
---@field no_hold? boolean
---@field no_expiry? boolean

local PHASE = kinds.enum({ "whole", "prefill", "decode" })

---@param kind string
---@return kvroute.Compound # a field that stays in Lua
local function lua_only(kind)
  return {
    write = function(_, value, name)
      return type(value) == kind or misuse.wrong(name, "a " .. kind, value)
    end,
    read = function() end,
  }
end

local CONFIG = kinds.sized("kvr_job_config", {
  id = text,
  path = text,
  model = text,
  cache_salt = text,
  session = text,
  tenant = text,
  priority = number,
  headers = structs.pairs("headers", "header_count"),
  max_tokens = u32,
  stream = boolean,
  dry_run = boolean,
  body = lua_only("table"),
  targets = lua_only("function"),
})

local PROMPT = kinds.sized("kvr_job_prompt", {
  model = text,
  routing_group = text,
  prompt = structs.prompt,
  texts = kinds.list(text, "kvr_text", "texts", "text_count"),
  digest = {
    put = function(digest, _, keep)
      keep[#keep + 1] = digest
      return handle.pointer(Digest, digest)
    end,
    get = handle.address,
  },
  other_tokens = u32,
  sequences = u32,
})

local OPTIONS = kinds.sized("kvr_place_options", {
  phase = PHASE,
  try_number = u32,
  held_bytes = u64,
  no_hold = boolean,
  no_expiry = boolean,
})

local INFO = kinds.struct("kvr_job_info", {
  model = text,
  cache_salt = text,
  session = text,
  tenant = text,
  priority = number,
  model_changed = boolean,
  salt_changed = boolean,
  held = boolean,
  waited_s = number,
})

---@class kvroute.Job: kvroute.Handle
---@field owner kvroute.Router
---@field package serial integer its `context` in C
---@field package config kvroute.JobConfig
---@field package borrowed table<string, any> what C points to
---@field package failure? any what `targets` raised
local Job = handle.class("job")

--- A router keeps its own jobs alive, so that it can be collected with them.
local by_serial = setmetatable({}, { __mode = "v" }) ---@type table<integer, kvroute.Job>
local last_serial = 0

-- Callbacks -------------------------------------------------------------------------------------

---@param context any
---@param path any
---@param size any
---@param scalar any a kvr_scalar
local function read_field(context, path, size, scalar)
  local value = by_serial[handle.address(context)].config.body --[[@as any]]
  for name in (ffi.string(path, size) .. "."):gmatch("(.-)%.") do
    if type(value) ~= "table" then
      return
    end
    value = value[name]
  end
  if type(value) == "string" then
    scalar.type, scalar.string.data, scalar.string.size = C.KVR_SCALAR_STRING, value, #value
  elseif type(value) == "number" then
    scalar.type, scalar.number = C.KVR_SCALAR_NUMBER, value
  elseif type(value) == "boolean" then
    scalar.type, scalar.number = C.KVR_SCALAR_BOOLEAN, value and 1 or 0
  end
end

---@param job kvroute.Job
---@param phase any
---@param result any
---@return integer
local function convert_targets(job, phase, result)
  local list = job.config.targets(PHASE.get(phase))
  local array = ffi.new("kvr_target[?]", #list) --[[@as any]]
  for i, target in ipairs(list) do
    array[i - 1].worker = handle.pointer(Worker, target.worker, job.owner)
    array[i - 1].has_adapter = target.has_adapter == true
  end
  job.borrowed.targets, result[0] = array, array
  return #list
end

--- An error must not unwind through C, so it waits until the call has returned.
---@param context any
---@param phase any
---@param result any
---@return integer
local function list_targets(context, phase, result)
  local job = by_serial[handle.address(context)]
  local ok, count = pcall(convert_targets, job, phase, result)
  job.failure = not ok and count or nil
  return ok and count or 0
end

-- A callback cannot take a struct by value. On every supported machine, a kvr_text is passed as its
-- two fields would be.
local READ_FIELD = ffi.cast("kvr_field_fn",
  ffi.cast("void (*)(void *, const char *, size_t, kvr_scalar *)", read_field))
local LIST_TARGETS = ffi.cast("kvr_targets_fn", list_targets)

-- Methods ---------------------------------------------------------------------------------------

---@param self kvroute.Job
---@return any
local function pointer(self)
  return handle.pointer(Job, self)
end

--- Call Router:begin instead.
---@param router kvroute.Router
---@param config kvroute.JobConfig
---@return kvroute.Job?, string?, kvroute.Refusal?
function Job.begin(router, config)
  local converted, self = argument(CONFIG, config, "config"), handle.borrow(Job, nil, router)
  last_serial = last_serial + 1
  self.serial, self.config, self.borrowed = last_serial, config or {}, { config = converted }
  by_serial[self.serial] = self
  converted.context = ffi.cast("void *", self.serial)
  converted.field = self.config.body and READ_FIELD
  converted.targets = self.config.targets and LIST_TARGETS
  local begun, refusal = ffi.new("kvr_job *[1]"), ffi.new("kvr_job_refusal") --[[@as any]]
  local status = C.kvr_job_begin(router.pointer, converted, begun, refusal)
  if status == C.KVR_EREFUSED then
    return nil, ffi.string(refusal.reason), decisions.refusal_options(refusal)
  elseif status ~= C.KVR_OK then
    return nil, select(2, handle.result(status))
  end
  self.pointer, router.jobs[self] = begun[0], true
  return self
end

---@return table # as kvr_job_info: what `accept` made of the request, and how long it has waited
function Job:info()
  local info = ffi.new("kvr_job_info")
  C.kvr_job_get_info(pointer(self), info)
  return INFO.get(info)
end

---@param prompt kvroute.JobPrompt
---@return true?, string?
function Job:set_prompt(prompt)
  local job, converted = pointer(self), argument(PROMPT, prompt, "prompt")
  local ok, message = handle.result(C.kvr_job_set_prompt(job, converted))
  self.borrowed.prompt = ok and converted or self.borrowed.prompt
  return ok, message
end

---@param job kvroute.Job
---@param placement any a kvr_placement
---@return kvroute.Decision?, string?
local function decision_of(job, placement)
  if job.failure then
    error(job.failure, 0)
  end
  local chosen = placement.decision.chosen
  job.borrowed.chosen = chosen ~= nil and ffi.new("kvr_candidate", chosen[0]) or nil
  return decisions.of_placement(placement)
end

--- Runs `score`, `pick` and `hold`. A held job comes back through Router:release.
---@param options? kvroute.PlaceOptions
---@return kvroute.Decision?, string?
function Job:place(options)
  local placement = ffi.new("kvr_placement")
  C.kvr_job_place(pointer(self), argument(OPTIONS, options, "options"), placement)
  self.borrowed.revision = self.owner.revision
  return decision_of(self, placement)
end

--- Call Router:release instead.
---@param router kvroute.Router
---@return kvroute.Job?, kvroute.Decision?, string?
function Job.release(router)
  local placement, info = ffi.new("kvr_placement"), ffi.new("kvr_job_info") --[[@as any]]
  local released = C.kvr_router_release(router.pointer, placement)
  if released == nil then
    return nil
  end
  C.kvr_job_get_info(released, info)
  local job = by_serial[handle.address(info.context)]
  job.borrowed.revision = router.revision
  return job, decision_of(job, placement)
end

--- Runs `split` for the worker that its latest placement chose: whether to prefill remotely.
---@return boolean
function Job:split()
  local job = pointer(self)
  if not self.borrowed.chosen or self.borrowed.revision ~= self.owner.revision then
    misuse.raise("split needs a placement that chose a worker, with no worker changed since")
  end
  return C.kvr_job_split(job, self.borrowed.chosen)
end

--- Takes it out of the queue, if it is held.
function Job:withdraw()
  C.kvr_job_withdraw(pointer(self))
end

--- As kvr_job_end: finishes its open reservations, and runs `done`.
---@param outcome? kvroute.JobOutcome a success
function Job:close(outcome)
  C.kvr_job_end(pointer(self), decisions.outcome(outcome))
  self.pointer, self.owner.jobs[self] = nil, nil
end

for _, method in pairs(Job) do
  if type(method) == "function" then
    jit.off(method) -- compiled code must not call C that calls back
  end
end

return Job
