local events = require("tests.support.events")
local http = require("tests.support.http")
local scene = require("tests.support.scene")

local stored = events.stored

describe("queries", function()
  local router

  before_each(function() router = scene.router() end)
  after_each(scene.close)

  it("give each tier with the faster ones, and leave out a worker with no hit", function()
    local prompt = events.prompt(5)
    scene.rank(router, 1):deliver(
      stored(prompt:slice(1, 2)),
      stored(prompt:slice(3, 3), { medium = "CPU" }),
      stored(prompt:slice(4, 4), { medium = "STORAGE" }),
      stored(prompt:slice(5, 5), { medium = "REMOTE" })
    )
    scene.rank(router, 2):deliver(stored(prompt:slice(1, 1), { medium = "CPU" }))
    scene.rank(router, 3)

    assert.same({
      scores = { ["1"] = { ["0"] = 8 } },
      frequencies = {},
      instances = {
        ["1"] = { longest_matched = 20, gpu = 8, dp = { ["0"] = 8 }, cpu = 12, disk = 20 },
        ["2"] = { longest_matched = 4, gpu = 0, dp = { ["0"] = 0 }, cpu = 4, disk = 4 },
      },
    }, router:call("POST", "/query", { model_name = "m", token_ids = prompt.tokens }))
  end)

  it("give each rank, and the best of them for the instance", function()
    local prompt = events.prompt(2)
    scene.rank(router, 1):deliver(stored(prompt:slice(1, 1)))
    scene.rank(router, 1, { dp_rank = 3 }):deliver(stored(prompt))

    local entry = router:query(prompt.tokens)["1"]
    assert.same({ 8, { ["0"] = 4, ["3"] = 8 } }, { entry.gpu, entry.dp })
  end)

  it("keep models, routing groups, adapters and salts apart", function()
    local prompt = events.prompt()
    local names = { lora_name = 'sql "1"', cache_salt = "rød\n" }
    scene.rank(router, 1):deliver(stored(prompt, names))
    scene.rank(router, 2, { routing_group = "blue" }):deliver(stored(prompt))
    scene.rank(router, 3, { model_name = "other" }):deliver(stored(prompt))

    assert.same({}, router:query(prompt.tokens, { lora_name = "", cache_salt = http.null }))
    assert.equal("1", (next(router:query(prompt.tokens, names))))
    assert.equal("2", (next(router:query(prompt.tokens, { routing_group = "blue" }))))
    assert.equal("3", (next(router:query(prompt.tokens, { model_name = "other" }))))
  end)

  it("find blocks by Dynamo's signed hashes", function()
    local prompt = events.prompt()
    prompt.tokens = { 1, 2, 3, 4, 5, 6, 7, 8 }
    scene.rank(router, 1):deliver(stored(prompt))
    local body = '{"model_name":"m","block_hashes":[-3803038269031200164,-1669731304162740404]%s}'

    assert.equal(8, router:call("POST", "/query_by_hash", body:format("")).instances["1"].gpu)
    local salted = router:request("POST", "/query_by_hash", body:format(',"cache_salt":""'))
    assert.equal(400, salted.status)
  end)

  it("take an empty prompt, and the largest token", function()
    local prompt = events.prompt()
    prompt.tokens[1] = 4294967295
    scene.rank(router, 1):deliver(stored(prompt))

    assert.same({}, router:query({}))
    assert.equal(8, router:query(prompt.tokens)["1"].gpu)
  end)

  it("name what is wrong with a body, and lose nothing by it", function()
    local prompt = events.prompt()
    scene.rank(router, 1):deliver(stored(prompt))
    local function body(rest) return '{"model_name":"m","token_ids":[1],' .. rest .. "}" end

    for _, case in ipairs({
      { "/query", "", 400, "" },
      { "/query", '{"model_name":', 400, "byte" },
      { "/query", body('"x":' .. ("["):rep(1e5)), 413, "128" },
      { "/query", "[]", 422, "object" },
      { "/query", '{"token_ids":[1]}', 422, "model_name" },
      { "/query", '{"model_name":"m"}', 422, "token_ids" },
      { "/query", '{"model_name":"m","token_ids":[1,-1]}', 422, "token_ids[1]" },
      { "/query", '{"model_name":"m","token_ids":[4294967296]}', 422, "token_ids[0]" },
      { "/query", body('"cache_salt":7'), 422, "cache_salt" },
      { "/query", body('"lora_name":"' .. ("x"):rep(4097) .. '"'), 422, "lora_name" },
      { "/query", body('"routing_group":"none"'), 404, "'none'" },
      { "/query_by_hash", '{"model_name":"m","block_hashes":"1"}', 422, "block_hashes" },
      { "/route", body('"explain":"yes"'), 422, "explain" },
      { "/route", body('"max_tokens":-1'), 422, "max_tokens" },
      { "/route", '{"model_name":"absent","token_ids":[]}', 404, "'absent'" },
    }) do
      local reply = router:request("POST", case[1], case[2])
      assert.equal(case[3], reply.status, case[2]:sub(1, 80))
      assert.matches(case[4], reply.json.error, 1, true)
    end
    assert.equal(8, router:query(prompt.tokens)["1"].gpu)
  end)
end)
