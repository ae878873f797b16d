-- Running `kvroute sim`, for its specs and for compare.lua.

local http = require("tests.support.http")
local process = require("tests.support.process")

local sim = {}

--- The command line for `words`, which are split at spaces, and then the other arguments.
function sim.argv(words, ...)
  local argv = { process.binary("kvroute"), "sim" }
  for word in words:gmatch("%S+") do
    argv[#argv + 1] = word
  end
  for _, argument in ipairs({ ... }) do
    argv[#argv + 1] = argument
  end
  return argv
end

--- Returns the exit status, standard output and standard error.
function sim.run(words, ...)
  return process.run(sim.argv(words, ...), { timeout_s = 600 })
end

--- The list that --json prints.
function sim.results(words, ...)
  local status, output, errors = sim.run("--json " .. words, ...)
  assert(status == 0, ("exit status %d: %s"):format(status, errors))
  return http.decode(output)
end

--- The message of a run that must fail with `status` and print no result.
function sim.refusal(status, words, ...)
  local got, output, errors = sim.run(words, ...)
  assert(got == status and output == "", ("exit status %d: %s%s"):format(got, output, errors))
  return errors
end

--- The first of `results` with the least `key`, from the index `first` on.
function sim.least(results, key, first)
  local best = results[first]
  for i = first, #results do
    best = results[i][key] < best[key] and results[i] or best
  end
  return best
end

--- A trace line whose prompt has one block of 512 tokens for each id, and one token more.
function sim.line(timestamp, ids, output_length)
  return ('{"timestamp": %s, "input_length": %d, "output_length": %d, "hash_ids": [%s]}\n'):format(
    timestamp, 512 * #ids + 1, output_length or 1, table.concat(ids, ", "))
end

--- Saves a trace, and returns its path.
function sim.trace(...)
  return process.write_file(process.temp_dir() .. "/trace.jsonl", table.concat({ ... }))
end

--- Saves a policy with these hooks in score.lua, and returns its directory.
function sim.policy(hooks)
  return process.temp_dir({ ["score.lua"] = "return { " .. hooks .. " }" })
end

return sim
