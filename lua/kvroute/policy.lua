-- A loaded policy, to give to a router. Its hooks run in a VM of their own, with the JIT off.

local C = require("kvroute.library")
local ffi = require("ffi")
local handle = require("kvroute.handle")
local kinds = require("kvroute.kinds")

---@class kvroute.PolicyOptions
---@field seed? kvroute.U64
---@field memory_bytes? integer
---@field time_limit_s? number

---@class kvroute.PolicyInfo
---@field version string
---@field last_error? string
---@field errors table<string, integer> by hook
---@field defined table<string, boolean>
---@field set_aside table<string, boolean>
---@field memory_bytes integer
---@field counters table<string, number>

local OPTIONS = kinds.struct("kvr_policy_options", {
  seed = kinds.u64,
  memory_bytes = kinds.u64,
  time_limit_s = kinds.number,
})

local INFO = kinds.struct("kvr_policy_info", {
  version = kinds.string,
  last_error = kinds.string,
  memory_bytes = kinds.u64,
  counters = kinds.map({ ctype = "kvr_policy_counter", key = "name", value = "value" },
    kinds.string, kinds.number, "counters", "counter_count"),
})

local HOOK = kinds.struct("kvr_hook_info", {
  name = kinds.string,
  errors = kinds.u64,
  defined = kinds.boolean,
  set_aside = kinds.boolean,
})

---@class kvroute.Policy: kvroute.Handle
local Policy = handle.class("policy")

Policy.close = handle.close

--- Loads and exercises a directory, "library:NAME", or with nil the shipped default.
---@param directory? string
---@param options? kvroute.PolicyOptions
---@return kvroute.Policy?, string? # the message names the file and line
function Policy.load(directory, options)
  local path = directory ~= nil and kinds.argument(kinds.string, directory, "directory") or nil
  local failure = handle.new_error()
  local pointer = C.kvr_policy_load(path, kinds.argument(OPTIONS, options, "options"), failure)
  if pointer == nil then
    return nil, ffi.string(failure.message)
  end
  return (handle.own(Policy, pointer, C.kvr_policy_free))
end

---@param pointer any a kvr_policy
---@return table[] # each as kvr_hook_info
function Policy.hooks(pointer)
  local hooks, info = {}, ffi.new("kvr_hook_info")
  while C.kvr_policy_get_hook(pointer, #hooks, info) do
    hooks[#hooks + 1] = HOOK.get(info)
  end
  return hooks
end

---@return kvroute.PolicyInfo
function Policy:info()
  local info = ffi.new("kvr_policy_info")
  C.kvr_policy_get_info(handle.pointer(Policy, self), info)
  local result = INFO.get(info)
  result.errors, result.defined, result.set_aside = {}, {}, {}
  for _, hook in ipairs(Policy.hooks(self.pointer)) do
    result.errors[hook.name], result.defined[hook.name] = hook.errors, hook.defined
    result.set_aside[hook.name] = hook.set_aside
  end
  return result
end

return Policy
