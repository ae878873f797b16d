#include "daemon/ports.h"

#include <event2/event.h>

#include "core/base/text.h"

/* ---- Opening ---- */

/* Every address was checked when it was set. */
static kvr_address address_of(const char *text) {
    kvr_address address = {0};
    kvr_address_parse(kvr_text_of(text), &address, NULL);
    return address;
}

static kvr_http_server_options options_for(const kvr_daemon *daemon, const char *address,
                                           kvr_tls_port port) {
    const kvr_config *config = daemon->config;
    return (kvr_http_server_options){.address = address_of(address),
                                     .max_body_bytes = config->max_body_mb << 20,
                                     .max_buffered_bytes = config->max_buffered_mb << 20,
                                     .max_connections = config->max_connections,
                                     .idle_s = config->idle_s,
                                     .slow_s = config->slow_s,
                                     .certificate = config->tls[port] ? daemon->certificate : NULL};
}

static bool load_certificate(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    daemon->certificate = kvr_certificate_new(config->tls_cert, config->tls_key, error);
    return daemon->certificate;
}

static bool open_control(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    daemon->control.base = daemon->base;
    daemon->control.sees_replies = config->proxy || config->picker || config->hook;
    return kvr_control_open(&daemon->control,
                            options_for(daemon, kvr_config_listen(config), KVR_TLS_CONTROL),
                            config->token_file, config->no_auth, error) == KVR_OK;
}

static bool open_proxy(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    kvr_proxy_options options = {.base = daemon->base,
                                 .dispatch = daemon->dispatch,
                                 .http = options_for(daemon, config->proxy, KVR_TLS_PROXY),
                                 .preamble_s = config->preamble_s,
                                 .io_threads = config->io_threads};
    daemon->proxy = kvr_proxy_new(&options, error);
    daemon->control.proxy = daemon->proxy ? kvr_proxy_server(daemon->proxy) : NULL;
    return daemon->proxy;
}

static kvr_gateway gateway_of(kvr_daemon *daemon) {
    return (kvr_gateway){.base = daemon->base,
                         .fleet = daemon->fleet,
                         .dispatch = daemon->dispatch,
                         .discovery = &daemon->discovery};
}

static bool open_picker(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    kvr_http_server_options limits = options_for(daemon, config->picker, KVR_TLS_PICKER);
    kvr_address health = config->picker_health ? address_of(config->picker_health) : limits.address;
    kvr_picker_options options = {.gateway = gateway_of(daemon),
                                  .limits = limits,
                                  .health_address = config->picker_health ? &health : NULL,
                                  .endpoint_count = config->picker_endpoints,
                                  .is_ready = kvr_control_is_ready,
                                  .context = &daemon->control};
    daemon->picker = kvr_picker_new(&options, error);
    return daemon->picker;
}

static bool open_hook(kvr_daemon *daemon, kvr_error *error) {
    kvr_gateway gateway = gateway_of(daemon);
    kvr_http_server_options options = options_for(daemon, daemon->config->hook, KVR_TLS_HOOK);
    daemon->hook = kvr_hook_port_new(&gateway, &options, error);
    daemon->control.hook = daemon->hook ? kvr_hook_port_server(daemon->hook) : NULL;
    return daemon->hook;
}

kvr_status kvr_ports_open(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    bool uses_tls = config->tls_cert || config->tls[KVR_TLS_PICKER];
    bool ok = (!uses_tls || load_certificate(daemon, error)) && open_control(daemon, error) &&
              (!config->proxy || open_proxy(daemon, error)) &&
              (!config->picker || open_picker(daemon, error)) &&
              (!config->hook || open_hook(daemon, error));
    return ok ? KVR_OK : KVR_EIO;
}

static const char *write_url(bool tls, const kvr_address *address, kvr_buf *url) {
    kvr_buf_puts(url, tls ? "https://" : "http://");
    kvr_address_write(url, address);
    return kvr_buf_string(url);
}

