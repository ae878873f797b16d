-- Discovery by a Service. An EndpointSlice may not hold a loopback address, so kubernetes_spec.lua
-- runs this in a network namespace of its own, whose only interface has 192.0.2.0/24.

local Cluster = require("tests.gateways.cluster")
local process = require("tests.support.process")

local SLICES = "/apis/discovery.k8s.io/v1 endpointslices"

local function scenario()
  local namespace = Cluster.start():namespace()
  namespace:allow("endpointslices")
  local function add_slice(name, family, endpoints)
    namespace:call("POST", SLICES, {
      metadata = { name = name, labels = { ["kubernetes.io/service-name"] = "vllm" } },
      addressType = family,
      ports = { { name = "events", port = 5557 }, { name = "http", port = 8000 } },
      endpoints = endpoints,
    })
  end
  local function endpoint(ip, conditions)
    return { addresses = { ip }, zone = "east", conditions = conditions,
      targetRef = { name = "pod-" .. ip, uid = "uid-" .. ip } }
  end
  add_slice("empty", "IPv4", nil)
  add_slice("first", "IPv4", { endpoint("192.0.2.1"), endpoint("192.0.2.9", { ready = false }) })
  add_slice("second", "IPv4", { endpoint("192.0.2.1"), endpoint("192.0.2.2") })
  add_slice("six", "IPv6", { endpoint("2001:db8::1") })

  local router = namespace:router({ "--discover", "kubernetes://service/vllm,model=m" })
  Cluster.await_workers(router, "192.0.2.1:8000 192.0.2.2:8000")
  local labels = router:listener("http://192.0.2.2:8000").labels
  assert(labels.zone == "east" and labels.pod == "pod-192.0.2.2", "the labels are wrong")

  local leaving = { ready = false, serving = true, terminating = true }
  namespace:call("PATCH", SLICES .. "/second", { endpoints = { endpoint("192.0.2.2", leaving) } })
  Cluster.await_workers(router, "192.0.2.1:8000")
  router:stop()

  router = namespace:router({ "--discover", "kubernetes://service:events/vllm" })
  Cluster.await_workers(router, "192.0.2.1:5557")
  router:stop()
end

local ok, failure = xpcall(scenario, debug.traceback)
process.clean_up()
assert(ok, failure)
