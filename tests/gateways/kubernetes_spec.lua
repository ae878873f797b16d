-- Discovery and the Helm chart, against a real API server.

local Cluster = require("tests.gateways.cluster")
local Redis = require("tests.support.redis")
local http = require("tests.support.http")
local process = require("tests.support.process")
local reserve_port = require("tests.gateways.reserve_port")
local replicas = require("tests.support.replicas")

local REQUESTS = "kvroute_kubernetes_requests_total"
local VLLM = { app = "vllm" }

describe("a kubernetes:// spec", function()
  local function refusal(spec)
    local env = { KUBERNETES_SERVICE_HOST = false, KUBERNETES_SERVICE_PORT = false }
    local status, _, err = process.run(
      { process.binary("kvroute"), "serve", "--listen", "127.0.0.1:0", "--discover", spec },
      { env = env })
    assert.is_true(status ~= 0)
    return err
  end

  it("is refused with the cause", function()
    for spec, cause in pairs({
      ["kubernetes://nodes/a"] = "write kubernetes://pool/NAME",
      ["kubernetes://pool/a/../b"] = "write kubernetes://pool/NAME",
      ["kubernetes://pods:8000"] = "write kubernetes://pool/NAME",
      ["kubernetes://pods/app=vllm"] = "need their port's number",
      ["kubernetes://pool:8000/a"] = "has its own targetPorts",
      ["kubernetes://pool/a?namespace=A/b"] = "neither namespace=NAME",
      ["kubernetes://pool/a,instance_id=1"] = "takes no instance_id",
      ["kubernetes://pool/a"] = "needs KUBERNETES_SERVICE_HOST",
    }) do
      assert.matches(cause, refusal(spec), 1, true)
    end
  end)
end)

if not Cluster.is_installed() then
  return pending("Kubernetes discovery and the Helm chart (need kube-apiserver and etcd)")
end

