local Rig = require("tests.proxy.rig")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

describe("--keys", function()
  local rig = Rig.new()
  local engine, path

  after_each(function() rig:stop() end)

  local function start(keys, files)
    path = process.temp_dir({ keys = keys }) .. "/keys"
    engine = rig:fleet(1, nil, { "--keys", path, "--policies", process.temp_dir(files) })
  end

  local function ask(headers)
    return (rig:post(Rig.chat("Hi"), nil, headers))
  end

  local function status_with(key)
    return ask({ authorization = "Bearer " .. key }).status
  end

  it("admits a listed key in either header, and names its tenant", function()
    start("\239\187\191# key tenant\r\n\r\n  k#1\tsearch  # a comment\r\nk2 batch")

    for headers, tenant in pairs({
      [{ authorization = "Bearer k#1" }] = "search",
      [{ authorization = "bearer  k2" }] = "batch",
      [{ ["x-api-key"] = "k2" }] = "batch",
      [{ authorization = "Bearer placeholder", ["x-api-key"] = "k#1" }] = "search",
    }) do
      local reply = ask(headers)
      assert.same({ 200, tenant }, { reply.status, rig:decision(reply).tenant })
    end
  end)

  it("answers 401 to anything else, and asks no engine", function()
    start("k1 search\n# k2 batch\n")

    for _, header in ipairs({
      "Bearer k", "Bearer k11", "Bearer K1", "Bearer k2", "Bearer search", "Bearer k1 search",
      "Bearer #", "Bearer", "Basic k1", "k1",
    }) do
      assert.equal(401, ask({ authorization = header }).status, header)
    end
    assert.equal("invalid_api_key", ask().json.error.code)
    assert.equal(401, rig.router:proxy("GET", "/v1/models").status)
    assert.equal(200, rig.router:proxy("GET", "/health").status)
    assert.equal(0, engine:stats().requests)
    assert.equal(12, rig.router:metric("kvroute_model_refusals_total", '"invalid_api_key"'))
  end)

  it("shows a key to neither the policy nor the engine", function()
    start("hush search", { ["request.lua"] = [[return { accept = function(request)
      if request.headers.authorization or request.headers["x-api-key"] then return nil, "seen" end
    end }]] })

    assert.equal(200, ask({ authorization = "Bearer hush", ["x-api-key"] = "hush" }).status)
    local headers = engine:stats().last_request.headers
    assert.same({}, { headers.authorization, headers["x-api-key"] })
  end)

  it("follows edits, and keeps the old keys while the file has an error", function()
    start("old search")

    process.write_file(path, "new search")
    process.wait_for(function() return status_with("new") == 200 end, "the new key")
    assert.equal(401, status_with("old"))

    process.write_file(path, "newer search\nhushhush\n")
    local reply = rig.router:request("POST", "/reload")
    assert.equal(422, reply.status)
    assert.matches("keys:2: expected two words", reply.json.keys.reload_error, 1, true)
    assert.same({ 200, 401 }, { status_with("new"), status_with("newer") })
    assert.equal(1, rig.router:metric("kvroute_reload_failed", '"keys"', '"keys:2"'))
    assert.is_nil(rig.router:log():find("hush"))

    process.write_file(path, "")
    rig.router:call("POST", "/reload")
    assert.equal(401, status_with("new"))
  end)

  it("stops the start, and kvroute check, at a bad file", function()
    for content, complaint in pairs({
      ["a b\nhush\n"] = "keys:2: expected two words",
      ["hush b c\n"] = "keys:1: expected two words",
      ["hush a\n\nhush b\n"] = "keys:3: line 1 has the same key",
      ["h\0u\0s\0h\0 \0a\0"] = "keys:1: it has a zero byte",
      ["hush " .. ("t"):rep(257)] = "keys:1: the tenant is longer",
    }) do
      local folder = process.temp_dir({
        keys = content, ["kvroute.lua"] = 'return { proxy = "127.0.0.1:0", keys = "keys" }',
      })
      local config = folder .. "/kvroute.lua"
      local status, errors = scene.refusal({ "--config", config })
      assert.equal(1, status)
      assert.matches(complaint, errors, 1, true)
      assert.is_nil(errors:find("hush"))
      local checked = { process.run({ process.binary("kvroute"), "check", config }) }
      assert.matches(complaint, checked[3], 1, true)
    end
  end)

  it("is refused without a port that it would guard", function()
    local _, errors = scene.refusal({ "--keys", process.temp_dir({ keys = "" }) .. "/keys" })
    assert.matches("the control port has --token-file", errors, 1, true)
  end)
end)
