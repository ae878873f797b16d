local testing = require("kvroute.testing")

describe("pairs in one zone", function()
  local fleet
  before_each(function()
    fleet = testing.fleet({
      workers = {
        { role = "decode", labels = { zone = "east" } },
        { role = "prefill", labels = { zone = "west" } },
        { role = "prefill", labels = { zone = "east" } },
      },
    })
  end)

  it("pass over a prefiller elsewhere, even one that holds the prompt", function()
    local prompt = testing.prompt(16384)
    fleet:store(2, prompt)

    local request = fleet:submit(prompt)

    assert.routes_to(1, request)
    assert.equal(3, request.prefill_id)
  end)

  it("leave the prefill to the decoder when its zone has no prefiller", function()
    fleet:worker(3):set_state("down")

    local request = fleet:submit(testing.prompt(16384))

    assert.routes_to(1, request)
    assert.is_nil(request.prefill_id)
  end)
end)
