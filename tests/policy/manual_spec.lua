-- Runs the examples of docs/policies.md, and holds its tables and the editor stubs to the sandbox.

local process = require("tests.support.process")
local support = require("tests.support.policy")
local testing = require("kvroute.testing")

local MANUAL = process.read_file("docs/policies.md")

local function section(heading)
  return (MANUAL .. "\n## "):match("\n## " .. heading .. "\n(.-)\n## ")
end

--- The fenced blocks, each with its `language`, its `text`, and the `output` that follows it.
local function blocks_of(text)
  local blocks = {}
  for language, body in text:gmatch("```(%a+)\n(.-\n)```") do
    if language == "text" then
      blocks[#blocks].output = body
    else
      blocks[#blocks + 1] = { language = language, text = body }
    end
  end
  return blocks
end

local function path_of(block)
  return block.text:match("^%-%- (%S+)\n")
end

--- Whether each wanted line is there. "..." stands for any text.
local function shows(output, wanted)
  for line in wanted:gmatch("[^\n]+") do
    local pattern = line:gsub("%p", "%%%0"):gsub("%%%.%%%.%%%.", "[^\n]*")
    if not ("\n" .. output .. "\n"):find("\n" .. pattern .. "\n") then
      return false
    end
  end
  return true
end

describe("the tutorial", function()
  it("works as written", function()
    local directory, address, router = process.temp_dir(), nil, nil
    finally(function() return router and router:stop() end)
    local function shell(commands)
      local script = 'PATH=$KVROUTE_BUILD:$PATH; cd "$0"; ' .. commands
      local env = support.kit_environment()
      env = commands:find("^busted") and env or { KVROUTE_BUILD = env.KVROUTE_BUILD }
      return process.spawn({ "sh", "-ec", script, directory }, { env = env })
    end
    local function run(block)
      local child = shell((block.text:gsub("127%.0%.0%.1:8090", address or "")))
      local status = child:wait(120)
      block.log = child:log()
      return block.output and shows(block.log, block.output) or (not block.output and status == 0)
    end

    for _, block in ipairs(blocks_of(section("Tutorial"))) do
      if block.language == "lua" then
        process.write_file(directory .. "/" .. path_of(block), block.text)
      elseif block.text:find("^kvroute serve") then
        router = shell("exec " .. block.text:gsub("\n$", " --listen 127.0.0.1:0"))
        address = router:wait_for_log("control port at http://([%d.]+:%d+)%D")
      elseif block.text:find("^curl") then -- an edit takes a moment
        process.wait_for(function() return run(block) end, function()
          return block.output .. "from " .. block.text .. "and got " .. block.log
        end)
      elseif not run(block) then
        error(block.text .. "gave\n" .. block.log)
      end
    end
    assert.is_table(router)
  end)
end)

describe("the example", function()
  support.capture_log(before_each, after_each)
  local prompt = testing.prompt(1024)

  local function fleet_of(name, workers)
    local files = {}
    for _, block in ipairs(blocks_of(section("Examples"))) do
      local folder, file = path_of(block):match("^(.-)/(.*)")
      files[file] = folder == name and block.text or files[file]
    end
    local directory = support.directory(files)
    local status, _, complaints = process.run({ process.binary("kvroute"), "check", directory })
    assert.same({ 0, "" }, { status, complaints })
    return testing.fleet({ policy = directory, workers = workers })
  end

  it("`shed` refuses batch work on a busy fleet", function()
    local fleet, batch = fleet_of("shed"), { headers = { ["x-priority"] = "batch" } }
    fleet:load(1, { active_requests = 8 })
    assert.routes_to(2, fleet:route(prompt, batch))

    fleet:load(2, { active_requests = 80 })

    assert.refuses("the policy excluded every worker", fleet:route(prompt, batch))
    assert.routes_to(1, fleet:route(prompt))
  end)

  it("`rest` avoids a worker that failed, for a while", function()
    local fleet = fleet_of("rest")
    fleet:store(2, prompt)

    fleet:finish(fleet:route(prompt, { reserve = true }), { ok = false })

    assert.routes_to(1, fleet:route(prompt))
    fleet:advance(10)
    assert.routes_to(2, fleet:route(prompt))
    assert.same({ rests = 1 }, fleet:counters())
  end)

  it("`tiers` values host memory by link, and refuses the disk", function()
    local fleet = fleet_of("tiers", { {}, { labels = { link = "nvlink" } } })
    fleet:store(1, prompt, { tier = "cpu" })
    fleet:store(2, prompt, { tier = "cpu" })

    assert.routes_to(2, fleet:route(prompt))
    assert.same({ false, "slow_tier" }, { fleet:store(1, prompt, { tier = "disk" }) })
    assert.same({ false, "non_local_locality" }, { fleet:store(1, prompt, { locality = "FAR" }) })
  end)
end)

describe("the fields", function()
  local STUBS = process.read_file("lua/kvroute/types.lua")

  --- Each view's file, and a hook that reads a field which is close to none.
  local READERS = {
    worker = { "score.lua", "score = function(worker) return worker.zzzzzz end" },
    request = { "score.lua", "score = function(_, request) return request.zzzzzz end" },
    outcome = { "score.lua", "finish = function(_, outcome) return outcome.zzzzzz end" },
    event = { "gate.lua", "gate = function(event) return event.zzzzzz end" },
    subject = { "key.lua", "key = function(subject) return subject.zzzzzz end" },
  }

  local function sorted_matches(text, pattern)
    local names = {}
    for name in text:gmatch(pattern) do
      names[#names + 1] = name
    end
    table.sort(names)
    return names
  end

  for view, reader in pairs(READERS) do
    it(("of `%s` are the same in the sandbox, the stubs and the manual"):format(view), function()
      local _, refusal = require("kvroute.policy").load(
        support.directory({ [reader[1]] = "return { " .. reader[2] .. " }" }))
      local class = "@class %(exact%) kvroute%." .. view:gsub("^.", string.upper) .. "\n(.-)\n\n"
      local stubs = sorted_matches(STUBS:match(class), "@field (%S+)")
      local rows = MANUAL:match("### `" .. view .. "`.-|%-%-%-|(.-)\n\n")
      local first_cells = table.concat(sorted_matches(rows, "\n|([^|]*)"))

      assert.same(stubs, sorted_matches(first_cells, "`(.-)`"))
      assert.equal((table.concat(stubs, ", "):gsub("?", "")), refusal:match("there are (.*)"))
    end)
  end
end)
