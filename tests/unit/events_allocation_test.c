/* Fails each allocation in turn, from a message's bytes through the relay to its output's. */
#include "core/base/array.h"
#include "core/base/text.h"
#include "support/batch_text.h"
#include "support/failing_alloc.h"
#include "support/unit.h"

enum { LONG_BLOCKS = 1500, FIRST_LONG_HASH = 100 };

static kvr_decoder *decoder;
static kvr_buf payload;

static void decode_false_count(void) {
    kvr_batch batch;
    assert_int_equal(kvr_decoder_decode(decoder, payload.data, payload.size, &batch, NULL),
                     KVR_EINVAL);
}

TEST(a_count_that_the_message_cannot_hold_allocates_nothing) {
    static const char *const MESSAGES[] = {
        "ddffffffff", "dfffffffff", "dbffffffff",     "c6ffffffff",
        "c9ffffffff", "dd01000000", "9201dd000fffff", "dd10000000dd10000000dd10000000"};
    for (size_t i = 0; i < KVR_COUNT(MESSAGES); i++) {
        decoder = kvr_decoder_new();
        unhex(&payload, MESSAGES[i]);
        assert_int_equal(fail_each_allocation(decode_false_count), 1);
        kvr_buf_free(&payload);
        kvr_decoder_free(decoder);
    }
}

static kvr_buf messages[4];
static kvr_buf wanted[KVR_COUNT(messages)]; /* what each gives when nothing fails */

/* Lists this long make the arenas grow at each kind of list. */
static void pack_long_store(kvr_buf *out, const char *token, const char *field, const char *entry) {
    const char *parts[][2] = {{"token_ids", token}, {field, entry}};
    kvr_buf json = {0};
    kvr_buf_puts(&json, "[1.5,[{'type':'BlockStored','block_size':1,'block_hashes':[");
    for (int i = 0; i < LONG_BLOCKS; i++) {
        kvr_buf_printf(&json, "%s%d", i > 0 ? "," : "", i == 9 ? 1 : FIRST_LONG_HASH + i);
    }
    kvr_buf_puts(&json, "],'parent_block_hash':null");
    for (size_t part = 0; part < KVR_COUNT(parts); part++) {
        kvr_buf_printf(&json, ",'%s':[", parts[part][0]);
        for (int i = 0; i < LONG_BLOCKS; i++) {
            kvr_buf_printf(&json, "%s%s", i > 0 ? "," : "", parts[part][1]);
        }
        kvr_buf_puts(&json, "]");
    }
    kvr_buf_puts(&json, "}],0]");
    pack_json(out, kvr_buf_string(&json));
    kvr_buf_free(&json);
}

/* Keeps a consumer's count of blocks. */
static void consume(const kvr_batch *out, uint64_t *blocks) {
    for (uint32_t i = 0; i < out->event_count; i++) {
        const kvr_event *event = &out->events[i];
        *blocks = event->type == KVR_EVENT_STORED    ? *blocks + event->hash_count
                  : event->type == KVR_EVENT_REMOVED ? *blocks - event->hash_count
                                                     : 0;
    }
}

static void encode(kvr_encoder *encoder, const kvr_batch *out, kvr_buf *expected) {
    kvr_text written;
    kvr_status status = kvr_encoder_encode(encoder, out, &written);
    if (status != KVR_OK) {
        assert_true(status == KVR_ENOMEM && allocation_failed() && !written.data);
    } else if (expected->size == 0) {
        kvr_buf_add(expected, written.data, written.size);
    } else if (!kvr_text_equal(written, kvr_buf_text(expected))) {
        assert_true(allocation_failed());
    }
}

/* Whatever fails, the consumer is left with the blocks that the relay will go on to remove. */
static void relay_messages(void) {
    kvr_encoder *encoder = kvr_encoder_new(KVR_ENCODING_MAP);
    kvr_relay *relay = kvr_relay_new(2);
    decoder = kvr_decoder_new();
    uint64_t consumed = 0;
    for (uint32_t i = 0; encoder && relay && decoder && i < KVR_COUNT(messages); i++) {
        kvr_batch batch;
        kvr_batch out;
        kvr_status status =
            kvr_decoder_decode(decoder, messages[i].data, messages[i].size, &batch, NULL);
        assert_true(status == KVR_OK || (status == KVR_ENOMEM && batch.event_count == 0));
        for (uint32_t event = 0; event < batch.event_count; event++) {
            assert_null(batch.events[event].fault);
        }
        status = status == KVR_OK ? kvr_relay_apply(relay, i % 2, &batch, NULL, &out)
                                  : kvr_relay_empty(relay, i % 2, &out);
        assert_true(status == KVR_OK || out.events[0].type == KVR_EVENT_CLEARED);
        consume(&out, &consumed);
        kvr_relay_stats stats;
        kvr_relay_get_stats(relay, &stats);
        assert_int_equal(consumed, stats.blocks);
        encode(encoder, &out, &wanted[i]);
    }
    kvr_relay_free(relay);
    kvr_encoder_free(encoder);
    kvr_decoder_free(decoder);
}

TEST(no_failed_allocation_strands_a_block_in_the_relays_consumer) {
    pack_json(&messages[0], "[1.5,[['BlockStored',[1,2],null,[5,6],1],['BlockRemoved',[1],'FS']]]");
    pack_long_store(&messages[1], "5000000000", "lookahead_token_ids", "[7]");
    pack_long_store(&messages[2], "[5,6]", "extra_keys", "[['image',0]]");
    pack_json(&messages[3], "[1.5,[['AllBlocksCleared'],['BlockRemoved',[1,2]]]]");
    relay_messages();
    assert_true(fail_each_allocation(relay_messages) > 20);
    for (size_t i = 0; i < KVR_COUNT(messages); i++) {
        kvr_buf_free(&messages[i]);
        kvr_buf_free(&wanted[i]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_count_that_the_message_cannot_hold_allocates_nothing),
        cmocka_unit_test(no_failed_allocation_strands_a_block_in_the_relays_consumer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
