#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/text.h"
#include "io/http/server.h"
#include "support/loopback.h"

static struct world {
    struct event_base *base;
    kvr_http_server *server;
    int fd;
    kvr_buf got;
    kvr_http_call *held;
    const kvr_http_request *held_request;
    int gone, writable, drained;
} w;

static void on_gone(void *context) {
    (void)context;
    w.held = NULL;
    w.gone++;
}

static void on_writable(void *context) {
    (void)context;
    w.writable++;
}

static void on_drained(void *context) {
    (void)context;
    w.drained++;
}

static void echo(kvr_http_call *call, const kvr_http_request *request) {
    kvr_buf body = {0};
    kvr_buf_printf(&body, "<%s %.*s|%.*s|%.*s|%.*s>", request->method, KVR_TEXT_ARG(request->path),
                   KVR_TEXT_ARG(request->query),
                   KVR_TEXT_ARG(kvr_http_header(request->headers, "x-tag")),
                   KVR_TEXT_ARG(request->body));
    kvr_http_respond(call, &(kvr_http_reply){.status = 200, .body = kvr_buf_text(&body)});
    kvr_buf_free(&body);
}

static void handle(void *context, kvr_http_call *call, const kvr_http_request *request) {
    (void)context;
    if (kvr_text_is(request->path, "/hold")) {
        w.held = call;
        w.held_request = request;
        kvr_http_watch(call, (kvr_http_watcher){on_gone, on_writable, NULL});
    } else {
        echo(call, request);
    }
}

static int another_client(void) {
    return loopback_connect(kvr_http_server_address(w.server)->port);
}

static void start(kvr_http_server_options options) {
    w = (struct world){.base = event_base_new()};
    options.address = (kvr_address){"127.0.0.1", 0};
    options.handler = handle;
    w.server = kvr_http_server_new(w.base, &options, NULL);
    assert_non_null(w.server);
    w.fd = another_client();
}

static int stop(void **unused) {
    (void)unused;
    close(w.fd);
    kvr_http_server_free(w.server);
    event_base_free(w.base);
    kvr_buf_free(&w.got);
    return 0;
}

static void say(const char *bytes) {
    loopback_send(w.base, w.fd, bytes);
}

static void expect(const char *wanted) {
    loopback_expect(w.base, w.fd, &w.got, wanted);
}

static void reconnect(void) {
    close(w.fd);
    kvr_buf_clear(&w.got);
    w.fd = another_client();
}

static uint64_t refused(kvr_http_refusal refusal) {
    return kvr_http_server_get_stats(w.server)->refusals[refusal];
}

static void hold(const char *request) {
    w.held = NULL;
    say(request);
    RUN_UNTIL(w.base, w.held);
}

static void begin_stream(void) {
    hold("GET /hold HTTP/1.1\r\n\r\n");
    assert_true(kvr_http_begin(w.held, &(kvr_http_reply){.status = 200, .body = kvr_text_of("a")}));
}

/* Returns how many bytes it took. */
static size_t fill_stream(void) {
    static char piece[1 << 16];
    memset(piece, 'x', sizeof piece);
    size_t size = sizeof piece;
    while (kvr_http_send(w.held, (kvr_text){piece, sizeof piece})) {
        size += sizeof piece;
    }
    return size;
}

TEST(reads_a_request_that_comes_byte_by_byte) {
    start((kvr_http_server_options){0});
    const char *request = "POST /a?b=1 HTTP/1.1\r\nX-Empty:\r\nX-Tag:  t \r\nTransfer-Encoding: "
                          "chunked\r\n\r\n2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\nTrailer: 1\r\n\r\n";
    for (const char *at = request; *at; at++) {
        say((char[]){*at, '\0'});
    }
    expect("HTTP/1.1 200 OK\r\nContent-Length: 21\r\n\r\n<POST /a|b=1|t|hello>");
}

TEST(reads_a_large_body_and_keeps_its_headers) {
    start((kvr_http_server_options){0});
    kvr_buf request = {0};
    kvr_buf_printf(
        &request, "PUT http://h/p HTTP/1.1\r\nX-Tag: t\r\nContent-Length: 5000000\r\n\r\n%5000000s",
        "end");
    say(kvr_buf_string(&request));
    expect("end>");
    assert_non_null(strstr(w.got.data, "Content-Length: 5000012\r\n\r\n<PUT /p||t|  "));
    kvr_buf_free(&request);
}

TEST(answers_pipelined_requests_in_order_around_a_deferred_one) {
    start((kvr_http_server_options){0});
    hold("GET /1 HTTP/1.1\r\n\r\nPOST /hold HTTP/1.1\r\nContent-Length: 1\r\n\r\n2GET /3 "
         "HTTP/1.1\r\n\r\nGET /");
    say("4 HTTP/1.1\r\n\r\nGET /5 HTTP/1.1\r\nConnection: close\r\n\r\nGET /6 HTTP/1.1\r\n\r\n");
    echo(w.held, w.held_request);
    expect(NULL);
    const char *at = kvr_buf_string(&w.got);
    const char *const bodies[] = {"<GET /1|", "<POST /hold|||2>", "<GET /3|", "<GET /4|",
                                  "<GET /5|"};
    for (size_t i = 0; i < KVR_COUNT(bodies); i++) {
        at = strstr(at, bodies[i]);
        assert_non_null(at);
    }
    assert_null(strstr(at, "/6"));
}

