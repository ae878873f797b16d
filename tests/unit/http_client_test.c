#include <malloc.h>
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/text.h"
#include "io/http/client.h"
#include "support/loopback.h"

static struct world {
    struct event_base *base;
    kvr_http_client *client;
    int listener;
    int fd; /* the server's end */
    kvr_buf request;
    kvr_buf body;
    kvr_buf tag;
    int status;
    bool done;
    kvr_fetch_result result;
    bool delivered;
    bool stale;
} w;

static void on_response(void *context, const kvr_http_response *response) {
    (void)context;
    assert_false(w.done);
    if (response->first) {
        kvr_text tag = kvr_http_header(response->headers, "x-tag");
        kvr_buf_add(&w.tag, tag.data, tag.size);
        w.status = response->status;
    }
    kvr_buf_add(&w.body, response->body.data, response->body.size);
    w.done = response->last;
    w.result = response->result;
    w.delivered = response->delivered;
    w.stale = response->stale;
}

static void start(const char *host) {
    w = (struct world){.base = event_base_new(), .fd = -1};
    kvr_url url = {.prefix = "/base"};
    memcpy(url.address.host, host, strlen(host));
    w.listener = loopback_listen(&url.address.port);
    w.client = kvr_http_client_new(w.base, &url);
}

static int stop(void **unused) {
    (void)unused;
    close(w.fd);
    close(w.listener);
    kvr_http_client_free(w.client);
    event_base_free(w.base);
    kvr_buf_free(&w.request);
    kvr_buf_free(&w.body);
    kvr_buf_free(&w.tag);
    return 0;
}

static kvr_http_fetch *ask(kvr_http_fetch_options options) {
    kvr_buf_clear(&w.body);
    kvr_buf_clear(&w.tag);
    w.done = false;
    options.path = kvr_text_of("/p");
    options.callback = on_response;
    kvr_http_fetch *fetch = kvr_http_fetch_start(w.client, &options);
    assert_non_null(fetch);
    return fetch;
}

static void hear(void) {
    kvr_buf_clear(&w.request);
    loopback_expect(w.base, w.fd, &w.request, "\r\n\r\n");
}

static void pick_up(void) {
    close(w.fd);
    w.fd = loopback_accept(w.base, w.listener);
    hear();
}

static void say(const char *bytes) {
    loopback_send(w.base, w.fd, bytes);
}

static void expect(kvr_fetch_result result, const char *body) {
    RUN_UNTIL(w.base, w.done);
    assert_int_equal(w.result, result);
    assert_string_equal(kvr_buf_string(&w.body), body);
}

static void exchange(void) {
    ask((kvr_http_fetch_options){0});
    pick_up();
    say("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok");
    expect(KVR_FETCH_OK, "ok");
}

TEST(resolves_a_name_and_reuses_its_connection) {
    start("localhost");
    exchange();
    assert_true(
        kvr_text_starts(kvr_buf_text(&w.request), "GET /base/p HTTP/1.1\r\nHost: localhost:"));
    ask((kvr_http_fetch_options){.method = "POST", .body = kvr_text_of("hi")});
    loopback_expect(w.base, w.fd, &w.request, "Content-Length: 2\r\n\r\nhi");
    say("HTTP/1.1 204 No Content\r\n\r\n");
    expect(KVR_FETCH_OK, "");
    assert_int_equal(w.status, 204);
}

TEST(reads_every_framing_byte_by_byte) {
    static const char *const replies[] = {
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nX-Tag: t\r\nContent-Length: "
        "5\r\nConnection: close\r\n\r\nhello",
        "HTTP/1.1 200 OK\r\nX-Tag: t\r\nTransfer-Encoding: chunked\r\nConnection: "
        "close\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
        "HTTP/1.0 200 OK\r\nX-Tag: t\r\n\r\nhello"};
    start("127.0.0.1");
    for (size_t i = 0; i < 2 * KVR_COUNT(replies); i++) {
        ask((kvr_http_fetch_options){.streamed = i % 2});
        pick_up();
        for (const char *at = replies[i / 2]; *at; at++) {
            say((char[]){*at, '\0'});
        }
        shutdown(w.fd, SHUT_WR);
        expect(KVR_FETCH_OK, "hello");
        assert_string_equal(kvr_buf_string(&w.tag), "t");
    }
}

