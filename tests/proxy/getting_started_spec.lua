-- The steps of docs/getting-started.md, with its own Lua files, against mock engines.

local Rig = require("tests.proxy.rig")
local process = require("tests.support.process")

describe("the getting-started page", function()
  local rig = Rig.new()
  after_each(function() rig:stop() end)

  it("gives each team a limit and a cache of its own", function()
    local files = {}
    local page = process.read_file("docs/getting-started.md")
    for name, source in page:gmatch("```lua\n%-%- fleet/(%S+)\n(.-)```") do
      files[name] = source
    end
    assert.truthy(files["request.lua"] and files["queue.lua"])
    local keys = process.temp_dir({ keys = "k1 search\nk2 reports\nk3 guests\n" }) .. "/keys"
    rig:fleet(2, nil, { "--keys", keys, "--policies", process.temp_dir(files) })

    local function ask(key)
      local reply =
        rig:post(Rig.chat(Rig.words("a", 300)), nil, { authorization = "Bearer " .. key })
      rig:settle()
      return reply.status, tonumber(reply.headers["x-kvroute-cached-tokens"])
    end
    assert.same({ 200, 0 }, { ask("k1") })
    assert.is_true(select(2, ask("k1")) > 200)
    assert.same({ 200, 0 }, { ask("k2") })
    assert.equal(401, (ask("k4")))
    process.wait_for(function() return ask("k3") == 429 end, "the guests' limit")
  end)
end)
