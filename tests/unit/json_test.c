#include <math.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "io/json/kernels.h"
#include "io/json/writer.h"
#include "support/json_oracle.h"
#include "support/unit.h"

static kvr_json *cursor(const char *text) {
    static kvr_json json;
    kvr_json_start(&json, kvr_text_of(text));
    return &json;
}

static const char *message(kvr_json *json) {
    static kvr_error error;
    return kvr_json_finish(json, &error) == KVR_OK ? "" : error.message;
}

TEST(reads_members_and_skips_the_rest) {
    kvr_json *json = cursor(" {\"a\": [1, {\"b\": \"]\"}], \"\\u006e\": null, \"t\": true} ");
    kvr_text name = {0};
    assert_true(kvr_json_object(json) && kvr_json_member(json, &name));
    assert_true(kvr_text_is(kvr_json_skip(json), "[1, {\"b\": \"]\"}]"));
    assert_true(kvr_json_find(json, "n") && kvr_json_null(json));
    assert_true(kvr_json_find(json, "t") && !kvr_json_null(json) && kvr_json_bool(json));
    assert_false(kvr_json_find(json, "a"));
    assert_string_equal(message(json), "");
}

TEST(passes_over_null_members) {
    kvr_json *json = cursor("{\"a\": null, \"b\": 0, \"c\": null}");
    kvr_text name = {0};
    assert_true(kvr_json_object(json) && kvr_json_given_member(json, &name));
    assert_true(kvr_text_is(name, "b") && kvr_json_u32(json) == 0);
    assert_false(kvr_json_given_member(json, &name));
    assert_string_equal(message(json), "");
}

TEST(reads_integers_exactly_to_their_bounds) {
    assert_true(kvr_json_u64(cursor("18446744073709551615")) == UINT64_MAX);
    assert_true(kvr_json_i64(cursor("-9223372036854775808")) == INT64_MIN);
    assert_true(kvr_json_u32(cursor("4294967295")) == UINT32_MAX);
    const char *const refused[] = {"18446744073709551616", "-1", "1.0", "1e2", "\"1\""};
    for (size_t i = 0; i < KVR_COUNT(refused); i++) {
        kvr_json *json = cursor(refused[i]);
        assert_int_equal(kvr_json_u64(json), 0);
        assert_true(json->status == KVR_EINVAL && !json->malformed);
    }
    kvr_json *json = cursor("9223372036854775808");
    kvr_json_i64(json);
    assert_int_equal(json->status, KVR_EINVAL);
}

TEST(reads_hashes_signed_or_not) {
    kvr_hashes hashes = {0};
    assert_true(
        kvr_json_hashes(cursor("[-1, 18446744073709551615, -9223372036854775808]"), &hashes, 3));
    const uint64_t expected[] = {UINT64_MAX, UINT64_MAX, UINT64_C(1) << 63};
    assert_memory_equal(hashes.items, expected, sizeof expected);
    assert_false(kvr_json_hashes(cursor("[-9223372036854775809]"), &hashes, 3));
    free(hashes.items);
}

TEST(decodes_escapes_and_replaces_lone_surrogates) {
    kvr_buf storage = {0};
    kvr_text text =
        kvr_json_text(cursor("\"\\t\\u00e9\\ud83d\\ude00\\ud83d\\u0041\\ude00\""), &storage);
    assert_true(kvr_text_is(text, "\t\xc3\xa9\xf0\x9f\x98\x80\xef\xbf\xbd\x41\xef\xbf\xbd"));
    kvr_buf_clear(&storage);
    assert_true(kvr_json_append_text(cursor("\"a\""), &storage));
    assert_true(kvr_json_append_text(cursor("\"\\u0000b\""), &storage));
    assert_true(kvr_text_equal(kvr_buf_text(&storage), (kvr_text){"a\0b", 3}));
    assert_true(kvr_text_is(kvr_json_raw_text(cursor("\"a\\n\"")), "a\\n"));
    kvr_buf_free(&storage);
}

