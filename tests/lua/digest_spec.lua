local kvroute = require("kvroute")
local testing = require("kvroute.testing")

describe("a digest", function()
  local TEXT, TOKENS = ("word "):rep(400), testing.prompt(400)
  local router, worker

  local function digest_of(...)
    local pieces = {}
    for i, text in ipairs({ ... }) do
      pieces[i] = { text = text, kind = i % 2 == 1 and "user" or "reply" }
    end
    return kvroute.Digest.new({ pieces = pieces })
  end

  local function place(digest)
    local job = assert(router:begin({ model = "m" }))
    assert(job:set_prompt({ model = "m", digest = digest }))
    collectgarbage()
    return assert(job:place()), job
  end

  local function store(session_id)
    local hashes = {}
    for i = 1, #TOKENS / 16 do
      hashes[i] = i
    end
    assert(worker:apply({ events = {
      { type = "stored", hashes = hashes, tokens = TOKENS, block_size = 16,
        session_id = session_id },
    } }))
  end

  before_each(function()
    router = kvroute.Router.new()
    worker = assert(router:add_worker({ instance_id = 1, model = "m" }))
  end)

  it("finds a chat's cache from the tag that its first turn's stores echoed", function()
    local first = digest_of(TEXT)
    local decision, job = place(first)
    local tag = first:tag(decision.reservation_id)
    router:start(decision.reservation_id)
    store(tag)
    first:set_prompt_tokens(#TOKENS)
    job:close()
    router:tick(10)

    local second = digest_of(TEXT, "An answer.", "And then?")

    assert.is_true(place(second).chosen.cached_tokens >= 368)
    assert.is_true(second:info().promised)
    assert.same({ true, false }, { kvroute.Digest.is_tag(tag), kvroute.Digest.is_tag("mine") })
    assert.equal("yes", worker:echo())
    assert.equal(1, router:learning_stats().learned_from_tags)
  end)

  it("or from tokens that the router was told", function()
    store(nil)
    router:set_learned_bytes(2 ^ 20)

    assert(router:learn_tokens({ model = "m", prompt = { tokens = TOKENS } }, digest_of(TEXT)))

    assert.is_nil(router:should_ask({ model = "m" }, digest_of(TEXT)))
    assert.is_true(place(digest_of(TEXT)).chosen.cached_tokens >= 368)
    assert.equal(2 ^ 20, router:learning_stats().max_bytes)
  end)
end)

describe("a worker", function()
  local prompt = testing.prompt(64)

  it("forgets one adapter's blocks", function()
    local fleet = testing.fleet({ policy = false })
    fleet:store(1, prompt)
    fleet:store(1, prompt, { lora_name = "a" })

    fleet:worker(1):forget_adapter("a")

    assert.same({ 64, 0 },
      { fleet:cached(1, prompt), fleet:cached(1, prompt, { lora_name = "a" }) })
  end)

  it("is credited with a store that it shares", function()
    local fleet = testing.fleet({ policy = false })
    assert(fleet:worker(1):set_store("pool", "external"))
    assert(fleet:worker(2):set_store("pool", "external"))

    fleet:store(1, prompt, { tier = "external" })

    assert.equal(64, fleet:cached(2, prompt))
  end)
end)
