/* The HTTP client and server over TLS, with certificates from the openssl command. */
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/base/text.h"
#include "io/http/client.h"
#include "io/http/server.h"
#include "support/loopback.h"
#include "support/scene.h"

static char folder[] = "/tmp/kvroute-tls-XXXXXX";

static struct world {
    struct event_base *base;
    kvr_certificate *certificate;
    kvr_http_server *server;
    kvr_http_client *client;
    kvr_http_fetch *fetch;
    kvr_buf body;
    kvr_buf failure;
    kvr_buf log;
    kvr_http_response last;
    bool pauses;
} w;

static int shell(const char *command) {
    pid_t child;
    int status = -1;
    char *arguments[] = {"sh", "-ec", (char *)command, NULL};
    if (posix_spawnp(&child, "sh", NULL, NULL, arguments, environ) == 0) {
        waitpid(child, &status, 0);
    }
    return status;
}

static int make_certificates(void **unused) {
    (void)unused;
    return !mkdtemp(folder) || chdir(folder) != 0 ||
           shell("new() { name=$1; shift; openssl req -x509 -newkey ec -nodes -days 2 -subj "
                 "/CN=$name -pkeyopt ec_paramgen_curve:P-256 -keyout $name.key -out $name.crt "
                 "\"$@\" 2>/dev/null; }\n"
                 "new ca; new other\n"
                 "new name -CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:localhost\n"
                 "new ip -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1\n"
                 "openssl pkey -in ip.key -aes128 -passout pass:x -out locked.key");
}

static int remove_certificates(void **unused) {
    (void)unused;
    return shell("rm -f ./*.crt ./*.key") || rmdir(folder);
}

static void echo(void *context, kvr_http_call *call, const kvr_http_request *request) {
    (void)context;
    kvr_http_respond(call, &(kvr_http_reply){.status = 200, .body = request->body});
}

static void start(const char *chain_file, const char *key, kvr_http_server_options options) {
    w = (struct world){.base = event_base_new()};
    kvr_log_set_sink(log_to_buf, &w.log);
    w.certificate = options.certificate = kvr_certificate_new(chain_file, key, NULL);
    assert_non_null(w.certificate);
    options.address = (kvr_address){"127.0.0.1", 0};
    options.handler = echo;
    w.server = kvr_http_server_new(w.base, &options, NULL);
    assert_non_null(w.server);
}

static int stop(void **unused) {
    (void)unused;
    kvr_http_client_free(w.client);
    kvr_http_server_free(w.server);
    kvr_certificate_free(w.certificate);
    event_base_free(w.base);
    kvr_buf_free(&w.body);
    kvr_buf_free(&w.failure);
    kvr_buf_free(&w.log);
    return 0;
}

static void on_response(void *context, const kvr_http_response *response) {
    (void)context;
    w.last = *response;
    kvr_buf_add(&w.body, response->body.data, response->body.size);
    kvr_buf_puts(&w.failure, response->failure ? response->failure : "");
    if (w.pauses && !response->last) {
        kvr_http_fetch_pause(w.fetch, true);
    }
}

static uint16_t port(void) {
    return kvr_http_server_address(w.server)->port;
}

static void aim(const char *host, uint16_t at, const char *ca_file) {
    char text[64];
    snprintf(text, sizeof text, "https://%s:%u", host, at);
    kvr_url url;
    assert_int_equal(kvr_url_parse(kvr_text_of(text), &url, NULL), KVR_OK);
    assert_int_equal(kvr_url_set_ca_file(&url, ca_file, NULL), KVR_OK);
    kvr_http_client_free(w.client);
    w.client = kvr_http_client_new(w.base, &url);
}

static void send_post(kvr_text body, double timeout_s) {
    w.last.last = false;
    kvr_buf_clear(&w.body);
    kvr_buf_clear(&w.failure);
    w.fetch = kvr_http_fetch_start(w.client, &(kvr_http_fetch_options){.method = "POST",
                                                                       .path = kvr_text_of("/"),
                                                                       .body = body,
                                                                       .timeout_s = timeout_s,
                                                                       .streamed = true,
                                                                       .callback = on_response});
}

