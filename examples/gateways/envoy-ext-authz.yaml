# Envoy's ext_authz filter asks kvroute's hook. Prefer envoy.yaml: this one never reports a reply's
# end, cannot rewrite a body, and refuses a body of over 8 MiB.
#   kvroute serve --hook 127.0.0.1:9004 --worker http://10.0.0.1:8000 ...
#   envoy -c envoy-ext-authz.yaml
static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: 8000}}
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
                  - name: pick
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      with_request_body: {max_request_bytes: 8388608}
                      allowed_headers: {patterns: [{prefix: x-}, {exact: content-type}]}
                      status_on_error: {code: ServiceUnavailable} # or the hook's 503 becomes a 403
                      http_service:
                        server_uri: {uri: "http://hook", cluster: hook, timeout: 60s}
                        path_prefix: /pick
                        authorization_request:
                          # About as long as a reply takes.
                          headers_to_add: [{key: x-kvroute-ttl-s, value: "10"}]
                        authorization_response:
                          allowed_upstream_headers: {patterns: [{prefix: x-}, {exact: authorization}]}
                  - name: route
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: hook
      load_assignment:
        cluster_name: hook
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9004}}}
    - name: engines
      circuit_breakers:
        thresholds: [{max_connections: 50000, max_pending_requests: 50000, max_requests: 50000}]
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config: {use_http_header: true, http_header_name: x-gateway-destination-endpoint}
