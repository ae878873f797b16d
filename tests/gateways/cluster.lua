-- A real Kubernetes API server and its etcd, on loopback, with no nodes. Nothing here reads the
-- user's own kubeconfig or environment, so no other cluster can be reached by mistake.

local Daemon = require("tests.support.daemon")
local http = require("tests.support.http")
local process = require("tests.support.process")
local reserve_port = require("tests.gateways.reserve_port")

local Cluster = {}
Cluster.__index = Cluster

local ADMIN_TOKEN = "the-administrator-of-this-test"
local START_S = 180

Cluster.POOLS = "/apis/inference.networking.k8s.io/v1"
Cluster.OBJECTIVES = "/apis/llm-d.ai/v1alpha2"
Cluster.RBAC = "/apis/rbac.authorization.k8s.io/v1"

function Cluster.is_installed()
  return process.installed("kube-apiserver") and process.installed("etcd")
end

local function curl(self, method, path, body)
  local kind = method == "PATCH" and "merge-patch+json" or "json"
  return process.run({
    "curl", "--disable", "--silent", "--show-error", "--fail-with-body", "--noproxy", "*",
    "--cacert", self.ca_file, "--header", "Authorization: Bearer " .. ADMIN_TOKEN,
    "--header", "Content-Type: application/" .. kind, "--request", method,
    "--data-binary", body and http.encode(body) or "", self.url .. path,
  }, { timeout_s = START_S })
end

--- As the administrator. Returns the reply's text.
function Cluster:call(method, path, body)
  local status, out, err = curl(self, method, path, body)
  assert(status == 0, ("%s %s: %s%s"):format(method, path, err, out))
  return out
end

local function await_path(self, path)
  process.wait_for(function()
    process.sleep(0.1)
    return curl(self, "GET", path) == 0
  end, function() return path .. " from " .. self.server:describe() end, START_S)
end

--- Without its cache, the server refuses a version as soon as etcd has compacted it.
function Cluster:start_server()
  local key = self.directory .. "/accounts.key"
  self.server = process.spawn({
    "kube-apiserver", "--etcd-servers", "http://127.0.0.1:" .. self.etcd_port,
    "--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1", "--secure-port", self.port,
    "--endpoint-reconciler-type", "none", "--cert-dir", self.directory, "--watch-cache=false",
    "--token-auth-file", self.directory .. "/tokens.csv", "--authorization-mode", "RBAC",
    "--service-account-issuer", self.url, "--service-account-key-file", key,
    "--service-account-signing-key-file", key, "--service-cluster-ip-range", "10.96.0.0/24",
    "--disable-admission-plugins", "ServiceAccount",
  })
  await_path(self, "/readyz")
end

function Cluster:stop_server()
  self.server:kill()
end

function Cluster.start()
  local self = setmetatable({}, Cluster)
  self.port, self.etcd_port = reserve_port(), reserve_port()
  self.url = "https://127.0.0.1:" .. self.port
  self.directory = process.temp_dir({ ["tokens.csv"] = ADMIN_TOKEN .. ",a,a,system:masters\n" })
  self.ca_file = self.directory .. "/apiserver.crt"
  assert(process.run({ "openssl", "genrsa", "-out", self.directory .. "/accounts.key" }) == 0)
  local clients = "http://127.0.0.1:" .. self.etcd_port
  local peers = "http://127.0.0.1:" .. reserve_port()
  self.etcd = process.spawn({
    "etcd", "--data-dir", self.directory .. "/etcd", "--listen-client-urls", clients,
    "--advertise-client-urls", clients, "--listen-peer-urls", peers,
    "--initial-advertise-peer-urls", peers, "--initial-cluster", "default=" .. peers,
  })
  self:start_server()
  self.kubeconfig = process.write_file(self.directory .. "/kubeconfig", http.encode({
    apiVersion = "v1", kind = "Config", ["current-context"] = "test",
    users = { { name = "test", user = { token = ADMIN_TOKEN } } },
    clusters = {
      { name = "test", cluster = { server = self.url, ["certificate-authority"] = self.ca_file } },
    },
    contexts = { { name = "test", context = { cluster = "test", user = "test" } } },
  }):gsub("\\/", "/"))
  return self
end

function Cluster:stop()
  self.server:kill()
  self.etcd:kill()
end

--- Makes every version before the present one too old to watch from.
function Cluster:compact()
  local function etcd(path, body)
    local reply = assert(http.request(self.etcd_port, "POST", path, body))
    assert(reply.status == 200, reply.body)
    return reply.json
  end
  local revision = etcd("/v3/kv/range", { key = "AA==" }).header.revision
  etcd("/v3/kv/compaction", { revision = revision, physical = true })
end

