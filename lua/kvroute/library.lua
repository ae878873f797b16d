-- Finds and loads libkvroute: in $KVROUTE_BUILD, else in this checkout's build/, else in the
-- installation that holds this file, else wherever the system's loader looks.

if not jit then
  error("kvroute's modules need LuaJIT; run specs with `busted --lua=luajit`", 0)
end

local ffi = require("ffi")

local INSTALLED = "libkvroute.so.0"
local MULTIARCH = { x64 = "x86_64-linux-gnu", arm64 = "aarch64-linux-gnu" }

---@return string[]
local function places()
  local build = os.getenv("KVROUTE_BUILD")
  if build and build ~= "" then
    return { build .. "/libkvroute.so" }
  end
  local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
  local prefix = here .. "/../../../.." -- from PREFIX/share/lua/5.1/kvroute
  return {
    here .. "/../../build/libkvroute.so",
    prefix .. "/lib/" .. INSTALLED,
    prefix .. "/lib64/" .. INSTALLED,
    ("%s/lib/%s/%s"):format(prefix, MULTIARCH[ffi.arch] or "", INSTALLED),
    INSTALLED,
  }
end

---@return ffi.namespace*
local function load_library()
  local failures = {}
  for _, path in ipairs(places()) do
    local ok, result = pcall(ffi.load, path)
    if ok then
      ffi.cdef(require("kvroute.declarations"))
      return result
    end
    failures[#failures + 1] = "\n  " .. tostring(result)
  end
  error("cannot load libkvroute; build or install it, or set KVROUTE_BUILD to its directory:"
    .. table.concat(failures), 0)
end

-- busted forgets modules between spec files. The library must outlive every finalizer that points
-- into it, and its types must be declared once, so the registry keeps it.
local registry = debug.getregistry()
registry["kvroute.library"] = registry["kvroute.library"] or load_library()

---@type any
local library = registry["kvroute.library"]
return library
