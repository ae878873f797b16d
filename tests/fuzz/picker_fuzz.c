/* A gateway's bytes, from HTTP/2 down to the ticket: whatever comes, and however the connection
 * ends, no memory stays counted and no load stays booked.
 *
 * The input is a list of steps: a byte for the action and the stream, a byte for the size, and that
 * many bytes. The loop never runs, so no engine is called. */
#include <event2/event.h>
#include <netinet/in.h>

#include "core/base/text.h"
#include "dispatch/dispatch.h"
#include "ports/picker/process.h"
#include "support/fuzzing.h"
#include "support/scene.h"

enum { STREAMS = 4, MAX_BODY_BYTES = 400 };
enum { DATA = 0, HEADERS = 1, RST_STREAM = 3, SETTINGS = 4, END_STREAM = 1, END_HEADERS = 4 };
enum { MESSAGE, BARE_DATA, BARE_BYTES, HALF_CLOSE, RESET, FLUSH, SWEEP, ACTION_COUNT };

static kvr_gateway gateway;

/* The worker's port is this process's own, and nothing listens there. */
static void add_engine(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(fd >= 0 && bind(fd, (struct sockaddr *)&address, size) == 0);
    REQUIRE(getsockname(fd, (struct sockaddr *)&address, &size) == 0);
    char text[64];
    snprintf(text, sizeof text, "http://127.0.0.1:%u,model=m", ntohs(address.sin_port));
    kvr_spec spec = {0};
    REQUIRE(kvr_spec_parse(&spec, kvr_text_of(text), NULL) == KVR_OK);
    REQUIRE(kvr_fleet_add(gateway.fleet, &spec, NULL) == KVR_OK);
    kvr_spec_free(&spec);
}

static void set_up(void) {
    static kvr_discovery *discovery;
    kvr_log_set_sink(log_to_buf, NULL);
    struct event_base *base = event_base_new();
    kvr_router *router = kvr_router_new(&(kvr_router_options){0});
    kvr_fleet *fleet = kvr_fleet_new(&(kvr_fleet_options){.base = base, .router = router}, NULL);
    kvr_dispatch_options options = {
        .base = base, .router = router, .fleet = fleet, .decisions = kvr_decisions_new(1, 8)};
    discovery = kvr_discovery_new(&(kvr_discovery_options){.base = base, .fleet = fleet}, NULL);
    gateway = (kvr_gateway){.base = base,
                            .fleet = fleet,
                            .dispatch = kvr_dispatch_new(&options),
                            .discovery = &discovery,
                            .endpoints = kvr_endpoints_new(base, fleet)};
    add_engine();
}

static void put_frame(kvr_buf *out, uint8_t type, uint8_t flags, uint8_t id, kvr_text payload) {
    uint8_t head[] = {0, (uint8_t)(payload.size >> 8), (uint8_t)payload.size, type, flags, 0, 0, 0,
                      id};
    kvr_buf_add(out, head, sizeof head);
    kvr_buf_add(out, payload.data, payload.size);
}

/* In HPACK: POST, http, an authority, and the path. */
static void put_opening(kvr_buf *out) {
    kvr_buf block = {0};
    kvr_buf_printf(&block, "\x83\x86\x01\x01p\x04%c%s", (int)strlen(kvr_process_method.path),
                   kvr_process_method.path);
    kvr_buf_puts(out, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    put_frame(out, SETTINGS, 0, 0, (kvr_text){0});
    for (int i = 0; i < STREAMS; i++) {
        put_frame(out, HEADERS, END_HEADERS, (uint8_t)(2 * i + 1), kvr_buf_text(&block));
    }
    kvr_buf_free(&block);
}

static void put_step(kvr_buf *out, int action, uint8_t id, kvr_text bytes) {
    if (action == MESSAGE) {
        put_frame(out, DATA, 0, id, (kvr_text){(const char[]){0, 0, 0, 0, (char)bytes.size}, 5});
    }
    if (action == MESSAGE || action == BARE_DATA || action == HALF_CLOSE) {
        put_frame(out, DATA, action == HALF_CLOSE ? END_STREAM : 0, id, bytes);
    } else if (action == BARE_BYTES) {
        kvr_buf_add(out, bytes.data, bytes.size);
    } else if (action == RESET) {
        put_frame(out, RST_STREAM, 0, id, (kvr_text){"\0\0\0\2", 4});
    }
}

static void on_output(void *context) {
    (void)context;
}

static void play(kvr_grpc_session *session, kvr_processor *processor, const uint8_t *data,
                 size_t size) {
    kvr_buf bytes = {0};
    put_opening(&bytes);
    bool is_open = kvr_grpc_receive(session, kvr_buf_text(&bytes));
    REQUIRE(is_open && processor->open_streams == STREAMS);
    for (size_t at = 0; is_open && at + 2 <= size; at += 2 + (size_t)data[at + 1]) {
        int action = data[at] / STREAMS % ACTION_COUNT;
        kvr_text step = {(const char *)data + at + 2, KVR_MIN((size_t)data[at + 1], size - at - 2)};
        kvr_buf_clear(&bytes);
        put_step(&bytes, action, (uint8_t)(2 * (data[at] % STREAMS) + 1), step);
        if (action == SWEEP) {
            kvr_processor_sweep(processor, 1e18);
        }
        is_open = action == FLUSH ? kvr_grpc_output(session, &bytes, 1 << 20)
                                  : kvr_grpc_receive(session, kvr_buf_text(&bytes));
    }
    kvr_buf_free(&bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!gateway.base) {
        set_up();
    }
    kvr_grpc_service service = {.methods = &kvr_process_method,
                                .method_count = 1,
                                .max_message_bytes = 2 * MAX_BODY_BYTES,
                                .max_buffered_bytes = size % 8 ? 1 << 20 : 9000};
    kvr_processor processor = {.gateway = gateway,
                               .service = &service,
                               .port = kvr_process_port(2),
                               .max_body_bytes = MAX_BODY_BYTES};
    service.context = &processor;
    kvr_grpc_session *session = kvr_grpc_session_new(&service, on_output, NULL);
    play(session, &processor, data, size);
    kvr_grpc_session_free(session);

    kvr_worker_info info;
    kvr_worker_get_info(kvr_fleet_at(gateway.fleet, 0)->ranks.items[0]->worker, &info);
    REQUIRE(info.load.active_requests == 0);
    REQUIRE(service.buffered_bytes == 0 && processor.open_streams == 0 &&
            !processor.arriving.first);
    kvr_arena_reset(&service.arena, 0);
    kvr_buf_free(&processor.lines);
    return 0;
}
