-- A plain HTTP/1.1 client. It hides nothing, so specs can also watch streams and misbehave.

local cjson = require("cjson").new()
local socket = require("socket")
local tls = require("tests.support.tls")

local PATIENCE_S = 20

local http = { null = cjson.null, decode = cjson.decode }

--- The ports that speak TLS, each with true or the path of its CA file.
http.tls_ports = {}

--- JSON. Empty tables become arrays, except at the top and under the key `labels`.
function http.encode(value)
  return (cjson.encode(value):gsub('"([%w_]+)":{}', function(key)
    return key ~= "labels" and ('"%s":[]'):format(key) or nil
  end))
end

local Connection = {}
Connection.__index = Connection

--- Returns a connection, whose `socket` is LuaSocket's; or nil and the reason.
function http.connect(port, host)
  host = host or "127.0.0.1"
  local tcp, failure = socket.connect(host, port)
  if not tcp then
    return nil, failure
  end
  tcp:settimeout(PATIENCE_S)
  tcp:setoption("tcp-nodelay", true)
  local trusted = http.tls_ports[port]
  if trusted then
    tcp, failure = tls.wrap(tcp, PATIENCE_S, trusted == true and tls.files() or trusted)
    if not tcp then
      return nil, failure
    end
  end
  return setmetatable({ socket = tcp, authority = host .. ":" .. port }, Connection)
end

--- `body` is a string, or a table to send as JSON. In `headers`, false drops a default.
function Connection:send(method, path, body, headers)
  body = type(body) == "table" and http.encode(body) or body
  local fields = {
    host = self.authority,
    ["content-type"] = body and "application/json",
    ["content-length"] = body and #body,
  }
  for name, value in pairs(headers or {}) do
    fields[name:lower()] = value
  end
  local lines = { ("%s %s HTTP/1.1"):format(method, path) }
  for name, value in pairs(fields) do
    lines[#lines + 1] = value and name .. ": " .. value or nil
  end
  self.method = method
  return self.socket:send(table.concat(lines, "\r\n") .. "\r\n\r\n" .. (body or ""))
end

--- Returns `{status, headers}`, with header names in lower case; or nil and the reason.
function Connection:read_head()
  local line, failure = self.socket:receive("*l")
  if not line then
    return nil, failure
  end
  local reply = { status = tonumber((assert(line:match("^HTTP/1%.%d (%d+)"), line))), headers = {} }
  for field in function() return (assert(self.socket:receive("*l"))) end do
    if field == "" then
      break
    end
    local name, value = field:match("^([^:]+):%s*(.*)$")
    local earlier = reply.headers[name:lower()]
    reply.headers[name:lower()] = earlier and earlier .. ", " .. value or value
  end
  return reply
end

--- The next piece of a chunked body: "" at its end, or nil and the reason if it was cut short.
function Connection:read_chunk()
  local line, failure = self.socket:receive("*l")
  if not line then
    return nil, failure
  end
  local chunk, cut = self.socket:receive(tonumber(line:match("^%x+"), 16) + 2)
  return chunk and chunk:sub(1, -3), cut
end

local function read_chunks(connection)
  local chunks = {}
  repeat
    local chunk = connection:read_chunk()
    chunks[#chunks + 1] = chunk
  until not chunk or chunk == ""
  return table.concat(chunks), chunks[#chunks] == ""
end

--- Adds `body`, `complete` and, if the body is JSON, `json` to a head. Returns it.
function Connection:read_body(reply)
  local length = tonumber(reply.headers["content-length"])
  if self.method == "HEAD" or reply.status < 200 or reply.status == 204 or length == 0 then
    reply.body, reply.complete = "", true
  elseif reply.headers["transfer-encoding"] then
    reply.body, reply.complete = read_chunks(self)
  else
    local body, _, part = self.socket:receive(length or "*a")
    reply.body, reply.complete = body or part, body ~= nil
  end
  if reply.complete and reply.body ~= "" and (reply.headers["content-type"] or ""):find("json") then
    reply.json = cjson.decode(reply.body)
  end
  return reply
end

--- A whole reply, or nil and the reason.
function Connection:read()
  local reply, failure = self:read_head()
  return reply and self:read_body(reply), failure
end

function Connection:request(method, path, body, headers)
  self:send(method, path, body, headers) -- a refusal can come before the whole body is taken
  return self:read()
end

function Connection:close()
  self.socket:close()
end

--- One request on a connection of its own.
function http.request(port, method, path, body, headers)
  local connection, failure = http.connect(port)
  if not connection then
    return nil, failure
  end
  local reply
  reply, failure = connection:request(method, path, body, headers)
  connection:close()
  return reply, failure
end

return http
