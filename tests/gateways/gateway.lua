-- The real gateways, run from the recipes in examples/gateways with free loopback ports.

local http = require("tests.support.http")
local process = require("tests.support.process")
local reserve_port = require("tests.gateways.reserve_port")

local Gateway = {}
Gateway.__index = Gateway

local function find(name)
  local status, path = process.run({ "sh", "-c", 'command -v "$0"', name })
  return status == 0 and path:match("[^\n]*") or nil
end

Gateway.envoy = os.getenv("ENVOY") or find("envoy")
Gateway.haproxy = find("haproxy")

-- Debian's Lua module cannot be installed beside LuaJIT's headers, so nginx may have been unpacked
-- anywhere. Its modules are then under the same prefix.
local nginx_prefix = (find("nginx") or ""):match("(.*)/s?bin/nginx")
Gateway.nginx = nginx_prefix
  and process.read_file(nginx_prefix .. "/lib/nginx/modules/ngx_http_lua_module.so")
  and find("nginx")

--- The port that the router's log gives for "picker", "picker health" or "hook".
function Gateway.port_of(router, name)
  return tonumber((assert(router:log():match(name .. " at %a+://%S+:(%d+)"), name)))
end

--- `edits` lists pairs of a pattern, which the recipe must have, and its replacement.
local function recipe(name, edits)
  local text = assert(process.read_file("examples/gateways/" .. name))
  for _, edit in ipairs(edits) do
    local count
    text, count = text:gsub(edit[1], function() return tostring(edit[2]) end)
    assert(count > 0, name .. " no longer has " .. edit[1])
  end
  return process.temp_dir({ [name] = text }) .. "/" .. name
end

local function launch(port, argv, env)
  local self = setmetatable({ port = port, process = process.spawn(argv, { env = env }) }, Gateway)
  process.wait_for(function()
    assert(not self.process:poll(), self.process:describe())
    return http.connect(port)
  end, argv[1], 60):close()
  return self
end

local function start_envoy(name, router_port, edits)
  local port = reserve_port()
  local path = recipe(name, {
    { "port_value: 8000}", ("port_value: %d}"):format(port) },
    { "port_value: 900%d}", ("port_value: %d}"):format(router_port) },
    unpack(edits or {}),
  })
  return launch(port, { Gateway.envoy, "--disable-hot-restart", "--concurrency", "1",
    "--log-level", "warning", "--config-path", path })
end

function Gateway.start_ext_proc(router, edits)
  return start_envoy("envoy.yaml", Gateway.port_of(router, "picker"), edits)
end

--- The edits that set ext_proc's two body modes.
function Gateway.modes(request, response)
  return {
    { "request_body_mode: [%u_]+", "request_body_mode: " .. request },
    { "response_body_mode: [%u_]+", "response_body_mode: " .. response },
  }
end

function Gateway.start_ext_authz(router)
  return start_envoy("envoy-ext-authz.yaml", Gateway.port_of(router, "hook"), { { '"10"', '"1"' } })
end

function Gateway.start_nginx(router)
  local port, directory = reserve_port(), process.temp_dir()
  local settings = ("\nhttp { access_log off; lua_package_path '%s/share/lua/5.1/?.lua;;';")
    :format(nginx_prefix)
  for _, kind in ipairs({ "client_body", "proxy", "fastcgi", "uwsgi", "scgi" }) do
    settings = settings .. (" %s_temp_path %s/%s;"):format(kind, directory, kind)
  end
  local path = recipe("nginx.conf", {
    { "%f[%d]9004%f[%D]", Gateway.port_of(router, "hook") },
    { "listen 127.0.0.1:8000", "listen 127.0.0.1:" .. port },
    { "/usr/lib/", nginx_prefix .. "/lib/" },
    { "\nhttp {", settings },
  })
  local globals = ("daemon off; master_process off; pid %s/pid;"):format(directory)
  local _, machine = process.run({ "uname", "-m" })
  return launch(port, { Gateway.nginx, "-e", "stderr", "-p", directory, "-c", path, "-g", globals },
    { LD_LIBRARY_PATH = ("%s/lib/%s-linux-gnu"):format(nginx_prefix, machine:match("%S+")) })
end

function Gateway.start_haproxy(router)
  local port = reserve_port()
  local path = recipe("haproxy.cfg", {
    { "%f[%d]9004%f[%D]", Gateway.port_of(router, "hook") },
    { "bind 127.0.0.1:8000", "bind 127.0.0.1:" .. port },
    { "lua%-load ", "lua-load examples/gateways/" },
  })
  return launch(port, { Gateway.haproxy, "-db", "-f", path })
end

function Gateway:request(method, path, body, headers)
  local reply, failure = http.request(self.port, method, path, body, headers)
  return reply or error(("no reply (%s) from %s"):format(failure, self.process:describe()), 2)
end

function Gateway:post(body, headers)
  return self:request("POST", "/v1/chat/completions", body, headers)
end

--- Sends a chat, and returns the connection on which to read its reply.
function Gateway:open(body, headers)
  local connection = assert(http.connect(self.port))
  assert(connection:send("POST", "/v1/chat/completions", body, headers))
  return connection
end

function Gateway:stop()
  self.process:kill()
end

return Gateway