TEST(says_what_is_wrong_and_where) {
    const char *const cases[][2] = {
        {"{\"a\":{\"ids\":[1,-1]}}",
         "a.ids[1]: expected an integer from 0 to 4294967295, found -1 (at byte 15)"},
        {"{\"x\":[\"\\\",\"],\"a\":{\"ids\":\"1\"}}",
         "a.ids: expected an array, found a string (at byte 24)"},
        {"{\"a\":{\"ids\":[1,2,3]}}", "a.ids[2]: more than the limit of 2 elements (at byte 17)"},
        {"{\"a\":{\"ids\":[1,]}}", "a.ids[1]: invalid JSON: expected an integer from 0 to "
                                   "4294967295, found ']' (at byte 15)"},
        {"{\"a\":", "a: invalid JSON: expected an object, found the end of the input (at byte 5)"},
        {"{\"a\":{\"b\":1}}", "a: ids is missing (at byte 11)"},
        {"{\"x\":\"\xff\"}", "x: invalid JSON: expected UTF-8, found the byte 0xff (at byte 6)"},
        {"nonsense", "invalid JSON: expected a value, found 'n' (at byte 0)"},
    };
    kvr_tokens tokens = {0};
    for (size_t i = 0; i < KVR_COUNT(cases); i++) {
        kvr_json *json = cursor(cases[i][0]);
        if (kvr_json_object(json) && kvr_json_find(json, "a") && kvr_json_object(json) &&
            !kvr_json_find(json, "ids")) {
            kvr_json_reject(json, "%s is missing", "ids");
        }
        kvr_json_tokens(json, &tokens, 2);
        assert_string_equal(message(json), cases[i][1]);
    }
    free(tokens.items);
}

TEST(limits_nesting) {
    char text[2 * (KVR_JSON_MAX_DEPTH + 1) + 1] = {0};
    memset(text, '[', KVR_JSON_MAX_DEPTH + 1);
    memset(text + KVR_JSON_MAX_DEPTH + 1, ']', KVR_JSON_MAX_DEPTH + 1);
    kvr_json *json = cursor(text);
    assert_null(kvr_json_skip(json).data);
    assert_non_null(strstr(message(json), "...: nested deeper than the limit of 128"));
    assert_non_null(kvr_json_skip(cursor(text + 1)).data);
}

TEST(writes_commas_numbers_and_any_bytes) {
    kvr_buf out = {0};
    kvr_buf_puts(&out, "data: ");
    kvr_json_open(&out, '{');
    kvr_json_put_i64(kvr_json_key(&out, "i"), INT64_MIN);
    kvr_json_put_tokens(kvr_json_u64_key(&out, 7), (const uint32_t[]){1, 2}, 2);
    kvr_json_put_string(kvr_json_text_key(&out, kvr_text_of("\"")), "\x01\n\xc3\xa9\xc3");
    kvr_json_open(kvr_json_key(&out, "d"), '[');
    const double values[] = {0.1, -3, NAN, 1e300, 0.1 + 0.2};
    for (size_t i = 0; i < KVR_COUNT(values); i++) {
        kvr_json_put_double(&out, values[i]);
    }
    const double rounded[] = {0.0504, -0.0004, 1.9996, -12.5, INFINITY};
    for (size_t i = 0; i < KVR_COUNT(rounded); i++) {
        kvr_json_put_rounded(&out, rounded[i], 3);
    }
    kvr_json_put_string(&out, NULL);
    kvr_json_close(&out, ']');
    kvr_json_close(&out, '}');
    assert_string_equal(kvr_buf_string(&out),
                        "data: {\"i\":-9223372036854775808,\"7\":[1,2],"
                        "\"\\\"\":\"\\u0001\\n\xc3\xa9\xef\xbf\xbd\","
                        "\"d\":[0.1,-3,null,1e+300,0.30000000000000004,0.05,0,2,-12.5,null,null]}");
    kvr_buf_free(&out);
}

/* On a copy of the exact size, so that AddressSanitizer sees any read outside it. */
static void check_everything(kvr_text text, size_t limit, uint64_t seed) {
    char *copy = malloc(KVR_MAX(text.size, 1));
    assert_non_null(copy);
    kvr_text exact = {memcpy(copy, text.data, text.size), text.size};
    const char *fault = json_check_arrays(exact, limit);
    fault = fault ? fault : json_check_document(exact);
    fault = fault ? fault : json_check_string(exact);
    free(copy);
    if (fault) {
        fail_msg("seed %d: %s, on %.*s", (int)seed, fault, KVR_TEXT_ARG(text));
    }
}

static void random_array(kvr_buf *out, uint64_t *random) {
    static const char *const separators[] = {",", ", ", " ,", ",\n  "};
    static const uint64_t widths[] = {3, 17, 23, 32, 64};
    uint64_t bits = widths[kvr_random(random) % KVR_COUNT(widths)];
    uint64_t usual = kvr_random(random) % 2;
    kvr_buf_puts(out, "[0");
    for (uint64_t left = kvr_random(random) % 700; left > 0; left--) {
        kvr_buf_puts(out,
                     separators[kvr_random(random) % 100 > 0 ? usual : kvr_random(random) % 4]);
        uint64_t value = kvr_random(random) >> (64 - bits);
        value >>= kvr_random(random) % 2 ? 0 : kvr_random(random) % bits;
        if (bits == 64 && kvr_random(random) % 2) {
            kvr_json_put_i64(out, (int64_t)value);
        } else {
            kvr_json_put_u64(out, value);
        }
    }
    kvr_buf_puts(out, "]");
}

