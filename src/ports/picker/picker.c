#include "ports/picker/picker.h"

#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "ports/picker/grpc_server.h"
#include "ports/picker/messages.h"
#include "ports/picker/process.h"

/* Beside its body, a message has metadata. */
enum { MESSAGE_SLACK_BYTES = 1 << 20, MAX_PROBE_BYTES = 4096, MAX_PROBES = 64 };

static const double SWEEP_S = 0.1;

struct kvr_picker {
    kvr_processor processor; /* the context of both services */
    kvr_grpc_method methods[2];
    kvr_grpc_service service;
    kvr_grpc_service probe_service;
    kvr_grpc_server *server;
    kvr_grpc_server *probe_server;
    struct event *sweep;
    bool (*is_ready)(void *context);
    void *context;
    bool is_stopping;
    void (*on_drained)(void *context);
    void *drained_context;
};

static void on_health_check(void *state, kvr_grpc_call *call, const ProtobufCMessage *message) {
    const kvr_picker *picker = KVR_OWNER(state, kvr_picker, processor);
    kvr_text name = kvr_text_of_bytes(((const Pb__HealthRequest *)message)->service);
    Pb__HealthResponse response = PB__HEALTH_RESPONSE__INIT;
    response.status = PB__HEALTH_RESPONSE__STATUS__SERVING;
    if (name.size == 0 || kvr_text_is(name, "readiness") ||
        kvr_text_is(name, KVR_EXT_PROC_SERVICE)) {
        if (picker->is_stopping || !picker->is_ready(picker->context)) {
            response.status = PB__HEALTH_RESPONSE__STATUS__NOT_SERVING;
        }
    } else if (!kvr_text_is(name, "liveness")) {
        response.status = PB__HEALTH_RESPONSE__STATUS__SERVICE_UNKNOWN;
    }
    kvr_grpc_send(call, &response.base);
    kvr_grpc_finish(call, KVR_GRPC_OK, NULL);
}

static const kvr_grpc_method health_method = {.path = "/grpc.health.v1.Health/Check",
                                              .request_type = &pb__health_request__descriptor,
                                              .on_message = on_health_check};

static void on_sweep(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_picker *picker = context;
    double now_s = kvr_now_s();
    kvr_timer_set(picker->sweep, SWEEP_S);
    kvr_processor_sweep(&picker->processor, now_s);
    kvr_grpc_server_sweep(picker->server, now_s);
    if (picker->probe_server) {
        kvr_grpc_server_sweep(picker->probe_server, now_s);
    }
    if (picker->on_drained && picker->processor.open_streams == 0) {
        void (*on_drained)(void *) = picker->on_drained;
        picker->on_drained = NULL;
        on_drained(picker->drained_context);
    }
}

static bool open_ports(kvr_picker *picker, const kvr_picker_options *options,
                       const kvr_http_server_options *limits, kvr_error *error) {
    kvr_grpc_server_options port = {.base = options->gateway.base,
                                    .service = &picker->service,
                                    .address = limits->address,
                                    .certificate = options->limits.certificate,
                                    .max_connections = limits->max_connections,
                                    .slow_s = limits->slow_s};
    picker->server = kvr_grpc_server_new(&port, error);
    if (!picker->server || !options->health_address) {
        return picker->server;
    }
    port.service = &picker->probe_service;
    port.address = *options->health_address;
    port.descriptors = KVR_FOR_CONTROL;
    port.certificate = NULL;
    port.max_connections = MAX_PROBES;
    picker->probe_server = kvr_grpc_server_new(&port, error);
    return picker->probe_server;
}