TEST(passes_on_part_of_a_chunk_and_can_pause) {
    start("127.0.0.1");
    kvr_http_fetch *fetch = ask((kvr_http_fetch_options){.streamed = true});
    pick_up();
    say("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhe");
    RUN_UNTIL(w.base, w.body.size == 2);
    kvr_http_fetch_pause(fetch, true);
    say("llo\r\n0\r\n\r\n");
    loop_turn(w.base);
    assert_int_equal(w.body.size, 2);
    kvr_http_fetch_pause(fetch, false);
    expect(KVR_FETCH_OK, "hello");
}

TEST(sends_a_request_again_if_its_pooled_connection_was_stale) {
    start("127.0.0.1");
    exchange();
    ask((kvr_http_fetch_options){0});
    hear();
    pick_up();
    shutdown(w.fd, SHUT_WR);
    expect(KVR_FETCH_BROKEN, ""); /* but only once */
}

TEST(never_repeats_a_post_that_the_server_may_have_received) {
    start("127.0.0.1");
    for (int resets = 0; resets < 2; resets++) {
        exchange();
        ask((kvr_http_fetch_options){.method = "POST"});
        hear();
        setsockopt(w.fd, SOL_SOCKET, SO_LINGER, &(struct linger){resets, 0}, sizeof(struct linger));
        close(w.fd);
        w.fd = -1;
        expect(KVR_FETCH_BROKEN, "");
        assert_true(w.delivered && w.stale);
        assert_int_equal(accept(w.listener, NULL, NULL), -1);
    }
}

TEST(repeats_a_post_that_crossed_the_close_of_an_idle_connection) {
    start("127.0.0.1");
    exchange();
    close(w.fd); /* the loop does not turn, so the client has not seen it */
    w.fd = -1;
    ask((kvr_http_fetch_options){.method = "POST"});
    pick_up();
    say("HTTP/1.1 204 No Content\r\n\r\n");
    expect(KVR_FETCH_OK, "");
}

TEST(does_not_reuse_a_connection_past_the_servers_keep_alive_time) {
    start("127.0.0.1");
    ask((kvr_http_fetch_options){0});
    pick_up();
    say("HTTP/1.1 204 No Content\r\nKeep-Alive: timeout=0, max=5\r\n\r\n");
    expect(KVR_FETCH_OK, "");
    ask((kvr_http_fetch_options){.method = "POST"});
    close(loopback_accept(w.base, w.listener));
}

TEST(does_not_read_an_empty_keep_alive_time_from_the_body) {
    start("127.0.0.1");
    ask((kvr_http_fetch_options){0});
    pick_up();
    say("HTTP/1.1 200 OK\r\nContent-Length: 2\r\nKeep-Alive: timeout=\r\n\r\n0x");
    expect(KVR_FETCH_OK, "0x");
    kvr_buf_clear(&w.request);
    ask((kvr_http_fetch_options){.method = "POST"});
    RUN_UNTIL(w.base, loopback_read(w.fd, &w.request) && w.request.size > 0);
}

TEST(keeps_no_copy_of_a_body_that_the_server_is_slow_to_read) {
    static char body[32 << 20];
    start("127.0.0.1");
    struct mallinfo2 before = mallinfo2();
    ask((kvr_http_fetch_options){.method = "POST", .body = {body, sizeof body}});
    w.fd = loopback_accept(w.base, w.listener);
    RUN_UNTIL(w.base, recv(w.fd, &(char){0}, 1, MSG_PEEK) == 1);
    struct mallinfo2 after = mallinfo2();
    assert_true(after.uordblks + after.hblkhd < before.uordblks + before.hblkhd + (1 << 20));
    RUN_UNTIL(w.base, loopback_read(w.fd, &w.request) && w.request.size > sizeof body);
}

