/* A registration, as a SPEC and as JSON: whatever is read must survive a copy and a snapshot. */
#include "fleet/spec.h"
#include "support/fuzzing.h"

/* JSON replaces the bytes that are not UTF-8. */
static bool is_plain(kvr_text text) {
    bool plain = true;
    for (size_t i = 0; i < text.size; i++) {
        plain = plain && text.data[i] >= ' ' && text.data[i] <= '~';
    }
    return plain;
}

static void check(const kvr_spec *spec, bool is_exact) {
    kvr_error error = {0};
    REQUIRE(kvr_spec_check(spec, &error) == KVR_OK || error.message[0]);

    kvr_spec copy = {0};
    REQUIRE(kvr_spec_copy(&copy, spec) && kvr_spec_equal(&copy, spec));
    kvr_spec_free(&copy);

    kvr_buf json = {0};
    kvr_spec_write_json(spec, &json);
    kvr_status status = kvr_spec_read_json(&copy, kvr_buf_text(&json), NULL);
    REQUIRE(!is_exact || (status == KVR_OK && kvr_spec_equal(&copy, spec)));
    kvr_spec_free(&copy);
    kvr_buf_free(&json);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static kvr_status (*const readers[])(kvr_spec *, kvr_text, kvr_error *) = {kvr_spec_parse,
                                                                               kvr_spec_read_json};
    kvr_text text = {(const char *)data, size};
    for (size_t i = 0; i < KVR_COUNT(readers); i++) {
        kvr_spec spec = {0};
        kvr_error error = {0};
        if (readers[i](&spec, text, &error) == KVR_OK) {
            check(&spec, is_plain(text));
        } else {
            REQUIRE(error.message[0]);
        }
        kvr_spec_free(&spec);
    }
    return 0;
}
