-- libkvroute for LuaJIT. Specs of policies want kvroute.testing instead.

local C = require("kvroute.library")
local ffi = require("ffi")

return {
  version = ffi.string(C.kvr_version()),
  Digest = require("kvroute.digest"),
  Index = require("kvroute.index"),
  Policy = require("kvroute.policy"),
  Relay = require("kvroute.relay"),
  Router = require("kvroute.router"),
  codec = require("kvroute.codec"),
}
