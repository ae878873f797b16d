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
    options.handler = options.handler ? options.handler : handle;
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
    expect("HTTP/1.1 200 OK\r\nDate: ");
    expect(" GMT\r\nContent-Length: 21\r\n\r\n<POST /a|b=1|t|hello>");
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

TEST(keeps_a_relayed_date_and_every_connection_header_hides_its_names) {
    start((kvr_http_server_options){0});
    hold("GET /hold HTTP/1.1\r\nConnection: x-a\r\nX-A: 1\r\nX-B: 2\r\nX-C: 3\r\ndate: "
         "then\r\nconnection: x-b\r\n\r\n");
    kvr_buf lines = {0};
    kvr_http_forward_headers(&lines, w.held_request->headers, (const char *const[]){NULL});
    kvr_http_respond(w.held, &(kvr_http_reply){.status = 204, .headers = kvr_buf_text(&lines)});
    expect("HTTP/1.1 204 No Content\r\nX-C: 3\r\ndate: then\r\n\r\n");
    kvr_buf_free(&lines);
}

TEST(a_retained_request_outlives_its_call_and_its_pipeline_goes_on) {
    start((kvr_http_server_options){0});
    hold("PUT /hold HTTP/1.1\r\nContent-Length: 4\r\n\r\nkeptGET /2 HTTP/1.1\r\n\r\nGET /");
    say("3 HTTP/1.1\r\nConnection: close\r\n\r\n");
    kvr_http_retain_request(w.held);
    kvr_http_respond(w.held, &(kvr_http_reply){.status = 204});
    expect("<GET /2|");
    expect("<GET /3|");
    expect(NULL);
    assert_true(kvr_text_is(w.held_request->body, "kept"));
    kvr_http_release_request(w.held_request);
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
    expect("Retry-After: 1\r\n");
    reconnect();
    say("GET /after HTTP/1.1\r\n\r\n");
    expect("<GET /after");
    kvr_buf_free(&request);
}

TEST(refuses_a_request_that_passes_the_limit_on_memory_in_one_read) {
    start((kvr_http_server_options){.max_buffered_bytes = 16 << 10});
    kvr_buf request = {0};
    kvr_buf_printf(&request, "PUT / HTTP/1.1\r\nContent-Length: 20000\r\n\r\n%20000s", "");
    say(kvr_buf_string(&request));
    expect("HTTP/1.1 503 ");
    kvr_buf_free(&request);
}

TEST(a_spare_buffer_lets_no_request_past_the_limit_on_memory_and_keeps_none_out) {
    start((kvr_http_server_options){.max_buffered_bytes = 3 << 20});
    kvr_buf request = {0};
    kvr_buf_printf(&request, "PUT /hold HTTP/1.1\r\nContent-Length: 1900000\r\n\r\n%1900000s", "");
    hold(kvr_buf_string(&request));
    int holder = w.fd;
    w.fd = another_client();
    for (uint64_t count = 1; count <= 4; count++) { /* each leaves its buffer as a spare */
        say(kvr_buf_string(&request));
        RUN_UNTIL(w.base, refused(KVR_HTTP_OUT_OF_MEMORY) == count ||
                              kvr_http_server_get_stats(w.server)->requests > 1);
        assert_int_equal(refused(KVR_HTTP_OUT_OF_MEMORY), count);
        reconnect();
    }
    say("GET /small HTTP/1.1\r\n\r\n");
    expect("<GET /small");
    close(holder);
    kvr_buf_free(&request);
}

TEST(counts_unsent_replies_against_the_limit_on_memory) {
    static char reply[32 << 20];
    start((kvr_http_server_options){.max_buffered_bytes = 1 << 20});
    hold("GET /hold HTTP/1.1\r\n\r\n");
    kvr_http_respond(w.held, &(kvr_http_reply){.status = 200, .body = {reply, sizeof reply}});
    int second = another_client();
    loopback_send(w.base, second, "GET / HTTP/1.1\r\n\r\n");
    loopback_expect(w.base, second, &w.got, "HTTP/1.1 503 ");
    close(second);
    reconnect();
    RUN_UNTIL(w.base, kvr_http_server_get_stats(w.server)->connections == 1);
    say("GET /after HTTP/1.1\r\n\r\n");
    expect("<GET /after");
}

static void screen(void *context, kvr_http_call *call, const kvr_http_request *request) {
    if (kvr_text_is(request->query, "later")) {
        handle(context, call, request);
    } else if (kvr_http_header(request->headers, "x-tag").size > 0) {
        kvr_http_accept_body(call);
    } else {
        kvr_http_respond(call, &(kvr_http_reply){.status = 401});
    }
}

