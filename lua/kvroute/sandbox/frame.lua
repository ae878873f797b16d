-- The memory that the sandbox shares with C: src/core/policy/frame.h.

local ffi = require("ffi")
local natives = require("kvroute.sandbox.natives")

ffi.cdef(require("kvroute.declarations"))
ffi.cdef(require("kvroute.sandbox.declarations"))

local layout = 0
local STRUCTS = "frame candidate event request request_view outcome_view worker_facts"
for name in STRUCTS:gmatch("%S+") do
  layout = layout + ffi.sizeof("kvr_" .. name)
end
assert(layout == natives.layout, "the FFI declarations are stale: run tools/ffi-declarations")

---@type any
local frame = ffi.cast("kvr_frame *", natives.frame)
return frame