/* Returns the failure, or "". */
static const char *post(const char *host, const char *ca_file) {
    aim(host, port(), ca_file);
    send_post(kvr_text_of("hello"), 0);
    RUN_UNTIL(w.base, w.last.last);
    return kvr_buf_string(&w.failure);
}

static void assert_has(const char *text, const char *part) {
    if (!strstr(text, part)) {
        fail_msg("'%s' lacks '%s'", text, part);
    }
}

TEST(verifies_a_name) {
    start("name.crt", "name.key", (kvr_http_server_options){0});
    assert_string_equal(post("localhost", "ca.crt"), "");
    assert_string_equal(kvr_buf_string(&w.body), "hello");
    assert_has(post("127.0.0.1", "ca.crt"), "the TLS handshake failed: IP address mismatch");
    assert_int_equal(w.last.result, KVR_FETCH_UNREACHABLE);
    assert_false(w.last.delivered);
    assert_int_equal(kvr_http_server_get_stats(w.server)->requests, 1);
}

TEST(verifies_an_address_and_its_authority) {
    start("ip.crt", "ip.key", (kvr_http_server_options){0});
    assert_has(post("127.0.0.1", "other.crt"), "issuer certificate");
    RUN_UNTIL(w.base, strstr(kvr_buf_string(&w.log), "a TLS handshake failed"));
    assert_has(kvr_buf_string(&w.log), "unknown ca");
    assert_has(post("127.0.0.1", NULL), "issuer certificate");
    assert_has(post("localhost", "ca.crt"), "hostname mismatch");
    assert_string_equal(post("127.0.0.1", "ca.crt"), "");
    assert_string_equal(post("127.0.0.1", "ip.crt"), "");
}

TEST(makes_a_self_signed_certificate) {
    start(NULL, NULL, (kvr_http_server_options){0});
    assert_has(post("127.0.0.1", "ca.crt"), "self-signed");
    assert_true(kvr_certificate_expiry_s(w.certificate) > (double)time(NULL) + 365 * 86400);
}

static bool resume(void) {
    if (!w.last.last) {
        kvr_http_fetch_pause(w.fetch, false);
    }
    return w.last.last;
}

TEST(carries_bodies_of_every_size_on_one_connection_to_a_reader_that_pauses) {
    static char bytes[3 << 20];
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = (char)(i * 7 + i / 251);
    }
    start("ip.crt", "ip.key", (kvr_http_server_options){0});
    aim("127.0.0.1", port(), "ca.crt");
    w.pauses = true;
    for (size_t size = 1; size <= sizeof bytes; size += size / 2 + 1) {
        send_post((kvr_text){bytes, size}, 0);
        RUN_UNTIL(w.base, resume());
        assert_int_equal(w.body.size, size);
        assert_memory_equal(w.body.data, bytes, size);
    }
    assert_int_equal(kvr_http_server_get_stats(w.server)->connections, 1);
}

TEST(takes_up_a_new_certificate_but_not_half_of_one) {
    assert_int_equal(shell("cp name.crt live.crt; cp name.key live.key"), 0);
    start("live.crt", "live.key", (kvr_http_server_options){0});
    assert_int_equal(shell("cp ip.crt live.crt"), 0);
    RUN_UNTIL(w.base, !*post("localhost", "ca.crt") && w.log.size > 0);
    assert_has(kvr_buf_string(&w.log), "live.key: key values mismatch; the earlier one stays");
    assert_int_equal(shell("cp ip.key live.key"), 0);
    RUN_UNTIL(w.base, !*post("127.0.0.1", "ca.crt"));
}

TEST(follows_a_changed_ca_file) {
    start("ip.crt", "ip.key", (kvr_http_server_options){0});
    assert_int_equal(shell("cp other.crt trusted.crt"), 0);
    assert_has(post("127.0.0.1", "trusted.crt"), "issuer certificate");
    assert_int_equal(shell("cat ca.crt >>trusted.crt"), 0);
    RUN_UNTIL(w.base, !*post("127.0.0.1", "trusted.crt"));
}