const char *kvr_ports_control_url(const kvr_daemon *daemon, kvr_buf *url) {
    return write_url(daemon->config->tls[KVR_TLS_CONTROL],
                     kvr_http_server_address(daemon->control.server), url);
}

static void announce(const char *what, bool tls, const kvr_address *address, const char *use) {
    kvr_buf url = {0};
    kvr_log(KVR_LOG_INFO, "%s at %s (%s)", what, write_url(tls, address, &url), use);
    kvr_buf_free(&url);
}

void kvr_ports_announce(const kvr_daemon *daemon) {
    const bool *tls = daemon->config->tls;
    if (daemon->proxy) {
        announce("proxy", tls[KVR_TLS_PROXY], kvr_http_server_address(daemon->control.proxy),
                 "for OpenAI clients");
    }
    if (daemon->picker) {
        announce("picker", tls[KVR_TLS_PICKER], kvr_picker_address(daemon->picker),
                 "ext_proc, for a gateway");
    }
    if (daemon->config->picker_health) {
        announce("picker health", false, kvr_picker_health_address(daemon->picker), "for probes");
    }
    if (daemon->hook) {
        announce("hook", tls[KVR_TLS_HOOK], kvr_http_server_address(daemon->control.hook),
                 "for a gateway");
    }
    announce("control port", tls[KVR_TLS_CONTROL], kvr_http_server_address(daemon->control.server),
             "the API and the status page");
}

/* ---- Closing ---- */

static void on_drained(void *context) {
    kvr_daemon *daemon = context;
    if (--daemon->draining_ports == 0) {
        event_base_loopbreak(daemon->base);
    }
}

static void drain_server(kvr_daemon *daemon, kvr_http_server *server) {
    daemon->draining_ports++;
    kvr_http_server_drain(server, on_drained, daemon);
}

/* The control port stays open meanwhile, so that /ready and /metrics can tell what goes on. Once a
 * new process answers there, it drains too, and so cuts no call short. */
bool kvr_ports_drain(kvr_daemon *daemon) {
    if (daemon->proxy) {
        drain_server(daemon, kvr_proxy_server(daemon->proxy));
    }
    if (daemon->hook) {
        drain_server(daemon, kvr_hook_port_server(daemon->hook));
    }
    if (daemon->was_replaced) {
        drain_server(daemon, daemon->control.server);
    }
    if (daemon->picker) {
        daemon->draining_ports++;
        kvr_picker_drain(daemon->picker, on_drained, daemon);
    }
    return daemon->draining_ports > 0;
}

static uint32_t connections(const kvr_http_server *server) {
    return server ? kvr_http_server_get_stats(server)->connections : 0;
}

uint32_t kvr_ports_busy(const kvr_daemon *daemon) {
    return connections(daemon->control.proxy) + connections(daemon->control.hook) +
           connections(daemon->was_replaced ? daemon->control.server : NULL) +
           (daemon->picker ? kvr_picker_open_streams(daemon->picker) : 0);
}

void kvr_ports_close(kvr_daemon *daemon) {
    kvr_control_close(&daemon->control);
    kvr_proxy_free(daemon->proxy);
    kvr_picker_free(daemon->picker);
    kvr_hook_port_free(daemon->hook);
    kvr_certificate_free(daemon->certificate);
}

void kvr_ports_write_metrics(const kvr_daemon *daemon, kvr_prom *prom) {
    if (daemon->certificate) {
        kvr_prom_single(prom, "kvroute_tls_certificate_expiry_timestamp_seconds", KVR_GAUGE,
                        "When the certificate expires.",
                        kvr_certificate_expiry_s(daemon->certificate));
    }
    if (daemon->proxy) {
        kvr_prom_single(prom, "kvroute_proxy_io_threads", KVR_GAUGE,
                        "Threads that carry the proxy's connections.",
                        kvr_proxy_io_threads(daemon->proxy));
    }
    if (daemon->picker) {
        kvr_picker_write_metrics(daemon->picker, prom);
    }
    if (daemon->hook) {
        kvr_hook_port_write_metrics(daemon->hook, prom);
    }
}
