# Envoy carries the requests, and kvroute picks their engines, over TLS.
#   kvroute serve --picker 127.0.0.1:9002 --tls picker --worker http://10.0.0.1:8000 ...
#   envoy -c envoy.yaml
static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: 8000}}
      per_connection_buffer_limit_bytes: 8388608 # in BUFFERED mode, the largest request
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: llm
                route_config:
                  virtual_hosts:
                    - name: llm
                      domains: ["*"]
                      routes:
                        - match: {prefix: /v1/}
                          route: {cluster: engines, timeout: 0s}
                http_filters:
                  # A client must never choose the destination, even while the picker is down.
                  - name: strip
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations: [{remove: x-gateway-destination-endpoint}]
                  - name: pick
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service: {envoy_grpc: {cluster_name: picker}}
                      processing_mode:
                        request_body_mode: FULL_DUPLEX_STREAMED
                        response_body_mode: FULL_DUPLEX_STREAMED # with NONE, replies bypass the picker
                        request_trailer_mode: SEND
                        response_trailer_mode: SEND
                      message_timeout: 60s # in BUFFERED mode, it must cover the time in the queue
                      metadata_options:
                        receiving_namespaces: {untyped: [envoy.lb]}
                        forwarding_namespaces: {untyped: [envoy.lb, envoy.lb.subset_hint]}
                  - name: route
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    # Each stream lasts as long as its reply, and Envoy's breakers would stop at 1,024.
    - name: picker
      circuit_breakers:
        thresholds: [{max_pending_requests: 50000, max_requests: 50000}]
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9002}}}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      transport_socket: # it verifies nothing, so it takes the picker's self-signed certificate
        name: tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context: {alpn_protocols: [h2]}
    - name: engines
      circuit_breakers:
        thresholds: [{max_connections: 50000, max_pending_requests: 50000, max_requests: 50000}]
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config: {use_http_header: true, http_header_name: x-gateway-destination-endpoint}