TEST(answers_a_long_pipeline_from_a_client_that_closed_its_half) {
    start((kvr_http_server_options){0});
    kvr_buf requests = {0};
    for (int i = 0; i <= 5000; i++) {
        kvr_buf_printf(&requests, "GET /%d HTTP/1.1\r\n\r\n", i);
    }
    say(kvr_buf_string(&requests));
    shutdown(w.fd, SHUT_WR);
    expect("<GET /5000|");
    expect(NULL);
    kvr_buf_free(&requests);
}

TEST(sends_no_body_for_head) {
    start((kvr_http_server_options){0});
    say("HEAD /a HTTP/1.1\r\n\r\nGET /b HTTP/1.1\r\n\r\n");
    expect("Content-Length: 12\r\n\r\nHTTP/1.1 200");
}

TEST(invites_a_body_unless_it_is_too_large) {
    start((kvr_http_server_options){.max_body_bytes = 4});
    say("POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n");
    expect("HTTP/1.1 100 Continue\r\n\r\n");
    say("body");
    expect("|body>");
    reconnect();
    say("POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n");
    expect(NULL);
    assert_true(kvr_text_starts(kvr_buf_text(&w.got), "HTTP/1.1 413 "));
    expect("over the limit of 4 bytes");
    reconnect();
    say("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n2\r\n");
    expect("HTTP/1.1 413 ");
}

TEST(refuses_every_doubtful_framing) {
    static const char *const rests[] = {
        "Content-Length: 1\r\nContent-Length: 1\r\n\r\na",
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        "Content-Length : 1\r\n\r\na",
        "Content-Length: +1\r\n\r\na",
        "Content-Length:\r\n\r\n",
        "Content-Length: 99999999999999999999\r\n\r\n",
        "A: b\r\n folded\r\n\r\n",
        "A: b\nC: d\r\n\r\n",
        "A: b\r\n\rX",
        "A: \x01\r\n\r\n",
        "No colon\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1\r\naXX0\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1\na\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1;a\nb\r\na\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n-1\r\n",
    };
    start((kvr_http_server_options){0});
    for (size_t i = 0; i < KVR_COUNT(rests); i++) {
        kvr_buf request = {0};
        kvr_buf_printf(&request, "POST / HTTP/1.1\r\n%s", rests[i]);
        say(kvr_buf_string(&request));
        expect("HTTP/1.1 400 ");
        expect(NULL);
        reconnect();
        kvr_buf_free(&request);
    }
    assert_int_equal(refused(KVR_HTTP_MALFORMED), KVR_COUNT(rests));
    assert_int_equal(kvr_http_server_get_stats(w.server)->requests, 0);
}

TEST(refuses_a_head_that_is_too_long_or_has_too_many_lines) {
    start((kvr_http_server_options){0});
    kvr_buf request = {0};
    kvr_buf_printf(&request, "GET / HTTP/1.1\r\nA: a%*s", KVR_HTTP_MAX_HEAD_BYTES, "b");
    say(kvr_buf_string(&request));
    expect("HTTP/1.1 431 ");
    reconnect();
    kvr_buf_clear(&request);
    kvr_buf_puts(&request, "GET / HTTP/1.1\r\n");
    for (int i = 0; i <= KVR_HTTP_MAX_HEADERS; i++) {
        kvr_buf_puts(&request, "A: b\r\n");
    }
    say(kvr_buf_string(&request));
    expect("HTTP/1.1 431 ");
    kvr_buf_free(&request);
}

TEST(refuses_requests_that_together_take_too_much_memory) {
    start((kvr_http_server_options){.max_buffered_bytes = 1 << 20});
    kvr_buf request = {0};
    kvr_buf_printf(&request, "PUT / HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n%2000000s", "");
    say(kvr_buf_string(&request));
    expect("HTTP/1.1 503 ");
    reconnect();
    say("GET /after HTTP/1.1\r\n\r\n");
    expect("<GET /after");
    kvr_buf_free(&request);
}

TEST(streams_chunks_and_then_takes_another_request) {
    start((kvr_http_server_options){0});
    begin_stream();
    expect("Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n");
    kvr_http_send(w.held, kvr_text_of(""));
    kvr_http_end(w.held, kvr_text_of("0123456789abcdefg"));
    say("GET /next HTTP/1.1\r\n\r\n");
    expect("1\r\na\r\n11\r\n0123456789abcdefg\r\n0\r\n\r\nHTTP/1.1 200");
}

