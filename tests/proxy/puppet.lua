-- An engine that sends scripted bytes, for what the simulated vLLM never does: other engines'
-- routes, odd framing and failures.
--
-- A route is a list of steps. A step is a string to send, one of the constants below, or
-- `{ bytes = ..., times = ... }`.

local http = require("tests.support.http")
local process = require("tests.support.process")

local Puppet = {}
Puppet.__index = Puppet

Puppet.HOLD = { hold = true } -- until release()
Puppet.CLOSE = { close = true }
Puppet.RESET = { reset = true }
Puppet.CLOSE_AT_NEXT_REQUEST = { after_request = true }
Puppet.STREAM_HEAD = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
  .. "Transfer-Encoding: chunked\r\n\r\n"
Puppet.STREAM_END = "0\r\n\r\n"

function Puppet.chunk(bytes)
  return ("%x\r\n%s\r\n"):format(#bytes, bytes)
end

--- A whole reply. `body` is a string, or a table to send as JSON.
function Puppet.reply(body, status, headers)
  body = type(body) == "table" and http.encode(body) or body
  local head = "HTTP/1.1 %d X\r\nContent-Type: application/json\r\n%sContent-Length: %d\r\n\r\n"
  return head:format(status or 200, headers or "", #body) .. body
end

--- The route /v1/models. Each model is a name, or a whole entry.
function Puppet.models(owner, ...)
  local data = {}
  for i, model in ipairs({ ... }) do
    data[i] = type(model) == "table" and model or { id = model, owned_by = owner }
  end
  return { Puppet.reply({ object = "list", data = data }) }
end

--- By default it is a healthy vLLM that serves "m", with no events and no tokenizer.
function Puppet.start(routes)
  local all = { ["/health"] = { Puppet.reply({}) }, ["/v1/models"] = Puppet.models("vllm", "m") }
  for path, steps in pairs(routes or {}) do
    all[path] = steps
  end
  local child = process.spawn({ "luajit", "tests/proxy/puppet_server.lua", http.encode(all) })
  local port = tonumber(child:wait_for_log("port (%d+)\n"))
  return setmetatable({ process = child, port = port, url = "http://127.0.0.1:" .. port }, Puppet)
end

local function control(self, path, body)
  return http.decode(assert(http.request(self.port, "POST", path, body or "")).body)
end

--- Replaces routes. False removes one.
function Puppet:set(routes)
  control(self, "/_routes", routes)
end

function Puppet:release()
  control(self, "/_release")
end

--- Returns `left`, how many clients left during a hold; `closed`, a set of connections' numbers as
--- strings; and `sent`, the bytes of repeated steps.
function Puppet:state()
  return control(self, "/_state")
end

--- The requests for a path: `{method, path, headers, body, connection}` each.
function Puppet:seen(path)
  local found = {}
  for _, request in ipairs(self:state().seen) do
    found[#found + 1] = request.path:match("^[^?]*") == path and request or nil
  end
  return found
end

function Puppet:await(path, count)
  return process.wait_for(function()
    return self:seen(path)[count or 1]
  end, "a request for " .. path)
end

function Puppet:stop()
  self.process:kill()
end

return Puppet
