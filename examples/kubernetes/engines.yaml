# A headless Service, whose name resolves to the address of each ready engine. Start them with:
#   vllm serve MODEL --enable-prompt-tokens-details --enable-scale-out --kv-events-config \
#     '{"enable_kv_cache_events": true, "publisher": "zmq",
#       "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}'
apiVersion: v1
kind: Service
metadata:
  name: vllm-engines
spec:
  clusterIP: None
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000}
