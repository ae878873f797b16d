/* Batches that the engines' own classes encoded, each beside its content as JSON. They are not part
 * of this repository, so the test is skipped where they are missing. */
#include <jansson.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/text.h"
#include "support/batch_text.h"
#include "support/unit.h"
#include "support/wire_oracle.h"

/* A field of either form. NULL if it is absent or nil. */
static json_t *field(json_t *event, const char *name, size_t slot) {
    json_t *value =
        json_is_array(event) ? json_array_get(event, slot) : json_object_get(event, name);
    return json_is_null(value) ? NULL : value;
}

/* jansson rounds integers this large. check_payload compares all their bits. */
static void expect_number(json_t *wanted, bool present, uint64_t got) {
    assert_int_equal(wanted != NULL, present);
    if (json_is_string(wanted)) { /* a digest */
        const char *digits = json_string_value(wanted);
        assert_int_equal(got, strtoull(digits + strlen(digits) - 16, NULL, 16));
    } else if (wanted) {
        double value = json_number_value(wanted);
        assert_true(value == (value < 0 ? (double)(int64_t)got : (double)got));
    }
}

static void expect_text(json_t *wanted, kvr_text got) {
    assert_true(kvr_text_equal(kvr_text_of(json_string_value(wanted)), got));
}

static void expect_tokens(json_t *json, const kvr_event *event) {
    json_t *tokens = field(json, "token_ids", 3);
    assert_int_equal(event->token_count, json_array_size(tokens));
    for (uint32_t i = 0; i < event->token_count; i++) {
        json_t *token = json_array_get(tokens, i);
        expect_number(event->paired ? json_array_get(token, 0) : token, true,
                      event->wide_tokens ? event->wide_tokens[i] : event->tokens[i]);
    }
    json_t *lookahead = field(json, "lookahead_token_ids", SIZE_MAX);
    assert_int_equal(event->lookahead != NULL, lookahead || event->paired);
    for (uint32_t i = 0; event->lookahead && i < event->hash_count; i++) {
        json_t *share = lookahead ? json_array_get(lookahead, i)
                                  : json_array_get(tokens, (i + 1) * event->block_size - 1);
        expect_number(json_array_get(share, json_array_size(share) - 1), true,
                      event->lookahead[event->lookahead_ends[i] - 1]);
    }
}

/* Which extra keys are a salt, and which a medium other than text, only the caption says. */
static void expect_store(json_t *json, const kvr_event *event, const char *caption) {
    expect_number(field(json, "parent_block_hash", 2), event->has_parent, event->parent);
    expect_tokens(json, event);
    expect_number(field(json, "block_size", 4), true, event->block_size);
    expect_number(field(json, "lora_id", 5), event->has_lora_id, (uint64_t)event->lora_id);
    expect_text(field(json, "lora_name", 7), event->lora_name);
    expect_text(field(json, "kv_cache_spec_kind", 10), event->kind);
    expect_number(field(json, "kv_cache_spec_sliding_window", 11), event->sliding_window > 0,
                  event->sliding_window);
    expect_text(field(json, "session_id", SIZE_MAX), event->session_id);
    json_t *salt = field(json, "cache_salt", SIZE_MAX);
    if (!salt && strstr(caption, "salt")) {
        json_t *keys = json_array_get(field(json, "extra_keys", 8), 0);
        salt = json_array_get(keys, json_array_size(keys) - 1);
    }
    expect_text(salt, event->cache_salt);
    bool is_media = strcasestr(caption, "image") || strstr(caption, "embeddings");
    assert_int_equal(event->opaque_count > 0, is_media && !strstr(caption, "vocabulary"));
}

static void expect_event(json_t *json, const kvr_event *event, const char *caption) {
    static const char *const TAGS[] = {"BlockStored", "BlockRemoved", "AllBlocksCleared", ""};
    bool is_store = event->type == KVR_EVENT_STORED;
    assert_null(event->fault);
    assert_string_equal(json_string_value(field(json, "type", 0)), TAGS[event->type]);
    json_t *hashes = field(json, "block_hashes", 1);
    assert_int_equal(event->hash_count, json_array_size(hashes));
    for (uint32_t i = 0; i < event->hash_count; i++) {
        expect_number(json_array_get(hashes, i), true, event->hashes[i]);
    }
    expect_text(field(json, "medium", is_store ? 6 : 2), event->medium);
    expect_number(field(json, "group_idx", is_store ? 9 : 3), event->has_group, event->group_idx);
    expect_text(field(json, "locality", SIZE_MAX), event->locality);
    expect_text(field(json, "ownership", SIZE_MAX), event->ownership);
    if (is_store) {
        expect_store(json, event, caption);
    }
}

static void expect_sample(kvr_decoder *decoder, json_t *sample) {
    json_t *decoded = json_object_get(sample, "decoded");
    json_t *events = json_array_get(decoded, 1);
    kvr_buf payload = {0};
    kvr_batch batch;
    unhex(&payload, json_string_value(json_object_get(sample, "payload_hex")));
    assert_null(check_payload(kvr_buf_text(&payload)));
    assert_int_equal(kvr_decoder_decode(decoder, payload.data, payload.size, &batch, NULL), KVR_OK);
    assert_true(batch.timestamp_s == json_number_value(json_array_get(decoded, 0)));
    expect_number(field(decoded, "", 2), batch.has_rank, batch.dp_rank);
    assert_int_equal(batch.event_count, json_array_size(events));
    for (uint32_t i = 0; i < batch.event_count; i++) {
        expect_event(json_array_get(events, i), &batch.events[i],
                     json_string_value(json_object_get(sample, "about")));
    }
    kvr_buf_free(&payload);
}

TEST(decodes_every_field_of_every_releases_samples) {
    FILE *samples = fopen(KVR_SOURCE_DIR "/../shared/recordings/wire-samples.jsonl", "r");
    if (!samples) {
        SKIP_WITHOUT("../shared");
        return;
    }
    kvr_decoder *decoder = kvr_decoder_new();
    size_t count = 0;
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, samples) > 0; count++) {
        json_t *sample = json_loads(line, JSON_DECODE_INT_AS_REAL, NULL);
        assert_non_null(sample);
        expect_sample(decoder, sample);
        json_decref(sample);
    }
    free(line);
    kvr_decoder_free(decoder);
    fclose(samples);
    assert_true(count > 0);
    print_message("%zu samples\n", count);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decodes_every_field_of_every_releases_samples),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
