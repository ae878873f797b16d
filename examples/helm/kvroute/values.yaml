image:
  repository: kvroute # where you pushed the image of examples/Dockerfile
  tag: "" # the chart's appVersion
  pullSecrets: []

# proxy: clients call the Service on port 8000.
# picker: a gateway calls it on port 9002. Name it in your InferencePool's endpointPickerRef.
mode: proxy

# With more than one, they share their load through Valkey, and a new one copies a peer's index.
replicas: 2

# The engines: the pods of `pool`, else those of `service`, else those that `selector` matches.
# Start vLLM with:
#   --enable-prompt-tokens-details --kv-events-config '{"enable_kv_cache_events": true,
#     "publisher": "zmq", "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}'
engines:
  pool: "" # an InferencePool
  service: ""
  selector: app=vllm
  port: 8000 # of the pods, for `selector`
  options: [] # of each worker, such as events=tcp://pod:5557

picker:
  tls: true # most gateways dial TLS
  certificateSecret: "" # of type kubernetes.io/tls; without one the certificate is self-signed
  endpoints: 1 # above 1, only for a gateway that follows a list

# Files of the policy directory, by name. What is missing is the default. After a `helm upgrade`
# the replicas load it within the kubelet's sync period, with no restart and no loss of their index.
#   --set-file 'policy.score\.lua=my-policy/score.lua'
policy: {}

# A Secret whose key `token` guards the control port. Without one the chart makes its own.
tokenSecret: ""

valkey:
  image: valkey/valkey:8
  url: "" # of a Valkey or Redis that you already have, in place of the chart's

shutdownSeconds: 120 # how long a stopping replica waits for its streams
extraArgs: [--index-mb=1024]
resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 4Gi}
nodeSelector: {}
tolerations: []
