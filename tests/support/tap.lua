-- A running `kvroute tap --json`.

local cjson = require("cjson")
local process = require("tests.support.process")

local Tap = {}
Tap.__index = Tap

--- Takes the command's arguments. `endpoint` is what it follows, or the port that it bound.
function Tap.start(...)
  local child = process.spawn({ process.binary("kvroute"), "tap", "--json", ... })
  local endpoint = child:wait_for_log("%f[%l][fl]%l+ing a?t? ?(%l+://%S+)\n")
  return setmetatable({ process = child, endpoint = endpoint, taken = 0 }, Tap)
end

--- Waits for its next `count` lines, and returns them decoded.
function Tap:lines(count)
  local lines = process.wait_for(function()
    local all = {}
    for line in self.process:stdout():gmatch("([^\n]*)\n") do
      all[#all + 1] = line
    end
    return #all >= self.taken + count and { unpack(all, self.taken + 1, self.taken + count) }
  end, function()
    return ("line %d of %s"):format(self.taken + count, self.process:describe())
  end)
  self.taken = self.taken + count
  for i, line in ipairs(lines) do
    lines[i] = cjson.decode(line)
  end
  return lines
end

--- Fails unless its next lines are these. Each is a batch's number or a note such as "restart".
function Tap:expect(...)
  local got = {}
  for i, line in ipairs(self:lines(select("#", ...))) do
    got[i] = line.stream or line.seq
  end
  require("luassert").same({ ... }, got)
end

function Tap:stop()
  self.process:stop()
end

return Tap