TEST(a_head_can_be_refused_before_its_body_is_invited) {
    start((kvr_http_server_options){.on_head = screen});
    say("POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 19\r\n\r\n");
    expect("HTTP/1.1 401 ");
    say("GET /x HTTP/1.1\r\n\r\n");
    expect(NULL);
    assert_true(kvr_text_starts(kvr_buf_text(&w.got), "HTTP/1.1 401 "));
    assert_string_equal(strstr(w.got.data, "Connection"), "Connection: close\r\n\r\n");
    reconnect();
    say("POST / HTTP/1.1\r\nX-Tag: t\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n");
    expect("HTTP/1.1 100 Continue");
    say("bodyGET /next HTTP/1.1\r\n\r\n");
    expect("|t|body>HTTP/1.1 200");
}

TEST(a_head_can_be_accepted_later) {
    start((kvr_http_server_options){.on_head = screen});
    hold("POST /hold?later HTTP/1.1\r\nContent-Length: 4\r\n\r\nbo");
    say("dy");
    kvr_http_call *call = w.held;
    w.held = NULL;
    kvr_http_accept_body(call);
    RUN_UNTIL(w.base, w.held);
    echo(w.held, w.held_request);
    expect("|body>");
}

TEST(a_pause_of_the_process_is_not_the_clients_delay) {
    start((kvr_http_server_options){.slow_s = 1});
    begin_stream(); /* shows that the connection has been accepted */
    kvr_http_end(w.held, kvr_text_of(""));
    say("GET /late HT");
    usleep(1200000);
    loop_turn(w.base);
    say("TP/1.1\r\n\r\n");
    expect("<GET /late");
}

static void name_thread(void *context, kvr_http_call *call, const kvr_http_request *request) {
    (void)request;
    kvr_http_respond(call, &(kvr_http_reply){.status = 200, .body = kvr_text_of(context)});
}

TEST(threads_share_the_connections_and_their_limit) {
    kvr_http_thread threads[] = {{kvr_mailbox_new_thread("a"), "<a>"},
                                 {kvr_mailbox_new_thread("b"), "<b>"}};
    start((kvr_http_server_options){
        .handler = name_thread, .threads = threads, .thread_count = 2, .max_connections = 2});
    int others[] = {another_client(), another_client()};
    say("GET / HTTP/1.1\r\n\r\n");
    loopback_send(w.base, others[0], "GET / HTTP/1.1\r\n\r\n");
    expect("<b>");
    loopback_expect(w.base, others[0], &w.got, "<a>");
    loopback_expect(w.base, others[1], &w.got, "too many connections");
    close(others[1]);
    kvr_http_server_drain(w.server, on_drained, NULL);
    RUN_UNTIL(w.base, w.drained);
    close(others[0]);
    kvr_http_server_free(w.server);
    w.server = NULL;
    kvr_mailbox_free(threads[0].mailbox);
    kvr_mailbox_free(threads[1].mailbox);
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

TEST(the_control_port_has_descriptors_that_traffic_cannot_take) {
    start((kvr_http_server_options){.descriptors = KVR_FOR_CONTROL});
    struct rlimit before;
    getrlimit(RLIMIT_NOFILE, &before);
    rlim_t limit = (rlim_t)w.fd + 12;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, before.rlim_max});
    bool traffic_may = kvr_descriptor_is_allowed(w.fd + 1, KVR_FOR_TRAFFIC);
    say("GET /health HTTP/1.1\r\n\r\n");
    expect("<GET /health");
    setrlimit(RLIMIT_NOFILE, &before);
    assert_false(traffic_may);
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
        CASE(keeps_a_relayed_date_and_every_connection_header_hides_its_names),
        CASE(a_retained_request_outlives_its_call_and_its_pipeline_goes_on),
        CASE(sends_no_body_for_head),
        CASE(invites_a_body_unless_it_is_too_large),
        CASE(refuses_every_doubtful_framing),
        CASE(refuses_a_head_that_is_too_long_or_has_too_many_lines),
        CASE(refuses_requests_that_together_take_too_much_memory),
        CASE(refuses_a_request_that_passes_the_limit_on_memory_in_one_read),
        CASE(a_spare_buffer_lets_no_request_past_the_limit_on_memory_and_keeps_none_out),
        CASE(counts_unsent_replies_against_the_limit_on_memory),
        CASE(a_head_can_be_refused_before_its_body_is_invited),
        CASE(a_head_can_be_accepted_later),
        CASE(a_pause_of_the_process_is_not_the_clients_delay),
        CASE(threads_share_the_connections_and_their_limit),
        CASE(the_control_port_has_descriptors_that_traffic_cannot_take),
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
