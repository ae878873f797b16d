-- A DNS server of the spec's own. `address` is for kvroute's --resolver.

local cjson = require("cjson")
local process = require("tests.support.process")

local Resolver = {}
Resolver.__index = Resolver

Resolver.SERVFAIL = 2

function Resolver.start(zone)
  local self = setmetatable({ path = process.temp_dir() .. "/zone.json" }, Resolver)
  self:serve(zone or {})
  self.process = process.spawn({ "luajit", "tests/support/dns_server.lua", self.path })
  self.address = "127.0.0.1:" .. self.process:wait_for_log("port (%d+)\n")
  return self
end

--- `zone` maps each name that exists to a table with any of: `a` and `aaaa`, lists of addresses;
--- `alias`, to answer through a CNAME; `code`, an error; `delay_s`; and `silent`, for no answer.
function Resolver:serve(zone)
  assert(os.rename(process.write_file(self.path .. ".new", cjson.encode(zone)), self.path))
end

function Resolver:stop()
  self.process:kill()
end

return Resolver