static void damage(kvr_buf *text, uint64_t *random) {
    static const char bytes[] = "009,, -.e]}\"\\u/:\n\x7f\x80\xc3\xff";
    text->data[kvr_random(random) % text->size] = bytes[kvr_random(random) % sizeof bytes];
}

TEST(kernels_agree_on_sound_and_damaged_arrays) {
    kvr_buf text = {0};
    for (uint64_t seed = 0; seed < 600; seed++) {
        uint64_t random = seed;
        kvr_buf_clear(&text);
        random_array(&text, &random);
        check_everything(kvr_buf_text(&text), seed % 3 ? SIZE_MAX : seed, seed);
        damage(&text, &random);
        check_everything(kvr_buf_text(&text), SIZE_MAX, seed);
    }
    kvr_buf_free(&text);
}

/* A kernel that read nothing would agree with every other. */
TEST(each_kernel_reads_a_plain_run_by_itself) {
    enum { COUNT = 500, MOST_LEFT = 32 };
    uint32_t tokens[COUNT + KVR_KERNEL_SPILL];
    uint64_t hashes[COUNT + KVR_KERNEL_SPILL];
    kvr_buf text = {0};
    kvr_buf_printf(&text, "%*s", KVR_KERNEL_LOOK_BEHIND, "[");
    for (uint32_t i = 0; i < COUNT; i++) {
        kvr_buf_printf(&text, i % 3 ? "%u," : "%u, ", i * i * 37);
    }
    for (const kvr_json_kernel *const *kernel = kvr_json_kernels(); *kernel; kernel++) {
        print_message("kernel: %s\n", (*kernel)->name);
        const char *starts[] = {text.data + KVR_KERNEL_LOOK_BEHIND,
                                text.data + KVR_KERNEL_LOOK_BEHIND};
        assert_in_range((*kernel)->tokens(&starts[0], text.data + text.size, tokens, COUNT),
                        COUNT - MOST_LEFT, COUNT);
        assert_in_range((*kernel)->hashes(&starts[1], text.data + text.size, hashes, COUNT),
                        COUNT - MOST_LEFT, COUNT);
        for (uint32_t i = 0; i < COUNT - MOST_LEFT; i++) {
            assert_int_equal(tokens[i], i * i * 37);
            assert_int_equal(hashes[i], i * i * 37);
        }
    }
    kvr_buf_free(&text);
}

TEST(agrees_with_jansson_on_damaged_and_cut_documents) {
    static const char document[] = "{\"model\": \"m\", \"n\\u0061me\": [true, false, null, "
                                   "-0.5e-3, 12, {}, []], \"text\": \"A line "
                                   "that is long enough for the loop that takes sixty-four bytes "
                                   "at a time to be used on it, twice "
                                   "over, before it meets \\\"escapes\\\", \\ud83d\\ude00, "
                                   "\xc3\xa9\xe6\x96\x87\xf0\x9f\x98\x80.\"}";
    for (size_t size = 0; size < sizeof document; size++) {
        check_everything((kvr_text){document, size}, SIZE_MAX, size);
    }
    kvr_buf text = {0};
    for (uint64_t seed = 0; seed < 5000; seed++) {
        uint64_t random = seed;
        kvr_buf_clear(&text);
        kvr_buf_puts(&text, document);
        damage(&text, &random);
        check_everything(kvr_buf_text(&text), SIZE_MAX, seed);
    }
    kvr_buf_free(&text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_members_and_skips_the_rest),
        cmocka_unit_test(passes_over_null_members),
        cmocka_unit_test(reads_integers_exactly_to_their_bounds),
        cmocka_unit_test(reads_hashes_signed_or_not),
        cmocka_unit_test(decodes_escapes_and_replaces_lone_surrogates),
        cmocka_unit_test(says_what_is_wrong_and_where),
        cmocka_unit_test(limits_nesting),
        cmocka_unit_test(writes_commas_numbers_and_any_bytes),
        cmocka_unit_test(kernels_agree_on_sound_and_damaged_arrays),
        cmocka_unit_test(each_kernel_reads_a_plain_run_by_itself),
        cmocka_unit_test(agrees_with_jansson_on_damaged_and_cut_documents),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