TEST(an_aborted_stream_never_looks_complete) {
    start((kvr_http_server_options){0});
    begin_stream();
    kvr_http_abort(w.held);
    expect(NULL);
    assert_string_equal(strstr(kvr_buf_string(&w.got), "\r\n\r\n"), "\r\n\r\n1\r\na\r\n");
    reconnect();
    hold("GET /hold HTTP/1.0\r\n\r\n");
    kvr_http_begin(w.held, &(kvr_http_reply){.status = 200, .body = kvr_text_of("a")});
    expect("Connection: close\r\n\r\na");
    kvr_http_abort(w.held);
    expect(NULL);
    assert_int_equal(errno, ECONNRESET);
}

TEST(tells_a_writer_to_wait_for_a_slow_reader) {
    start((kvr_http_server_options){0});
    begin_stream();
    size_t size = fill_stream();
    loop_turn(w.base);
    assert_int_equal(w.writable, 0);
    RUN_UNTIL(w.base, loopback_read(w.fd, &w.got) && w.writable == 1);
    kvr_http_end(w.held, kvr_text_of(""));
    expect("\r\n0\r\n\r\n");
    assert_in_range(w.got.size, size, size + size / 1000);
}

TEST(notices_a_client_that_leaves_before_or_during_the_reply) {
    start((kvr_http_server_options){0});
    hold("GET /hold HTTP/1.1\r\n\r\n");
    say("GET /pipelined HTTP/1.1\r\n\r\n");
    reconnect();
    RUN_UNTIL(w.base, w.gone == 1);
    begin_stream();
    reconnect();
    RUN_UNTIL(w.base, w.gone == 2);
}

TEST(drops_idle_and_slow_clients_but_not_a_quiet_stream) {
    start((kvr_http_server_options){.idle_s = 0.2, .slow_s = 0.2});
    begin_stream();
    int idle = another_client();
    int slow = another_client();
    kvr_buf got = {0};
    loopback_send(w.base, slow, "GET / HT");
    loopback_expect(w.base, idle, &got, NULL);
    loopback_expect(w.base, slow, &got, "HTTP/1.1 408 ");
    assert_int_equal(w.gone, 0);
    fill_stream();
    RUN_UNTIL(w.base, w.gone == 1);
    assert_int_equal(refused(KVR_HTTP_SLOW_READER), 1);
    close(idle);
    close(slow);
    kvr_buf_free(&got);
}

TEST(refuses_connections_past_the_limit) {
    start((kvr_http_server_options){.max_connections = 1});
    int second = another_client();
    loopback_expect(w.base, second, &w.got, "too many connections");
    say("GET /first HTTP/1.1\r\n\r\n");
    expect("<GET /first");
    close(second);
}

TEST(waits_without_spinning_while_descriptors_are_out) {
    start((kvr_http_server_options){0});
    struct rlimit before;
    getrlimit(RLIMIT_NOFILE, &before);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)w.fd + 1, before.rlim_max});
    double start_s = kvr_now_s();
    RUN_UNTIL(w.base, refused(KVR_HTTP_OUT_OF_DESCRIPTORS) == 2);
    setrlimit(RLIMIT_NOFILE, &before);
    assert_true(kvr_now_s() - start_s > 0.1);
    say("GET /late HTTP/1.1\r\n\r\n");
    expect("<GET /late");
}

TEST(draining_closes_idle_connections_and_lets_a_stream_finish) {
    start((kvr_http_server_options){0});
    begin_stream();
    int idle = another_client();
    kvr_http_server_drain(w.server, on_drained, NULL);
    loopback_expect(w.base, idle, &w.got, NULL);
    assert_int_equal(w.drained, 0);
    kvr_http_end(w.held, kvr_text_of("z"));
    expect("1\r\nz\r\n0\r\n\r\n");
    expect(NULL);
    shutdown(w.fd, SHUT_WR);
    RUN_UNTIL(w.base, w.drained == 1);
    close(idle);
}

#define CASE(name) cmocka_unit_test_teardown(name, stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(reads_a_request_that_comes_byte_by_byte),
        CASE(reads_a_large_body_and_keeps_its_headers),
        CASE(answers_pipelined_requests_in_order_around_a_deferred_one),
        CASE(answers_a_long_pipeline_from_a_client_that_closed_its_half),
        CASE(sends_no_body_for_head),
        CASE(invites_a_body_unless_it_is_too_large),
        CASE(refuses_every_doubtful_framing),
        CASE(refuses_a_head_that_is_too_long_or_has_too_many_lines),
        CASE(refuses_requests_that_together_take_too_much_memory),
        CASE(streams_chunks_and_then_takes_another_request),
        CASE(an_aborted_stream_never_looks_complete),
        CASE(tells_a_writer_to_wait_for_a_slow_reader),
        CASE(notices_a_client_that_leaves_before_or_during_the_reply),
        CASE(drops_idle_and_slow_clients_but_not_a_quiet_stream),
        CASE(refuses_connections_past_the_limit),
        CASE(waits_without_spinning_while_descriptors_are_out),
        CASE(draining_closes_idle_connections_and_lets_a_stream_finish),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
