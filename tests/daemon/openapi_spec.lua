-- The other specs in this folder hold each of their exchanges to the file, through support/scene.

local openapi = require("tests.support.openapi")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

local function sorted(list)
  table.sort(list)
  return list
end

describe("docs/openapi.json", function()
  after_each(scene.close)

  it("lists the daemon's routes and no others, as does the manual", function()
    local served, documented = {}, {}
    local source = process.read_file("src/ports/control/routes.c")
    for method, path in source:gmatch('{"(%u+)", "([^"]+)"') do
      served[#served + 1] = method .. " " .. path
    end
    for path, item in pairs(openapi.document.paths) do
      documented[#documented + 1] = next(item):upper() .. " " .. path
    end
    assert.same(sorted(documented), sorted(served))
    local manual = process.read_file("docs/http-api.md")
    for _, route in ipairs(served) do
      assert(manual:find("`" .. route .. "`", 1, true), route)
    end
  end)

  it("has the daemon's version, and every field of a registration", function()
    local _, version = process.run({ process.binary("kvroute"), "--version" })
    assert.equal(version:match("%S+\n"), openapi.document.info.version .. "\n")

    local taken, documented = {}, { "key_file" }
    for name in process.read_file("src/fleet/spec.c"):gmatch('{%u+%("?([%l_]+)"?,') do
      taken[#taken + 1] = name
    end
    for name in pairs(openapi.document.components.schemas.Registration.properties) do
      documented[#documented + 1] = name
    end
    assert.same(sorted(documented), sorted(taken))
  end)

  it("fits what each route does with a good request, a bad one and a wrong method", function()
    local engine = scene.engine()
    local router = scene.router({ "--worker", engine.url, proxy = true })
    process.wait_for(function() return router:call("GET", "/history")[1] end)

    for path, item in pairs(openapi.document.paths) do
      local method, operation = next(item)
      path, method = path:gsub("{id}", "1"), method:upper()
      local expected = operation.requestBody and 400 or path:find("/1") and 404 or 200
      assert.equal(expected, router:request(method, path, "{").status, path)
      local wrong = router:request("PUT", path)
      assert.same({ 405, method }, { wrong.status, wrong.headers.allow:match("%u+") })
    end
  end)

  it("can tell a reply that does not fit", function()
    local function verdict(status, json)
      local reply =
        { status = status, json = json, headers = { ["content-type"] = "application/json" } }
      return select(2, pcall(openapi.check, "GET", "/ready", nil, reply))
    end
    assert.is_nil(verdict(200, { status = "ok" }))
    assert.matches("lacks status", verdict(200, {}))
    assert.matches("undocumented field extra", verdict(200, { status = "ok", extra = 1 }))
    assert.matches("wrong type", verdict(200, { status = 1 }))
    assert.matches("not listed", verdict(200, { status = "fine" }))
    assert.matches("status is not documented", verdict(418, {}))
  end)
end)