--- Installs a resource that takes any spec. `api` is Cluster.POOLS or Cluster.OBJECTIVES.
function Cluster:define(api, kind)
  local group, version = api:match("/apis/(.*)/(.*)")
  local plural = kind:lower() .. "s"
  local schema = { type = "object", ["x-kubernetes-preserve-unknown-fields"] = true }
  self:call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", {
    metadata = {
      name = plural .. "." .. group,
      annotations = { ["api-approved.kubernetes.io"] = "unapproved, for a test" },
    },
    spec = {
      group = group, scope = "Namespaced", names = { kind = kind, plural = plural },
      versions = {
        { name = version, served = true, storage = true, schema = { openAPIV3Schema = schema } },
      },
    },
  })
  await_path(self, api .. "/" .. plural)
end

--- Runs helm against this cluster alone, and fails unless it succeeds.
function Cluster:helm(...)
  local argv = { "env", "-i", "PATH=" .. os.getenv("PATH"), "HOME=" .. self.directory, "helm",
    "--kubeconfig", self.kubeconfig, ... }
  local status, out, err = process.run(argv, { timeout_s = START_S })
  assert(status == 0, out .. err)
end

local Namespace = {}
Namespace.__index = Namespace

function Cluster:namespace()
  local made = self:call("POST", "/api/v1/namespaces", { metadata = { generateName = "test-" } })
  local name = http.decode(made).metadata.name
  local ca = process.read_file(self.ca_file)
  local account = process.temp_dir({ namespace = name, ["ca.crt"] = ca })
  return setmetatable({ cluster = self, name = name, account = account }, Namespace)
end

--- `path` is like "pods/a" or "/apis/apps/v1 deployments".
function Namespace:path(path)
  local api, rest = path:match("^(/%S+) (.*)")
  return ("%s/namespaces/%s/%s"):format(api or "/api/v1", self.name, rest or path)
end

function Namespace:call(method, path, body)
  return http.decode(self.cluster:call(method, self:path(path), body))
end

--- Puts a new token of that service account where the router reads it.
function Namespace:issue_token(account)
  local path = ("serviceaccounts/%s/token"):format(account)
  local token = self:call("POST", path, { spec = { expirationSeconds = 3600 } }).status.token
  process.write_file(self.account .. "/token", token)
end

--- Makes the account "router", which may list and watch those resources in this namespace.
function Namespace:allow(...)
  local name = { name = "router" }
  self:call("POST", "serviceaccounts", { metadata = name })
  self:call("POST", Cluster.RBAC .. " roles", {
    metadata = name,
    rules = { { apiGroups = { "*" }, resources = { ... }, verbs = { "list", "watch" } } },
  })
  self:call("POST", Cluster.RBAC .. " rolebindings", {
    metadata = name,
    roleRef = { kind = "Role", name = "router" },
    subjects = { { kind = "ServiceAccount", name = "router", namespace = self.name } },
  })
  self:issue_token("router")
end

function Namespace:set_ready(name, ip, is_ready)
  local ready = { type = "Ready", status = is_ready and "True" or "False" }
  self:call("PATCH", ("pods/%s/status"):format(name), {
    status = { phase = "Running", podIP = ip, podIPs = { { ip = ip } }, conditions = { ready } },
  })
end

Cluster.POD_SPEC = { nodeName = "node", containers = { { name = "engine", image = "none" } } }

--- A ready pod. With no kubelet, it stays terminating once deleted, until `remove_pod`.
function Namespace:add_pod(name, ip, labels, annotations)
  local metadata = { name = name, labels = labels, annotations = annotations }
  self:call("POST", "pods", { metadata = metadata, spec = Cluster.POD_SPEC })
  self:set_ready(name, ip, true)
end

function Namespace:remove_pod(name)
  self:call("DELETE", ("pods/%s?gracePeriodSeconds=0"):format(name))
end

function Namespace:add_custom(api, kind, name, spec)
  self:call("POST", ("%s %ss"):format(api, kind:lower()), {
    apiVersion = api:sub(#"/apis/" + 1), kind = kind, metadata = { name = name }, spec = spec,
  })
end

--- A router as a pod of this namespace would run it. `options` is as for Daemon.start.
function Namespace:router(options)
  table.insert(options, "--kubernetes-account=" .. self.account)
  options.env = options.env or {}
  options.env.KUBERNETES_SERVICE_HOST = "127.0.0.1"
  options.env.KUBERNETES_SERVICE_PORT = tostring(self.cluster.port)
  return Daemon.start(options)
end

--- Waits until the router's workers are these, as in "127.0.0.1:80 127.0.0.2:80".
function Cluster.await_workers(router, expected)
  local function listed()
    local list = {}
    for i, worker in ipairs(router:workers()) do
      list[i] = worker.url:match("//(.*)")
    end
    table.sort(list)
    return table.concat(list, " ")
  end
  process.wait_for(function() return listed() == expected end, function()
    return ("%q, not %q, from %s"):format(expected, listed(), router.process:describe())
  end, 60)
end

return Cluster