TEST(tells_a_plain_client_and_drops_a_silent_one) {
    start("ip.crt", "ip.key", (kvr_http_server_options){.slow_s = 0.3});
    close(loopback_connect(port())); /* as a TCP health check does, which is no failure */
    int plain = loopback_connect(port());
    assert_int_equal(write(plain, "GET / HTTP/1.1\r\n\r\n", 18), 18);
    loopback_expect(w.base, plain, &w.body, "HTTP/1.1 400 ");
    loopback_expect(w.base, plain, &w.body, "use https://");
    int silent = loopback_connect(port());
    loopback_expect(w.base, silent, &w.body, NULL);
    assert_int_equal(kvr_http_server_get_stats(w.server)->refusals[KVR_HTTP_TLS_HANDSHAKE], 2);
    close(plain);
    close(silent);
}

TEST(gives_up_on_a_server_that_is_silent_or_plain) {
    start("ip.crt", "ip.key", (kvr_http_server_options){0});
    uint16_t at;
    int listener = loopback_listen(&at);
    aim("127.0.0.1", at, "ca.crt");
    send_post(kvr_text_of("secret"), 0);
    int fd = loopback_accept(w.base, listener);
    loopback_send(w.base, fd, "HTTP/1.1 400 Bad Request\r\n\r\n");
    RUN_UNTIL(w.base, w.last.last);
    assert_has(kvr_buf_string(&w.failure), "the peer does not speak TLS");
    send_post(kvr_text_of("secret"), 0.3);
    RUN_UNTIL(w.base, w.last.last);
    assert_has(kvr_buf_string(&w.failure), "in time");
    close(fd);
    close(listener);
}

TEST(refuses_connections_past_the_limit_in_words) {
    start("ip.crt", "ip.key", (kvr_http_server_options){.max_connections = 1});
    int first = loopback_connect(port());
    assert_string_equal(post("127.0.0.1", "ca.crt"), "");
    assert_has(kvr_buf_string(&w.body), "too many connections");
    close(first);
}

TEST(names_a_bad_file) {
    static const char *const cases[][3] = {{"absent.crt", "ip.key", "absent.crt: No such file"},
                                           {"ip.key", "ip.key", "a PEM certificate from ip.key"},
                                           {"ip.crt", "name.key", "key values mismatch"},
                                           {"ip.crt", "locked.key", "unencrypted PEM key"},
                                           {"ip.crt", NULL, "together"}};
    kvr_error error;
    for (size_t i = 0; i < KVR_COUNT(cases); i++) {
        assert_null(kvr_certificate_new(cases[i][0], cases[i][1], &error));
        assert_has(error.message, cases[i][2]);
    }
    assert_int_equal(kvr_url_set_ca_file(&(kvr_url){.tls = true}, "ip.key", &error), KVR_EINVAL);
    assert_has(error.message, "ip.key: no certificate");
    assert_int_equal(kvr_url_set_ca_file(&(kvr_url){0}, "ca.crt", &error), KVR_EINVAL);
    assert_has(error.message, "https://");
}

#define CASE(name) cmocka_unit_test_teardown(name, stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(verifies_a_name),
        CASE(verifies_an_address_and_its_authority),
        CASE(makes_a_self_signed_certificate),
        CASE(carries_bodies_of_every_size_on_one_connection_to_a_reader_that_pauses),
        CASE(takes_up_a_new_certificate_but_not_half_of_one),
        CASE(follows_a_changed_ca_file),
        CASE(tells_a_plain_client_and_drops_a_silent_one),
        CASE(gives_up_on_a_server_that_is_silent_or_plain),
        CASE(refuses_connections_past_the_limit_in_words),
        cmocka_unit_test(names_a_bad_file),
    };
    return cmocka_run_group_tests(tests, make_certificates, remove_certificates);
}
