local testing = require("kvroute.testing")

describe("dynamo", function()
  local fleet, prompt

  before_each(function()
    fleet = testing.fleet({ workers = 3 })
    prompt = testing.prompt(4096)
  end)

  it("follows a hit until the tokens in flight outweigh it", function()
    fleet:store(1, prompt, { tokens = 2048 })
    fleet:load(3, { active_tokens = 9000 })

    fleet:load(1, { active_tokens = 1000, pending_prefill_tokens = 1000 })
    assert.routes_to(1, fleet:route(prompt))
    fleet:load(1, { active_tokens = 1100, pending_prefill_tokens = 1000 })
    assert.routes_to(2, fleet:route(prompt))
  end)

  it("counts a token on the host as three quarters of one on the GPU", function()
    fleet:store(1, prompt, { tier = "cpu" })

    fleet:store(2, prompt, { tokens = 3008 })
    assert.routes_to(1, fleet:route(prompt))
    fleet:store(3, prompt, { tokens = 3136 })
    assert.routes_to(3, fleet:route(prompt))
  end)

  it("draws dearer workers too, given a temperature", function()
    local here = debug.getinfo(1, "S").source:match("^@(.*)score_spec%.lua$")
    local source = assert(io.open(here .. "score.lua"))
    local warm = source:read("*a"):gsub("TEMPERATURE = 0", "TEMPERATURE = 1")
    source:close()
    local folder = os.tmpname()
    os.execute(("rm '%s' && mkdir '%s'"):format(folder, folder))
    finally(function()
      os.remove(folder .. "/score.lua")
      os.remove(folder)
    end)
    local copy = assert(io.open(folder .. "/score.lua", "w"))
    copy:write(warm)
    copy:close()
    fleet = testing.fleet({ workers = 2, policy = folder })
    fleet:load(2, { active_tokens = 5000 })

    assert.near(1000 / (1 + math.exp(1)), fleet:spread(prompt, 1000)[2], 60)
  end)
end)
