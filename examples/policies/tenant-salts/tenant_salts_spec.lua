local testing = require("kvroute.testing")

describe("salts by tenant", function()
  local fleet, prompt
  before_each(function()
    fleet, prompt = testing.fleet({ workers = 1 }), testing.prompt(256)
    fleet:store(1, prompt, { cache_salt = fleet:submit(prompt, { tenant = "ab" }).cache_salt })
  end)

  local function hit(options)
    return fleet:submit(prompt, options).chosen.cached_tokens
  end

  it("give a tenant its own cache, and nobody else's", function()
    assert.equal(256, hit({ tenant = "ab" }))
    assert.equal(0, hit({ tenant = "cd" }))
  end)

  it("cannot be forged with a client's own salt", function()
    assert.equal(0, hit({ tenant = "a", cache_salt = "b" }))
    assert.equal(0, hit({ tenant = "ab", cache_salt = "private" }))
  end)

  it("refuse a request that has no tenant", function()
    assert.refuses("no_tenant", fleet:submit(prompt))
  end)
end)
