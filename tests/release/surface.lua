-- What programs and operators can depend on in a build, one fact to a line. After a release,
--
--   LUA_PATH='./?.lua;;' luajit tests/release/surface.lua >tests/release/VERSION/surface.txt

local Rig = require("tests.proxy.rig")
local Resolver = require("tests.support.resolver")
local process = require("tests.support.process")
local redis = require("tests.support.redis")

local surface = {}

local function output(...)
  local status, text, errors = process.run({ ... })
  assert(status == 0, errors)
  return text
end

local function header()
  return (process.read_file("src/kvroute.h"):gsub("/%*.-%*/", ""))
end

local function add_functions(add)
  local library = process.binary("libkvroute.so")
  local exported = output("nm", "--dynamic", "--defined-only", library)
  add("soname %s", output("objdump", "-p", library):match("SONAME%s+(%S+)"))
  for declaration, name in header():gmatch("\n(%a[^\n(]-(kvr_[%w_]+)%b());") do
    if exported:find(" T " .. name .. "\n", 1, true) then
      -- Parameters' names are free to change.
      add("function %s", (declaration:gsub("%s+", " "):gsub("([ *])[%w_]+([,)])", "%1%2")))
    end
  end
end

-- The compiler gives the layout, through a program that prints it.
local function add_layout(add)
  local source = { '#include "kvroute.h"\n#include <stdio.h>\nint main(void) {' }
  local function show(format, ...)
    source[#source + 1] = ("printf(%q, %s); puts(\"\");"):format(format, table.concat({ ... }, ","))
  end
  for body, name in header():gmatch("typedef struct (%b{}) ([%w_]+);") do
    show("struct " .. name .. " %zu", "sizeof(" .. name .. ")")
    for field in body:gsub("%b[]", ""):gmatch("([%w_]+);") do
      show(("field %s.%s %%zu %%zu"):format(name, field), ("offsetof(%s, %s)"):format(name, field),
        ("sizeof(((%s *)0)->%s)"):format(name, field))
    end
  end
  for body in header():gmatch("enum (%b{})") do
    for name in body:gmatch("KVR_[%u%d_]+") do
      show("constant " .. name .. " %d", name)
    end
  end
  local directory = process.temp_dir({ ["layout.c"] = table.concat(source, "\n") .. "}" })
  output("cc", "-Isrc", "-o", directory .. "/layout", directory .. "/layout.c")
  for line in output(directory .. "/layout"):gmatch("[^\n]+") do
    add("%s", line)
  end
end

local function add_flags(add)
  local kvroute = process.binary("kvroute")
  for command in output(kvroute, "--help"):gmatch("\n  (%l+) ") do
    for flag in output(kvroute, command, "--help"):gmatch("\n  (%-%-[%l-]+)") do
      add("flag %s %s", command, flag)
    end
  end
end

local function add_routes(add, router)
  local document = require("tests.support.openapi").document
  for path, item in pairs(document.paths) do
    for method in pairs(item) do
      add("route %s %s", method:upper(), path)
    end
  end
  for _, path in ipairs(surface.PROXY_PATHS) do
    if router:proxy("PUT", path).status == 405 then
      add("proxy_route %s", path)
    end
  end
end

local function add_metrics(add, router)
  local text = router:request("GET", "/metrics").body
  for name, kind in text:gmatch("# TYPE (%S+) (%S+)") do
    add("metric %s %s", name, kind)
  end
  for name, labels in text:gmatch("\n([%w_]+)(%b{})") do
    for label in labels:gmatch('([%w_]+)="') do
      add("label %s %s", name, label)
    end
  end
end

-- The proxy publishes no list of its routes, so each of these is tried.
surface.PROXY_PATHS = {
  "/health", "/v1/models", "/v1/models/m", "/v1/chat/completions", "/v1/completions",
  "/v1/responses", "/v1/responses/id", "/v1/responses/id/cancel", "/v1/responses/id/input_items",
  "/v1/messages", "/v1/chat/completions/batch", "/v1/messages/count_tokens", "/generate",
  "/generative_scoring", "/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/v1/classify",
  "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank", "/tokenize", "/v1/tokenize",
  "/detokenize", "/v1/detokenize", "/v1/audio/speech", "/v1/audio/transcriptions",
  "/v1/audio/translations",
}

--- Returns the set of lines.
function surface.read()
  local lines = {}
  local function add(format, ...)
    lines[format:format(...)] = true
  end
  add_functions(add)
  add_layout(add)
  add_flags(add)

  -- Some series exist only while their feature is on.
  local rig, store, directory = Rig.new(), redis.start(), process.temp_dir()
  local resolver = Resolver.start({})
  rig:fleet(1, nil, { "--state", directory .. "/state", "--trace-out", directory .. "/trace",
    "--shadow", "library:lmetric", "--load-store", store.url, "--discover", "http://none.test:1",
    "--resolver", resolver.address, "--accept-events", "ipc://" .. directory .. "/events",
    "--peer", rig:engine().url })
  rig:post(Rig.chat(Rig.words("a", 100)))
  add_routes(add, rig.router)
  add_metrics(add, rig.router)
  rig:stop()
  store:stop()
  resolver:stop()
  return lines
end

if not ... then
  local sorted = {}
  for line in pairs(surface.read()) do
    sorted[#sorted + 1] = line
  end
  table.sort(sorted)
  print(table.concat(sorted, "\n"))
  process.clean_up()
end

return surface