TEST(fails_on_a_reply_that_is_cut_short_or_is_not_http) {
    static const char *const replies[] = {
        "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhe", "HTTP/1.1 200 OK\r\nContent-",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n", "SSH-2.0\r\n",
        "HTTP/1.1 101 Switching Protocols\r\n\r\n"};
    start("127.0.0.1");
    for (size_t i = 0; i < KVR_COUNT(replies); i++) {
        exchange();
        ask((kvr_http_fetch_options){0});
        hear();
        say(replies[i]);
        shutdown(w.fd, SHUT_WR);
        expect(KVR_FETCH_BROKEN, "");
    }
}

TEST(fails_on_a_reply_that_is_too_large_or_too_late) {
    start("127.0.0.1");
    ask((kvr_http_fetch_options){.max_body_bytes = 4});
    pick_up();
    say("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n");
    expect(KVR_FETCH_TOO_LARGE, "");
    ask((kvr_http_fetch_options){.timeout_s = 0.05});
    expect(KVR_FETCH_TIMED_OUT, "");
}

TEST(reports_a_refused_connection) {
    start("localhost");
    shutdown(w.listener, SHUT_RDWR);
    ask((kvr_http_fetch_options){0});
    assert_false(w.done);
    expect(KVR_FETCH_UNREACHABLE, "");
    assert_false(w.delivered);
}

TEST(cancelling_closes_the_connection) {
    start("127.0.0.1");
    kvr_http_fetch *fetch = ask((kvr_http_fetch_options){0});
    pick_up();
    kvr_http_fetch_cancel(fetch);
    loopback_expect(w.base, w.fd, &w.request, NULL);
    assert_false(w.done);
}

TEST(closes_a_pooled_connection_by_itself) {
    start("127.0.0.1");
    exchange();
    loopback_expect(w.base, w.fd, &w.request, NULL);
    exchange();
}

/* Moves the process into a network of its own, which has two local ports. */
static bool enter_small_network(void) {
    if (unshare(CLONE_NEWNET) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) {
        return false;
    }
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    bool is_up =
        ioctl(fd, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}) == 0;
    close(fd);
    FILE *range = is_up ? fopen("/proc/sys/net/ipv4/ip_local_port_range", "w") : NULL;
    return range && fputs("40000 40001", range) >= 0 && fclose(range) == 0;
}

TEST(takes_the_blame_for_running_out_of_local_ports) {
    bool entered = enter_small_network();
    start("127.0.0.1");
    if (!entered) {
        SKIP_WITHOUT("the right to make a network namespace");
    }
    ask((kvr_http_fetch_options){0});
    pick_up();
    ask((kvr_http_fetch_options){0});
    expect(KVR_FETCH_EXHAUSTED, "");
}

#define CASE(name) cmocka_unit_test_teardown(name, stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(resolves_a_name_and_reuses_its_connection),
        CASE(reads_every_framing_byte_by_byte),
        CASE(passes_on_part_of_a_chunk_and_can_pause),
        CASE(sends_a_request_again_if_its_pooled_connection_was_stale),
        CASE(never_repeats_a_post_that_the_server_may_have_received),
        CASE(repeats_a_post_that_crossed_the_close_of_an_idle_connection),
        CASE(does_not_reuse_a_connection_past_the_servers_keep_alive_time),
        CASE(does_not_read_an_empty_keep_alive_time_from_the_body),
        CASE(keeps_no_copy_of_a_body_that_the_server_is_slow_to_read),
        CASE(fails_on_a_reply_that_is_cut_short_or_is_not_http),
        CASE(fails_on_a_reply_that_is_too_large_or_too_late),
        CASE(reports_a_refused_connection),
        CASE(cancelling_closes_the_connection),
        CASE(closes_a_pooled_connection_by_itself),
        CASE(takes_the_blame_for_running_out_of_local_ports), /* last, as there is no way back */
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