kvr_picker *kvr_picker_new(const kvr_picker_options *options, kvr_error *error) {
    kvr_error_set(error, "out of memory");
    kvr_picker *picker = malloc(sizeof *picker);
    if (!picker) {
        return NULL;
    }
    kvr_http_server_options limits = kvr_http_server_with_defaults(options->limits);
    *picker =
        (kvr_picker){.processor = {.gateway = options->gateway,
                                   .service = &picker->service,
                                   .port = kvr_process_port(KVR_MAX(options->endpoint_count, 1U)),
                                   .max_body_bytes = limits.max_body_bytes,
                                   .slow_s = limits.slow_s},
                     .methods = {kvr_process_method, health_method},
                     .service = {.methods = picker->methods,
                                 .method_count = KVR_COUNT(picker->methods),
                                 .context = &picker->processor,
                                 .max_message_bytes = limits.max_body_bytes + MESSAGE_SLACK_BYTES,
                                 .max_buffered_bytes = limits.max_buffered_bytes},
                     .probe_service = {.methods = &health_method,
                                       .method_count = 1,
                                       .context = &picker->processor,
                                       .max_message_bytes = MAX_PROBE_BYTES,
                                       .max_buffered_bytes = MAX_PROBES * MAX_PROBE_BYTES * 4},
                     .sweep = evtimer_new(options->gateway.base, on_sweep, picker),
                     .is_ready = options->is_ready,
                     .context = options->context};
    kvr_gateway *gateway = &picker->processor.gateway;
    gateway->endpoints = kvr_endpoints_new(gateway->base, gateway->fleet);
    if (!picker->sweep || !gateway->endpoints || !open_ports(picker, options, &limits, error)) {
        kvr_picker_free(picker);
        return NULL;
    }
    kvr_timer_set(picker->sweep, SWEEP_S);
    return picker;
}

void kvr_picker_free(kvr_picker *picker) {
    if (!picker) {
        return;
    }
    kvr_grpc_server_free(picker->server);
    kvr_grpc_server_free(picker->probe_server);
    kvr_event_free(picker->sweep);
    kvr_endpoints_free(picker->processor.gateway.endpoints);
    kvr_buf_free(&picker->processor.lines);
    kvr_arena_reset(&picker->service.arena, 0);
    kvr_arena_reset(&picker->probe_service.arena, 0);
    free(picker);
}

const kvr_address *kvr_picker_address(const kvr_picker *picker) {
    return kvr_grpc_server_address(picker->server);
}

const kvr_address *kvr_picker_health_address(const kvr_picker *picker) {
    return picker->probe_server ? kvr_grpc_server_address(picker->probe_server) : NULL;
}

uint32_t kvr_picker_open_streams(const kvr_picker *picker) {
    return picker->processor.open_streams;
}

void kvr_picker_drain(kvr_picker *picker, void (*on_drained)(void *context), void *context) {
    /* A gateway would otherwise use its connection to the end, though a successor is ready. */
    kvr_grpc_server_ask_to_reconnect(picker->server);
    picker->is_stopping = true;
    picker->on_drained = on_drained;
    picker->drained_context = context;
}

void kvr_picker_write_metrics(const kvr_picker *picker, kvr_prom *prom) {
    const kvr_processor *processor = &picker->processor;
    kvr_prom_single(prom, "kvroute_picker_connections", KVR_GAUGE, "Open connections of gateways.",
                    kvr_grpc_server_connections(picker->server));
    kvr_prom_single(prom, "kvroute_picker_open_streams", KVR_GAUGE,
                    "Open ext_proc streams, one for each request.", processor->open_streams);
    kvr_prom_single(prom, "kvroute_picker_streams_total", KVR_COUNTER, "ext_proc streams.",
                    (double)processor->total_streams);
    kvr_prom_single(prom, "kvroute_picker_buffered_bytes", KVR_GAUGE,
                    "Memory that the open streams hold.", (double)picker->service.buffered_bytes);
    kvr_prom_single(prom, "kvroute_picker_fallbacks_served_total", KVR_COUNTER,
                    "Requests that the gateway sent to another endpoint than the first.",
                    (double)processor->fallbacks_served);
    kvr_prom_single(prom, "kvroute_picker_unseen_bodies_total", KVR_COUNTER,
                    "Requests placed by load because of the gateway's request_body_mode.",
                    (double)processor->unseen_bodies);
    kvr_prom_family(prom, "kvroute_picker_errors_total", KVR_COUNTER,
                    "Streams and connections that the picker itself ended, by reason.");
    for (kvr_grpc_error error = 0; error < KVR_GRPC_ERROR_COUNT; error++) {
        kvr_prom_sample(
            prom, KVR_LABELS("reason", kvr_grpc_error_name(error)),
            (double)(picker->service.errors[error] + picker->probe_service.errors[error]));
    }
}
