-- Pairs over vLLM's NIXL connector. The mock engines count any use of a handle that would corrupt
-- a real decoder's cache.

local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")

local CHAT, COMPLETIONS = Rig.CHAT, "/v1/completions"
local IN_ORDER = [[return {
  score = function(worker, request)
    if request.headers["x-picky"] and request.phase == "decode" and request.try > 1 then
      return nil
    end
    return -(worker.labels.place or 0)
  end,
  split = function(_, request) return not request.headers["x-local"] end,
}]]

describe("a fleet with NIXL pairs", function()
  local rig = Rig.new()
  local prefillers, decoders

  local function serve(prefiller_count, decoder_count, options)
    prefillers, decoders = {}, {}
    for i = 1, prefiller_count + decoder_count do
      local engine = rig:engine({ nixl = true })
      engine.spec =
        (",role=%s,labels.place=%d"):format(i <= prefiller_count and "prefill" or "decode", i)
      table.insert(i <= prefiller_count and prefillers or decoders, engine)
    end
    rig:serve(options or { score = IN_ORDER })
  end

  local function total(name)
    local sum = 0
    for _, engine in ipairs(rig.engines) do
      sum = sum + (engine.process:poll() and 0 or engine:stats()[name])
    end
    return sum
  end

  local function served_by(reply)
    assert.equal(200, reply.status, reply.body)
    return { reply.headers["x-kvroute-prefill-worker"] or "local",
      reply.headers["x-kvroute-worker"] }
  end

  local function chat(fields)
    return Rig.chat(Rig.words(math.random(1e9), 80), fields)
  end

  after_each(function()
    local ok, failure = pcall(function()
      assert.equal(0, total("corruptions"))
      process.wait_for(function() return total("leases") == 0 end,
        "the prefillers' blocks to be freed")
    end)
    rig:stop()
    assert(ok, failure)
  end)

  it("serves all four APIs, streamed or not", function()
    serve(1, 1)
    for _, stream in ipairs({ false, true }) do
      for path, body in pairs({
        [CHAT] = chat({ max_completion_tokens = 4, min_tokens = 3,
          stream_options = stream and { include_usage = true } or nil }),
        [COMPLETIONS] = { model = "m", prompt = Rig.words("c", 80), max_tokens = 4 },
        ["/v1/responses"] = { model = "m", input = Rig.words("r", 80), max_output_tokens = 4 },
        ["/v1/messages"] =
          { model = "m", max_tokens = 4, messages = { { role = "user", content = "Hi" } } },
      }) do
        body.stream = stream
        assert.same({ prefillers[1].url, decoders[1].url }, served_by(rig:post(body, path)))
      end
    end
    assert.equal(8, decoders[1]:stats().pulls)
  end)

  it("records both legs, and books each only while it works", function()
    serve(1, 1)
    prefillers[1]:set({ paused = true })
    decoders[1]:set({ paused = true })
    local client = rig:open(chat())
    local function await_load(wanted)
      process.wait_for(function()
        local p, d = rig.router:listener(prefillers[1].url).load,
          rig.router:listener(decoders[1].url).load
        return http.encode({ p.active_requests, p.pending_prefill_tokens > 0, d.active_requests,
          d.pending_prefill_tokens }) == wanted
      end, wanted)
    end
    await_load("[1,true,1,0]")
    prefillers[1]:set({ paused = false })
    await_load("[0,false,1,0]")
    decoders[1]:set({ paused = false })
    local reply = client:read()
    rig:await_active(0)
    local phases = {}
    for _, try in ipairs(rig:decision(reply).tries) do
      phases[try.phase] = try.outcome
    end
    assert.same({ prefill = "ok", decode = "ok" }, phases)
  end)

  it("prefills locally what `split` or one handle does not cover", function()
    serve(1, 1)
    local alone = { "local", decoders[1].url }
    assert.same(alone, served_by(rig:post(chat(), CHAT, { ["x-local"] = "1" })))
    assert.same(alone, served_by(rig:post(chat({ n = 2 }))))
    assert.same(alone, served_by(rig:post(chat({ prompt_logprobs = 1 }))))
    assert.same(alone, served_by(rig:post({ model = "m", prompt = { "a b", "c d" } }, COMPLETIONS)))
    assert.equal(0, prefillers[1]:stats().remote_prefills)
    assert.equal(3, rig.router:metric("kvroute_pair_prefills_total", '"unsplittable"'))
  end)

  it("by default skips the prefiller when the decoder holds nearly all of the prompt", function()
    serve(1, 2, {})
    local turns = { "Be brief.", Rig.words("a", 6000) }
    local first = served_by(rig:post(Rig.chat(turns)))
    assert.equal(prefillers[1].url, first[1])
    rig:settle()
    turns[3], turns[4] = "Yes", "Why?"
    assert.same({ "local", first[2] }, served_by(rig:post(Rig.chat(turns))))
  end)

  it("keeps a client's own transfer fields from every engine", function()
    serve(1, 1)
    local half = '{"do_remote_prefill":true}' -- this alone kills a real engine, and the mock
    local body =
      ('{"model":"m","prompt":"Hi","kv_transfer_params":%s,"kv_transfer_p\\u0061rams":%s}')
      :format(half, half)
    assert.equal(200, rig:post(body, COMPLETIONS, { ["x-local"] = "1" }).status)
    assert.equal('{"model":"m","prompt":"Hi"}', decoders[1]:stats().last_request.body)
    assert.equal(200, rig:post(body, COMPLETIONS).status)

    local nested = rig:post(chat({ vllm_xargs = { kv_transfer_params = "x" } }))
    assert.matches("vllm_xargs.kv_transfer_params", nested.json.error.message, 1, true)
    assert.equal(400, rig:post("\31\139", CHAT, { ["content-encoding"] = "gzip" }).status)
  end)

  it("uses another prefiller when one fails, and none when none is left", function()
    serve(2, 1)
    prefillers[1]:set({ fail_status = 500 })
    assert.same({ prefillers[2].url, decoders[1].url }, served_by(rig:post(chat())))
    prefillers[1]:kill()
    prefillers[2]:kill()
    assert.same({ "local", decoders[1].url }, served_by(rig:post(chat())))
  end)

  it("relays a prefiller's 4xx, and calls no decoder", function()
    serve(2, 1)
    prefillers[1]:set({ fail_status = 400 })
    assert.equal(400, rig:post(chat({ stream = true })).status)
    assert.same({ 0, 0 }, { prefillers[2]:stats().requests, decoders[1]:stats().requests })
  end)

  --- Kills the first decoder while the request's prefill runs.
  local function lose_decoder_during_prefill(headers)
    prefillers[1]:set({ paused = true })
    local client = rig:open(chat(), CHAT, headers)
    process.wait_for(function() return prefillers[1]:stats().running == 1 end)
    decoders[1]:kill()
    prefillers[1]:set({ paused = false })
    return client:read()
  end

  it("gives a handle that no decoder has read to the next", function()
    serve(1, 2)
    assert.same({ prefillers[1].url, decoders[2].url }, served_by(lose_decoder_during_prefill()))
    assert.equal(1, prefillers[1]:stats().remote_prefills)
  end)

  it("releases a handle that no decoder will take", function()
    serve(1, 2)
    assert.equal(503, lose_decoder_during_prefill({ ["x-picky"] = "1" }).status)
    process.wait_for(function()
      return rig.router:metric("kvroute_pair_unused_handles_total", '"released"') == 1
    end)
    assert.equal(0, prefillers[1]:stats().expired_leases)
  end)

  it("prefills again when a decoder dies with the handle", function()
    serve(1, 2)
    decoders[1]:set({ paused = true })
    local client = rig:open(chat({ stream = true }))
    process.wait_for(function() return decoders[1]:stats().pulls == 1 end)
    decoders[1]:kill()
    assert.same({ prefillers[1].url, decoders[2].url }, served_by(client:read()))
    assert.equal(2, prefillers[1]:stats().remote_prefills)
  end)

  it("does not blame the decoder when the prefiller dies before the transfer", function()
    serve(1, 1)
    decoders[1]:set({ hang = true })
    local client = rig:open(chat({ stream = true }))
    process.wait_for(function() return prefillers[1]:stats().leases == 1 end)
    prefillers[1]:kill()
    decoders[1]:set({ hang = false })
    assert.same({ "local", decoders[1].url }, served_by(client:read()))
  end)

  it("cancels the prefill when its client leaves", function()
    serve(1, 1)
    prefillers[1]:set({ paused = true })
    local client = rig:open(chat())
    process.wait_for(function() return prefillers[1]:stats().running == 1 end)
    client:close()
    process.wait_for(function() return prefillers[1]:stats().aborted == 1 end)
    assert.equal(0, decoders[1]:stats().requests)
  end)

  it("returns a pair from /route, with a reservation for each leg", function()
    serve(1, 1)
    local choice = rig.router:route({ 1, 2, 3 }, { reserve = true })
    assert.same({ prefillers[1].url, decoders[1].url }, { choice.prefill.url, choice.url })
    assert.equal(2, rig:load().active_requests)
    rig.router:call("DELETE", "/reservations/" .. choice.prefill.reservation_id)
    assert.equal(1, rig:load().active_requests)
    rig.router:call("DELETE", "/reservations/" .. choice.reservation_id)
  end)
end)
