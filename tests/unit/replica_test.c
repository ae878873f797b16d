/* The small formats that replicas read: load reports, and the store's URL. */
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/text.h"
#include "ha/shared_load/load_report.h"
#include "ha/shared_load/store_url.h"
#include "support/unit.h"

static const char REPORT[] = "kvroute-load 1 77 some\n"
                             "18446744073709551615 4294967295 1 20 300\n"
                             "5 0 0 0 0\n";

TEST(a_report_is_read_and_written_back) {
    kvr_load_report report = {0};
    kvr_buf text = {0};
    assert_true(kvr_load_report_read(&report, kvr_text_of(REPORT)));
    assert_int_equal(report.sender, 77);
    assert_int_equal(report.kind, KVR_REPORT_SOME);
    assert_int_equal(report.ranks.count, 2);
    assert_int_equal(report.ranks.items[0].load.active_tokens, 20);
    assert_int_equal(report.ranks.items[0].load.pending_prefill_tokens, 300);
    kvr_load_report_write(&report, &text);
    assert_string_equal(kvr_buf_string(&text), REPORT);
    kvr_buf_free(&text);
    free(report.ranks.items);
}

TEST(a_bad_report_is_refused) {
    static const char *const BAD[] = {
        "",
        "kvroute-load 2 77 all\n",
        "kvroute-load 1 77 most\n",
        "kvroute-load 1 77 all",
        "kvroute-load 1 77 all\n1 0 1 1\n",
        "kvroute-load 1 77 all\n1 0 1 1 1",
        "kvroute-load 1 77 all\n1 4294967296 1 1 1\n",
        "kvroute-load 1 77 all\n1 0 281474976710656 1 1\n",
    };
    kvr_load_report report = {0};
    for (size_t i = 0; i < KVR_COUNT(BAD); i++) {
        assert_false(kvr_load_report_read(&report, kvr_text_of(BAD[i])));
    }
    free(report.ranks.items);
}

TEST(a_report_has_at_most_a_fleets_ranks) {
    kvr_load_report report = {0};
    kvr_buf text = {0};
    kvr_buf_puts(&text, "kvroute-load 1 77 all\n");
    for (int i = 0; i < KVR_MAX_WORKERS; i++) {
        kvr_buf_printf(&text, "%d 0 1 1 1\n", i);
    }
    assert_true(kvr_load_report_read(&report, kvr_buf_text(&text)));
    kvr_buf_puts(&text, "0 1 1 1 1\n");
    assert_false(kvr_load_report_read(&report, kvr_buf_text(&text)));
    kvr_buf_free(&text);
    free(report.ranks.items);
}

TEST(store_urls_are_read) {
    static const struct {
        const char *text, *user, *password, *host;
        uint16_t port;
        const char *channel;
    } CASES[] = {
        {"redis://store", "", "", "store", 6379, "kvroute"},
        {"valkey://store:7/", "", "", "store", 7, "kvroute"},
        {"redis://secret@[::1]/blue", "", "secret", "::1", 6379, "blue"},
        {"redis://me:a%40b:c/d@e@[::1]:7/0", "me", "a@b:c/d@e", "::1", 7, "kvroute"},
        {"redis://:100%@store", "", "100%", "store", 6379, "kvroute"},
    };
    for (size_t i = 0; i < KVR_COUNT(CASES); i++) {
        kvr_store_url url;
        assert_int_equal(kvr_store_url_parse(CASES[i].text, &url, NULL), KVR_OK);
        assert_string_equal(url.user, CASES[i].user);
        assert_string_equal(url.password, CASES[i].password);
        assert_string_equal(url.address.host, CASES[i].host);
        assert_int_equal(url.address.port, CASES[i].port);
        assert_string_equal(url.channel, CASES[i].channel);
    }
}

TEST(a_store_urls_query_is_no_part_of_its_channel) {
    static const struct {
        const char *text, *channel;
        bool tls;
    } CASES[] = {
        {"redis://store/0?ssl=true", "kvroute", true},
        {"redis://:a?b@store?timeout=3&tls", "kvroute", true},
        {"redis://store:7/blue?ssl=False&db=0", "blue", false},
        {"rediss://store/blue?", "blue", true},
    };
    for (size_t i = 0; i < KVR_COUNT(CASES); i++) {
        kvr_store_url url;
        assert_int_equal(kvr_store_url_parse(CASES[i].text, &url, NULL), KVR_OK);
        assert_string_equal(url.address.host, "store");
        assert_string_equal(url.channel, CASES[i].channel);
        assert_int_equal(url.tls, CASES[i].tls);
    }
}

TEST(a_bad_store_url_is_never_quoted) {
    static const char *const BAD[] = {
        "secret",           "redis://store?ca_file=secret", "redis://:secret@",
        "redis://:secret",  "redis://:secret@store:0",      "redis://:secret@store:65536",
        "redis://a secret", "redis://:secret%00@store",
    };
    for (size_t i = 0; i < KVR_COUNT(BAD); i++) {
        kvr_store_url url;
        kvr_error error;
        assert_int_equal(kvr_store_url_parse(BAD[i], &url, &error), KVR_EINVAL);
        assert_null(strstr(error.message, "secret"));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_report_is_read_and_written_back),
        cmocka_unit_test(a_bad_report_is_refused),
        cmocka_unit_test(a_report_has_at_most_a_fleets_ranks),
        cmocka_unit_test(store_urls_are_read),
        cmocka_unit_test(a_store_urls_query_is_no_part_of_its_channel),
        cmocka_unit_test(a_bad_store_url_is_never_quoted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
