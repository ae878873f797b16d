/* The memory that all of the picker's streams share, with a budget too small to reach by socket. */
#include <nghttp2/nghttp2.h>

#include "ports/picker/messages.h"
#include "support/unit.h"

enum { BUDGET_BYTES = 300 << 10, MAX_CALLS = 400 };

typedef struct {
    kvr_buf unsent;
    size_t sent;
    unsigned messages;
    bool was_told;
    bool is_closed;
} client_call;

static struct {
    kvr_grpc_service service;
    kvr_grpc_session *server;
    nghttp2_session *client;
    client_call calls[MAX_CALLS];
    size_t opened;
    size_t peak_bytes;
} world;

static void *on_open(void *context, kvr_grpc_call *call) {
    (void)context, (void)call;
    return &world.calls[world.opened++];
}

static void on_message(void *state, kvr_grpc_call *call, const ProtobufCMessage *message) {
    (void)call, (void)message;
    ((client_call *)state)->messages++;
}

static void on_limit(void *state, kvr_grpc_error error) {
    ((client_call *)state)->was_told = error == KVR_GRPC_OUT_OF_MEMORY;
}

static void on_close(void *state) {
    ((client_call *)state)->is_closed = true;
}

static void on_output(void *context) {
    (void)context;
}

static ssize_t read_unsent(nghttp2_session *session, int32_t id, uint8_t *room, size_t limit,
                           uint32_t *flags, nghttp2_data_source *source, void *context) {
    (void)session, (void)id, (void)flags, (void)context;
    client_call *call = source->ptr;
    size_t size = call->unsent.size - call->sent < limit ? call->unsent.size - call->sent : limit;
    memcpy(room, kvr_buf_text(&call->unsent).data + call->sent, size);
    call->sent += size;
    return size > 0 ? (ssize_t)size : NGHTTP2_ERR_DEFERRED;
}

static void exchange(void) {
    kvr_buf out = {0};
    do {
        const uint8_t *data;
        for (ssize_t size; (size = nghttp2_session_mem_send(world.client, &data)) > 0;) {
            assert_true(
                kvr_grpc_receive(world.server, (kvr_text){(const char *)data, (size_t)size}));
            size_t bytes = world.service.buffered_bytes;
            world.peak_bytes = bytes > world.peak_bytes ? bytes : world.peak_bytes;
        }
        kvr_buf_clear(&out);
        assert_true(kvr_grpc_output(world.server, &out, 1 << 20));
        nghttp2_session_mem_recv(world.client, (const uint8_t *)kvr_buf_text(&out).data, out.size);
    } while (out.size > 0);
    kvr_buf_free(&out);
}

static void open_call(size_t index) {
    const char *fields[][2] = {
        {":method", "POST"}, {":scheme", "http"}, {":authority", "a"}, {":path", "/a"}};
    nghttp2_nv head[4];
    for (size_t i = 0; i < 4; i++) {
        head[i] = (nghttp2_nv){(uint8_t *)fields[i][0], (uint8_t *)fields[i][1],
                               strlen(fields[i][0]), strlen(fields[i][1]), 0};
    }
    nghttp2_data_provider body = {.source.ptr = &world.calls[index], .read_callback = read_unsent};
    assert_true(nghttp2_submit_request(world.client, NULL, head, 4, &body, NULL) > 0);
}

/* Sends `size` bytes of a message that says that it has `claimed` * 65536. */
static void send_part(size_t index, uint8_t claimed, size_t size) {
    kvr_buf *unsent = &world.calls[index].unsent;
    kvr_buf_add(unsent, (uint8_t[]){0, 0, claimed, 0, 0}, 5);
    memset(kvr_buf_room(unsent, size), 0, size);
    unsent->size += size;
    nghttp2_session_resume_data(world.client, (int32_t)(2 * index + 1));
    exchange();
}

static int set_up(void **state) {
    (void)state;
    static const kvr_grpc_method method = {.path = "/a",
                                           .request_type = &pb__empty__descriptor,
                                           .on_open = on_open,
                                           .on_message = on_message,
                                           .on_limit = on_limit,
                                           .on_close = on_close};
    memset(&world, 0, sizeof world);
    world.service = (kvr_grpc_service){.methods = &method,
                                       .method_count = 1,
                                       .max_message_bytes = 1 << 20,
                                       .max_buffered_bytes = BUDGET_BYTES};
    world.server = kvr_grpc_session_new(&world.service, on_output, NULL);
    nghttp2_session_callbacks *callbacks;
    nghttp2_session_callbacks_new(&callbacks);
    nghttp2_session_client_new(&world.client, callbacks, NULL);
    nghttp2_session_callbacks_del(callbacks);
    nghttp2_submit_settings(world.client, 0, NULL, 0);
    exchange();
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    kvr_grpc_session_free(world.server);
    nghttp2_session_del(world.client);
    kvr_arena_reset(&world.service.arena, 0);
    for (size_t i = 0; i < MAX_CALLS; i++) {
        kvr_buf_free(&world.calls[i].unsent);
    }
    return world.service.buffered_bytes != 0;
}

static void the_large_call_that_overflows_the_budget_ends_alone(void **state) {
    (void)state;
    for (size_t i = 0; i < 3; i++) {
        open_call(i);
        send_part(i, 0, 0);
    }
    send_part(1, 8, 100000);
    send_part(2, 8, 400000);
    send_part(0, 0, 0);

    assert_true(world.calls[2].was_told && world.calls[2].is_closed);
    assert_false(world.calls[0].is_closed || world.calls[1].is_closed);
    assert_int_equal(world.calls[0].messages, 2);
    assert_in_range(world.peak_bytes, 100000, 2 * BUDGET_BYTES);
}

static void a_flood_of_calls_is_bounded_and_spares_a_running_one(void **state) {
    (void)state;
    open_call(0);
    send_part(0, 0, 0);
    for (size_t i = 1; i < MAX_CALLS; i++) {
        open_call(i);
    }
    exchange();
    send_part(1, 0, 0);
    send_part(0, 0, 0);

    assert_in_range(world.opened, 2, MAX_CALLS - 1);
    assert_in_range(world.peak_bytes, BUDGET_BYTES, 2 * BUDGET_BYTES + 4096);
    assert_true(world.calls[1].was_told);
    assert_int_equal(world.calls[0].messages, 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(the_large_call_that_overflows_the_budget_ends_alone, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_flood_of_calls_is_bounded_and_spares_a_running_one,
                                        set_up, tear_down)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
