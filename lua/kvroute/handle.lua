-- The life of a C object that a Lua table stands for, and C's failures as Lua results.

local C = require("kvroute.library")
local ffi = require("ffi")
local misuse = require("kvroute.misuse")

---@class kvroute.Handle
---@field pointer any nil once it is closed
---@field owner? kvroute.Handle which frees it, and which it keeps alive
---@field free? function

local handle = {}

--- A class whose objects are named `name` in errors.
---@param name string
---@return table
function handle.class(name)
  local class = { class_name = name }
  class.__index = class
  return class
end

--- An object that frees `pointer` when it is closed or collected.
---@param class table
---@param pointer any
---@param free function
---@return any
function handle.own(class, pointer, free)
  if pointer == nil then
    misuse.raise("out of memory for a new %s", class.class_name)
  end
  return setmetatable({ pointer = ffi.gc(pointer, free), free = free }, class)
end

--- An object that lasts no longer than `owner`.
---@param class table
---@param pointer any
---@param owner kvroute.Handle
---@return any
function handle.borrow(class, pointer, owner)
  return setmetatable({ pointer = pointer, owner = owner }, class)
end

--- Raises unless `object` is an open one of `class`, and of `owner` if that is given.
---@param class table
---@param object any
---@param owner? kvroute.Handle
---@return any pointer
function handle.pointer(class, object, owner)
  if getmetatable(object) ~= class then
    misuse.raise("expected a %s; methods are called with a colon", class.class_name)
  elseif not object.pointer or (object.owner and not object.owner.pointer) then
    misuse.raise("this %s is closed, removed or handed over", class.class_name)
  elseif owner and object.owner ~= owner then
    misuse.raise("this %s belongs to another %s", class.class_name, getmetatable(owner).class_name)
  end
  return object.pointer
end

--- Gives the object up to C.
---@param object kvroute.Handle
---@return any pointer
function handle.release(object)
  local pointer = object.pointer
  object.pointer = nil
  return ffi.gc(pointer, nil)
end

--- Frees it now and not at the next collection. Repeating it is harmless.
---@param object kvroute.Handle
function handle.close(object)
  if object.pointer then
    object.free(handle.release(object))
  end
end

--- A key for a pointer, as two cdata of one address are different keys.
---@param pointer any
---@return number
function handle.address(pointer)
  return tonumber(ffi.cast("uintptr_t", pointer)) --[[@as number]]
end

---@return any # a kvr_error
function handle.new_error()
  return ffi.new("kvr_error")
end

--- True, or else nil and the message in `failure` or the status's name.
---@param status any
---@param failure? any a kvr_error
---@return true?, string?
function handle.result(status, failure)
  if status == C.KVR_OK then
    return true
  end
  local message = failure and ffi.string(failure.message) or ""
  return nil, message ~= "" and message or ffi.string(C.kvr_status_name(status))
end

return handle