describe("on Kubernetes", function()
  local cluster, namespace, engine

  setup(function()
    cluster = Cluster.start()
    cluster:define(Cluster.POOLS, "InferencePool")
    cluster:define(Cluster.OBJECTIVES, "InferenceObjective")
  end)
  teardown(function() cluster:stop() end)
  before_each(function()
    namespace = cluster:namespace()
    engine = replicas.engine({ replay = false })
  end)
  after_each(replicas.stop_all)

  local function at(...)
    local list = {}
    for i, host in ipairs({ ... }) do
      list[i] = ("127.0.0.%d:%d"):format(host, engine.port)
    end
    return table.concat(list, " ")
  end

  local function follow_pods(selector, ...)
    local spec = ("kubernetes://pods:%d/%s"):format(engine.port, selector or "app=vllm")
    return replicas.await_ready(replicas.own(namespace:router({ "--discover", spec, ... })))
  end

  local function add_pool(labels, ports)
    local spec = { selector = { matchLabels = labels }, targetPorts = {} }
    for i, port in ipairs(ports) do
      spec.targetPorts[i] = { number = port }
    end
    namespace:add_custom(Cluster.POOLS, "InferencePool", "llm", spec)
  end

  local function await_state(router, state)
    process.wait_for(function() return router:worker(engine.url).state == state end, state)
  end

  describe("discovery", function()
    it("takes the ready pods that match, with their labels and roles", function()
      namespace:allow("pods")
      replicas.engine({ host = "127.0.0.2", port = engine.port })
      namespace:add_pod("a", "127.0.0.1",
        { app = "vllm", tier = "x", ["llm-d.ai/role"] = "decode" })
      namespace:add_pod("other", "127.0.0.3", VLLM)
      namespace:add_pod("encoder", "127.0.0.4",
        { app = "vllm", tier = "x", ["llm-d.ai/role"] = "encode" })
      local router = follow_pods("app=vllm+tier=x")

      Cluster.await_workers(router, at(1))
      assert.equal("kubernetes", router:worker(engine.url).origin)
      assert.equal("decode", router:worker(engine.url).role)
      assert.same({ app = "vllm", tier = "x", pod = "a", ["llm-d.ai/role"] = "decode" },
        router:listener(engine.url).labels)

      namespace:add_pod("b", "127.0.0.2", { app = "vllm", tier = "x" })
      Cluster.await_workers(router, at(1, 2))
      namespace:call("PATCH", "pods/a", { metadata = { labels = { tier = "y" } } })
      Cluster.await_workers(router, at(2))
    end)

    it("keeps the cache of a pod that is relabelled, or unready for a while", function()
      namespace:allow("pods")
      namespace:add_pod("a", "127.0.0.1", VLLM)
      local router = follow_pods()
      replicas.warm(router, engine, 1)

      namespace:call("PATCH", "pods/a", { metadata = { labels = { canary = "yes" } } })
      namespace:set_ready("a", "127.0.0.1", false)
      await_state(router, "draining")
      namespace:set_ready("a", "127.0.0.1", true)
      await_state(router, "up")

      assert.equal("yes", router:listener(engine.url).labels.canary)
      assert.equal(replicas.PROMPT_TOKENS, replicas.hit(router, 1))
    end)

    it("drains a terminating pod, which leaves after its last request", function()
      namespace:allow("pods")
      namespace:add_pod("a", "127.0.0.1", VLLM)
      local router = follow_pods()
      local booked = router:route(replicas.prompt(1), { reserve = true })

      namespace:call("DELETE", "pods/a")
      await_state(router, "draining")
      router:call("DELETE", "/reservations/" .. booked.reservation_id)
      Cluster.await_workers(router, "")
    end)

    it("starts a new pod at an old address with an empty cache and no load", function()
      namespace:allow("pods")
      namespace:add_pod("a", "127.0.0.1", VLLM)
      local router = follow_pods()
      replicas.warm(router, engine, 1)
      router:route(replicas.prompt(1), { reserve = true })
      local old_id = router:worker(engine.url).instance_id

      router:signal("STOP") -- so that it sees both changes at once
      namespace:remove_pod("a")
      namespace:add_pod("a", "127.0.0.1", VLLM)
      router:signal("CONT")
      process.wait_for(function()
        return not router:worker(old_id) and router:listener(engine.url)
      end, "the new pod")

      assert.equal(0, replicas.hit(router, 1))
      assert.equal(0, router:listener(engine.url).load.active_requests)
    end)

    it("reads every page of a long list", function()
      namespace:allow("pods")
      cluster:call("POST", namespace:path("pods?fieldManager=m[1-505]"),
        { metadata = { generateName = "a-", labels = VLLM }, spec = Cluster.POD_SPEC })
      namespace:add_pod("last", "127.0.0.1", VLLM)
      local router = follow_pods()

      Cluster.await_workers(router, at(1))
      assert.equal(2, router:metric(REQUESTS, 'result="ok"'))
    end)

    it("follows an InferencePool's selector and ports", function()
      namespace:allow("pods", "inferencepools")
      local spare = replicas.engine().port
      local ports = { math.min(engine.port, spare), math.max(engine.port, spare) }
      namespace:add_pod("a", "127.0.0.1", VLLM)
      namespace:add_pod("b", "127.0.0.2", { app = "next" },
        { ["llm-d.ai/active-ports"] = "1, " .. engine.port })
      local router = replicas.own(namespace:router({ "--discover", "kubernetes://pool/llm" }))
      router:wait_for_log("pool/llm does not exist")

      add_pool(VLLM, ports)
      Cluster.await_workers(router, ("127.0.0.1:%d 127.0.0.1:%d"):format(unpack(ports)))
      local pool = Cluster.POOLS .. " inferencepools/llm"
      namespace:call("PATCH", pool, { spec = { selector = { matchLabels = { app = "next" } } } })
      Cluster.await_workers(router, at(2))
      namespace:call("DELETE", pool)
      Cluster.await_workers(router, "")
    end)

    it("gives a request the priority of its pool's InferenceObjective", function()
      namespace:allow("pods", "inferencepools", "inferenceobjectives")
      namespace:add_pod("a", "127.0.0.1", VLLM)
      add_pool(VLLM, { engine.port })
      for name, pool in pairs({ batch = "llm", foreign = "other" }) do
        namespace:add_custom(Cluster.OBJECTIVES, "InferenceObjective", name,
          { priority = -3, poolRef = { name = pool } })
      end
      local policy = process.temp_dir({ ["request.lua"] = [[return { accept = function(request)
        return nil, "priority " .. request.priority end }]] })
      local router = replicas.own(namespace:router({
        "--discover", "kubernetes://pool/llm", "--hook", "127.0.0.1:0", "--policies", policy }))
      local port = tonumber(router:log():match("hook at %S+:(%d+)"))
      local function priority(headers)
        local reply = http.request(port, "POST", "/pick/v1/completions", { model = "m" }, headers)
        return tonumber(reply.body:match("priority (%-?%d+)"))
      end

      process.wait_for(function()
        return priority({ ["x-llm-d-inference-objective"] = "batch" }) == -3
      end, "the objective")
      assert.equal(-3, priority({ ["x-gateway-inference-objective"] = "batch" }))
      assert.equal(0, priority({ ["x-llm-d-inference-objective"] = "foreign" }))
      assert.equal(0, priority({}))
    end)

    it("says which right its Role lacks", function()
      namespace:allow("configmaps")
      local router = follow_pods()

      assert.matches("HTTP 403 pods is forbidden.*Role list and watch", router:log())
    end)

    it("keeps its workers through a restart, a revoked token and a 410", function()
      namespace:allow("pods")
      namespace:add_pod("a", "127.0.0.1", VLLM)
      namespace:add_pod("b", "127.0.0.2", VLLM)
      local router = follow_pods()
      replicas.warm(router, engine, 1)

      -- An account's tokens die with it. The open watch outlives them, until the server stops.
      namespace:call("DELETE", "serviceaccounts/router")
      namespace:call("POST", "serviceaccounts", { metadata = { name = "router" } })
      cluster:stop_server()
      replicas.await_metric(router, 2, REQUESTS, 'result="failed"')
      cluster:start_server()
      replicas.await_metric(router, 1, REQUESTS, 'result="unauthorized"')
      Cluster.await_workers(router, at(1, 2))

      namespace:remove_pod("b")
      namespace:add_pod("c", "127.0.0.3", VLLM)
      cluster:compact()
      namespace:issue_token("router")
      Cluster.await_workers(router, at(1, 3))

      assert.equal(1, router:metric(REQUESTS, 'result="expired"'))
      assert.equal(replicas.PROMPT_TOKENS, replicas.hit(router, 1))
    end)

    it("follows a Service's EndpointSlices", function()
      local isolate = "ip link set lo up && ip address add 192.0.2.1/24 dev lo && exec \"$@\""
      local function isolated(...)
        return process.run({ "sh", "-c", 'exec unshare -rn sh -c "$0" sh "$@"', isolate, ... },
          { timeout_s = 300 })
      end
      if isolated("true") ~= 0 then
        return pending("needs unshare and ip, and the right to make a network namespace")
      end
      local status, out, err = isolated("luajit", "tests/gateways/service_scenario.lua")
      assert(status == 0, out .. err)
    end)
  end)

  if not process.installed("helm") then
    return pending("the Helm chart (needs helm)")
  end

  describe("the Helm chart", function()
    local function install(...)
      cluster:helm("upgrade", "--install", "kvroute", "examples/helm/kvroute",
        "--namespace", namespace.name, ...)
    end

    local function token()
      return require("mime").unb64(namespace:call("GET", "secrets/kvroute").data.token)
    end

    --- Runs the installed Deployment's container as a process, with loopback for every host.
    local function replica(peer_port, redis)
      local deployment = namespace:call("GET", "/apis/apps/v1 deployments/kvroute")
      local pod = deployment.spec.template.spec
      local policy = process.temp_dir(namespace:call("GET", "configmaps/kvroute-policy").data)
      local options = { listen = false, token = token() }
      for i, word in ipairs({ unpack(pod.containers[1].args, 2) }) do
        options[i] = word:gsub("0%.0%.0%.0:%d+", "127.0.0.1:0")
          :gsub("=/etc/kvroute/policies", function() return "=" .. policy end)
          :gsub("=http://.*", "=http://127.0.0.1:" .. peer_port)
          :gsub("=redis://.*", function() return "=" .. redis.url end)
      end
      options.env = { KVROUTE_TOKEN = options.token }
      namespace:issue_token(pod.serviceAccountName)
      return replicas.await_ready(replicas.own(namespace:router(options)))
    end

    it("runs proxies that find the pods, share their load, and copy a peer", function()
      local score = process.temp_dir({ score = "return { score = function() return 42 end }" })
      install("--set", "engines.port=" .. engine.port,
        "--set-file", "policy.score\\.lua=" .. score .. "/score")
      namespace:add_pod("a", "127.0.0.1", VLLM)
      namespace:call("GET", "/apis/policy/v1 poddisruptionbudgets/kvroute")
      namespace:call("GET", "services/kvroute-valkey")
      local redis = replicas.own(Redis.start())

      local first = replica(reserve_port(), redis)
      replicas.warm(first, engine, 1)
      assert.equal(42, first:route(replicas.prompt(1)).score)
      local reply = first:proxy("POST", "/v1/completions", { model = "m", prompt = "a" })
      assert.equal(200, reply.status)
      local second = replica(first.port, redis)
      -- Without replay, a peer's blocks count once the next batch shows that none was missed.
      engine:await_subscribers(2)
      replicas.cache(engine, 2)
      process.wait_for(function() return replicas.hit(second, 1) > 0 end, "the peer's blocks")
    end)

    it("runs a pool's picker, and keeps its token through an upgrade", function()
      install("--set", "replicas=1")
      local first_token = token()
      install("--set", "replicas=1,mode=picker,engines.pool=llm")
      add_pool(VLLM, { engine.port })
      namespace:add_pod("a", "127.0.0.1", VLLM)
      local router = replica(reserve_port())

      assert.equal(first_token, token())
      Cluster.await_workers(router, at(1))
      assert.matches("picker at https://", router:log())
      assert.equal(0, router:metric(REQUESTS, 'result="forbidden"'))
    end)
  end)
end)
