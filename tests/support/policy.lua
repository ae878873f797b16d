-- Policies that are written inside a spec, and the library's log.

local C = require("kvroute.library")
local ffi = require("ffi")
local process = require("tests.support.process")
local testing = require("kvroute.testing")

local policy = {}

--- A scratch directory. Names may have one subfolder, as in "lib/cost.lua".
function policy.directory(files)
  local directory = process.temp_dir()
  for name, text in pairs(files) do
    local folder = name:match("^(.*)/")
    if folder then
      assert(process.run({ "mkdir", "-p", directory .. "/" .. folder }) == 0)
    end
    process.write_file(directory .. "/" .. name, text)
  end
  return directory
end

--- The environment for a busted of another folder that is to load this build's library.
function policy.kit_environment()
  local _, build = process.run({ "realpath", process.binary("") })
  local sanitizer = process.read_file("/proc/self/maps"):match("/%S*/libasan%.so%S*")
  return { KVROUTE_BUILD = build:match("[^\n]*"), LD_PRELOAD = sanitizer,
    ASAN_OPTIONS = sanitizer and "detect_leaks=0" }
end

--- A fleet of the test kit, under a policy with these files.
function policy.fleet(files, options)
  options = options or {}
  options.policy = policy.directory(files)
  return testing.fleet(options)
end

--- Keeps the library's log lines in the returned list, for each spec of the `describe` that calls
--- this with its `before_each` and `after_each`.
function policy.capture_log(before_each, after_each)
  local lines, sink = {}, nil
  before_each(function()
    require("table.clear")(lines)
    jit.off() -- compiled code must not call C that calls back
    jit.flush()
    sink = ffi.cast("kvr_log_fn", function(_, _, message)
      lines[#lines + 1] = ffi.string(message)
    end)
    C.kvr_log_set_sink(sink, nil)
  end)
  after_each(function()
    C.kvr_log_set_sink(nil, nil)
    sink:free()
    jit.on()
  end)
  return lines
end

--- Fails unless `text` has `part` in it, word for word.
function policy.has(part, text)
  if not tostring(text):find(part, 1, true) then
    error(("expected to find\n  %s\nin\n  %s"):format(part, tostring(text)), 2)
  end
end

--- Fails unless `body` raises an error that has `part` in it. Returns the message.
function policy.raises(part, body)
  local ok, message = pcall(body)
  if ok or not tostring(message):find(part, 1, true) then
    error(("expected the error\n  %s\nand got\n  %s"):format(part, ok and "none" or message), 2)
  end
  return message
end

return policy
