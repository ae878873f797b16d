/* What dispatch does to bytes: splicing a body's fields, and finding a stream's first output. */
#include "core/base/text.h"
#include "dispatch/edits.h"
#include "dispatch/reply_scan.h"
#include "io/json/writer.h"
#include "support/unit.h"

/* Removes "a", and with `sets` also sets "b" to 9. */
static void assert_edited(const char *before, bool sets, const char *after) {
    kvr_request_body body = {0};
    assert_int_equal(kvr_request_body_read(&body, KVR_API_CHAT, kvr_text_of(before), NULL), KVR_OK);
    kvr_edits edits = {0};
    kvr_edits_remove(&edits, "a");
    if (sets) {
        kvr_json_put_u64(kvr_edits_set(&edits, "b"), 9);
    }
    kvr_buf out = {0};
    kvr_edits_apply(&edits, &body, kvr_text_of(before), &out);
    assert_string_equal(kvr_buf_string(&out), after);
    assert_int_equal(kvr_edits_change(&edits, &body), sets || strcmp(before, after) != 0);
    kvr_buf_free(&out);
    kvr_edits_free(&edits);
    kvr_request_body_free(&body);
}

TEST(a_removal_takes_every_spelling_and_nothing_nested) {
    assert_edited("{\"a\":1}", false, "{}");
    assert_edited(" { \"a\" : 1 , \"x\":1.50 }\n", false, " { \"x\":1.50 }\n");
    assert_edited("{\"x\":1 , \"\\u0061\":null,\"y\":{\"a\":2}, \"a\":[]}", false,
                  "{\"x\":1,\"y\":{\"a\":2}}");
    assert_edited("{\"A\":1, \"aa\":NaN}", false, "{\"A\":1, \"aa\":NaN}");
}

TEST(a_field_that_is_set_replaces_the_clients) {
    assert_edited("{ }", true, "{ \"b\":9}");
    assert_edited("{\"b\":1,\"a\":2,\"b\":3}", true, "{\"b\":9}");
    assert_edited("\xef\xbb\xbf{\"b\":1, \"x\":\"}\" }", true,
                  "\xef\xbb\xbf{\"x\":\"}\",\"b\":9 }");
}

#define ROLE                                                                                       \
    "data: "                                                                                       \
    "{\"choices\":[{\"index\":0,\"delta\":{\"role\":\"assistant\",\"content\":\"\"},\"finish_"     \
    "reason\":null}]}\n\n"
#define START "event: message_start\ndata: {\"type\":\"message_start\",\"message\":{}}\n\n"
#define WORD "data: {\"choices\":[{\"delta\":{\"content\":\"data: [DONE]\"}}]}\n\n"

static kvr_reply_scan scanned(kvr_api api, const char *first, const char *second) {
    kvr_reply_scan scan;
    kvr_reply_scan_start(&scan, api, 200, kvr_text_of("text/event-stream; charset=utf-8"), false);
    kvr_reply_scan_read(&scan, kvr_text_of(first));
    kvr_reply_scan_read(&scan, kvr_text_of(second));
    kvr_reply_scan_free(&scan);
    return scan;
}

TEST(a_preamble_is_no_output) {
    static const char *const preambles[][2] = {
        {": keep-alive\n\n", ": ke"},
        {ROLE, ROLE},
        {START, "event: ping\r\ndata: {}\r\n\r\n"},
        {"event: response.created\ndata: {\"response\":", "{}}\n\neve"},
        {"data: {\"type\":\"response.in_progress\"}\n\n", ""}};
    for (size_t i = 0; i < KVR_COUNT(preambles); i++) {
        kvr_reply_scan scan = scanned(KVR_API_CHAT, preambles[i][0], preambles[i][1]);
        assert_false(scan.has_output || scan.error_status);
    }
}

TEST(anything_else_is_output_at_its_first_byte) {
    static const char *const outputs[] = {
        WORD,
        "d",
        "event: content_block_start\ndata: {",
        "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"Hi\"}}]}\n",
        "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"tool_calls\":[{}]}}]}\n",
        "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\"},\"finish_reason\":\"stop\"}]}\n",
        "data: [DONE]\n"};
    for (size_t i = 0; i < KVR_COUNT(outputs); i++) {
        assert_true(scanned(KVR_API_CHAT, ROLE, outputs[i]).has_output);
    }
}

TEST(an_error_event_has_a_status) {
    assert_int_equal(
        scanned(KVR_API_CHAT, ROLE "data: {\"error\":{\"co", "de\":429}}\n").error_status, 429);
    assert_int_equal(scanned(KVR_API_CHAT, "", "data: {\"error\":\"gone\"}\n").error_status, 500);
    assert_int_equal(scanned(KVR_API_MESSAGES, START "event: error\ndata: {\"type\":\"error\",",
                             "\"error\":{\"type\":\"invalid_request_error\"}}\n")
                         .error_status,
                     400);
    assert_int_equal(
        scanned(KVR_API_RESPONSES, "event: response.failed\n", "data: {}\n").error_status, 500);
    assert_int_equal(scanned(KVR_API_CHAT, WORD, "data: {\"error\":{}}\n").error_status, 500);
}

static kvr_port_report_type on_leaving(kvr_api api, const char *first, const char *second) {
    kvr_reply_scan scan = scanned(api, first, second);
    return kvr_reply_scan_report(&scan, KVR_REPORT_CANCEL, 1).type;
}

TEST(a_client_that_leaves_after_the_last_event_has_not_cancelled) {
    assert_int_equal(on_leaving(KVR_API_CHAT, WORD, WORD), KVR_REPORT_CANCEL);
    assert_int_equal(on_leaving(KVR_API_CHAT, WORD, "data: [DONE]\n\n"), KVR_REPORT_LEG_DONE);
    assert_int_equal(on_leaving(KVR_API_CHAT, WORD "data:[DO", "NE]\n\n"), KVR_REPORT_LEG_DONE);
    assert_int_equal(on_leaving(KVR_API_MESSAGES, WORD, "data: {\"type\":\"message_stop\"}\n\n"),
                     KVR_REPORT_LEG_DONE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_removal_takes_every_spelling_and_nothing_nested),
        cmocka_unit_test(a_field_that_is_set_replaces_the_clients),
        cmocka_unit_test(a_preamble_is_no_output),
        cmocka_unit_test(anything_else_is_output_at_its_first_byte),
        cmocka_unit_test(an_error_event_has_a_status),
        cmocka_unit_test(a_client_that_leaves_after_the_last_event_has_not_cancelled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
