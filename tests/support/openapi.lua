-- Holds the control port's exchanges to docs/openapi.json. It knows the file's keywords only.

local http = require("tests.support.http")
local process = require("tests.support.process")

local openapi = { document = http.decode(process.read_file("docs/openapi.json")) }

local function resolve(node)
  local target = node["$ref"] and openapi.document
  for step in (node["$ref"] or ""):gmatch("/([^/]+)") do
    target = assert(target[step], node["$ref"])
  end
  return target or node
end

-- Decoded JSON does not tell an empty array from an empty object.
local IS = {
  null = function(value) return value == http.null end,
  boolean = function(value) return type(value) == "boolean" end,
  string = function(value) return type(value) == "string" end,
  number = function(value) return type(value) == "number" end,
  integer = function(value) return type(value) == "number" and value % 1 == 0 end,
  array = function(value) return type(value) == "table" and type(next(value)) ~= "string" end,
  object = function(value) return type(value) == "table" and #value == 0 end,
}

local function any(list, test)
  for _, item in ipairs(type(list) == "table" and list or { list }) do
    if test(item) then
      return true
    end
  end
  return false
end

--- Raises an error that names the first place where `value` does not fit.
function openapi.check_value(schema, value, place)
  schema = resolve(schema)
  local function demand(holds, problem)
    return holds or error(("%s %s"):format(place, problem), 0)
  end
  demand(any(schema.type, function(name) return IS[name](value) end), "has the wrong type")
  demand(not schema.enum or any(schema.enum, function(v) return v == value end), "is not listed")
  if type(value) ~= "table" then
    return
  end
  for _, name in ipairs(schema.required or {}) do
    demand(value[name] ~= nil, "lacks " .. name)
  end
  for key, item in pairs(value) do
    local inner = schema.items or (schema.properties or {})[key] or schema.additionalProperties
    demand(inner ~= false, "has the undocumented field " .. key)
    if inner then
      openapi.check_value(inner, item, place .. "." .. key)
    end
  end
end

local function find_operation(method, path)
  for template, item in pairs(openapi.document.paths) do
    if path:match("^[^?]*"):find("^" .. template:gsub("{id}", "[^/]*") .. "$") then
      return item[method:lower()]
    end
  end
end

--- Checks a reply, and the request's body too if it was a table and was accepted.
function openapi.check(method, path, body, reply)
  local place = ("%s %s %d:"):format(method, path, reply.status)
  local operation = find_operation(method, path)
  if not operation then
    assert(method == "HEAD" or reply.status >= 400, place .. " the route is not documented")
    return
  end
  local response = operation.responses[tostring(reply.status)]
  response = resolve(assert(response, place .. " the status is not documented"))
  local media = (reply.headers["content-type"] or ""):match("^[^;]+")
  local content = (response.content or {})[media]
  assert(content or not (response.content or media), place .. " the type is not documented")
  if content and content.schema then
    openapi.check_value(content.schema, reply.json, place .. " reply")
  end
  if type(body) == "table" and reply.status < 300 then
    local schema = operation.requestBody.content["application/json"].schema
    openapi.check_value(schema, body, place .. " request")
  end
end

return openapi
