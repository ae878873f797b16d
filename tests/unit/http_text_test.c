#include "core/base/array.h"
#include "core/base/text.h"
#include "io/http/headers.h"
#include "io/net/address.h"
#include "support/unit.h"

static kvr_url url_of(const char *text) {
    kvr_url url;
    assert_int_equal(kvr_url_parse(kvr_text_of(text), &url, NULL), KVR_OK);
    return url;
}

TEST(reads_urls) {
    kvr_url url = url_of("http://vllm-0.engines:8000/a/b/");
    assert_string_equal(url.address.host, "vllm-0.engines");
    assert_int_equal(url.address.port, 8000);
    assert_string_equal(url.prefix, "/a/b");
    url = url_of("http://[::1]");
    assert_string_equal(url.address.host, "::1");
    assert_int_equal(url.address.port, 80);
}

TEST(says_what_is_wrong_with_a_url) {
    static const char *const cases[][2] = {
        {"ftp://a", "not a URL"},          {"a:8000", "not a URL"},
        {"http://", "the host"},           {"http://a b", "the host"},
        {"http://::1:80", "brackets"},     {"http://a:", "the port"},
        {"http://a:65536", "the port"},    {"http://a:0", "the port"},
        {"http://a/b?c", "query"},         {"http://a/\r\nb", "the path"},
        {"http://me:secret@a", "password"}};
    for (size_t i = 0; i < KVR_COUNT(cases); i++) {
        kvr_url url;
        kvr_error error;
        assert_int_equal(kvr_url_parse(kvr_text_of(cases[i][0]), &url, &error), KVR_EINVAL);
        assert_non_null(strstr(error.message, cases[i][1]));
        assert_null(strstr(error.message, "secret"));
    }
}

static bool is_loopback(const char *text) {
    kvr_address address;
    assert_int_equal(kvr_address_parse(kvr_text_of(text), &address, NULL), KVR_OK);
    return kvr_address_is_loopback(&address);
}

TEST(knows_loopback_addresses) {
    assert_true(is_loopback("127.1.2.3:0") && is_loopback("[::1]:80") &&
                is_loopback("localhost:1"));
    assert_false(is_loopback("0.0.0.0:80") || is_loopback("[::]:80") ||
                 is_loopback("127.example:1"));
    assert_int_equal(kvr_address_parse(kvr_text_of("8000"), &(kvr_address){0}, NULL), KVR_EINVAL);
}

TEST(a_value_cannot_forge_a_header) {
    kvr_buf lines = {0};
    kvr_http_put_header(&lines, "a", kvr_text_of("b\r\nc: d"));
    assert_string_equal(kvr_buf_string(&lines), "a: b??c: d\r\n");
    kvr_buf_free(&lines);
}

TEST(forwards_only_end_to_end_headers) {
    static const char *const given[][2] = {{"Host", "h"},          {"Connection", "close, X-Hop"},
                                           {"x-hop", "1"},         {"TE", "gzip"},
                                           {"Authorization", "k"}, {"X-Mine", "2"}};
    kvr_pair pairs[KVR_COUNT(given)];
    for (size_t i = 0; i < KVR_COUNT(given); i++) {
        pairs[i] = (kvr_pair){kvr_text_of(given[i][0]), kvr_text_of(given[i][1])};
    }
    kvr_buf lines = {0};
    kvr_http_forward_headers(&lines, (kvr_http_headers){pairs, KVR_COUNT(pairs)},
                             (const char *[]){"x-mine", NULL});
    assert_string_equal(kvr_buf_string(&lines), "Authorization: k\r\n");
    kvr_buf_free(&lines);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_urls),
        cmocka_unit_test(says_what_is_wrong_with_a_url),
        cmocka_unit_test(knows_loopback_addresses),
        cmocka_unit_test(a_value_cannot_forge_a_header),
        cmocka_unit_test(forwards_only_end_to_end_headers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
