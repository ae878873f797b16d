-- Runs the soak for tools/soak, whose arguments are the seconds, the seed and perhaps "pairs".

local process = require("tests.support.process")
local soak = require("tests.soak.soak")

local function report(result, round, rounds)
  print(("checkpoint %d/%d: no load, no over-credit in %d answers, %.0f%% of hits found, %.1f MB")
    :format(round, rounds, result.answers, 100 * result.credited / result.held,
      result.memory_kb[round] / 1024))
  io.flush()
end

local passed, result =
  xpcall(soak, debug.traceback, tonumber(arg[1]), tonumber(arg[2]), arg[3] == "pairs", report)
process.clean_up()
if not passed then
  io.stderr:write(result, "\nThe soak failed, with seed ", arg[2], ".\n")
  os.exit(1)
end

local names = {}
for name in pairs(result.counts) do
  table.insert(names, name)
end
table.sort(names)
for _, name in ipairs(names) do
  print(("%9d  %s"):format(result.counts[name], name))
end
print(("Descriptors: %d at the start, %d at the end."):format(unpack(result.descriptors)))
print("The soak passed.")
