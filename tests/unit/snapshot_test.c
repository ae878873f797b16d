#include "core/base/text.h"
#include "ha/snapshot/snapshot.h"
#include "support/unit.h"

enum { CHECKSUM_BYTES = 8 };

static kvr_saved_rank sample_rank(void) {
    kvr_saved_rank rank = {
        .fingerprint = {UINT64_MAX, 3, kvr_text_of("m"), kvr_text_of("tcp://a:1"),
                        kvr_text_of("kv"),
                        .options = {.lookahead = true, .offload_chunk_tokens = 64}},
        .followed = true,
        .saved_unix_ms = 1234567890123,
        .position = {.next_seq = KVR_POSITION_DIGESTS + 1, .digest_count = 3},
        .cache = kvr_text_of("the cache")};
    rank.position.digests[0] = 30;
    rank.position.digests[KVR_POSITION_DIGESTS - 1] = 20;
    rank.position.digests[KVR_POSITION_DIGESTS - 2] = 10;
    return rank;
}

static void seal(kvr_buf *bytes) {
    kvr_snapshot_put_checksum(bytes, kvr_hash(bytes->data, bytes->size, 0));
}

static kvr_buf sample_with(kvr_saved_rank rank) {
    kvr_buf bytes = {0};
    kvr_snapshot_put_header(&bytes);
    kvr_snapshot_put_registration(&bytes, &(kvr_saved_registration){true, kvr_text_of("{}")});
    kvr_snapshot_put_rank(&bytes, &rank);
    kvr_snapshot_put_cache_size(&bytes, rank.cache.size);
    kvr_buf_add(&bytes, rank.cache.data, rank.cache.size);
    seal(&bytes);
    return bytes;
}

static kvr_buf sample(void) {
    return sample_with(sample_rank());
}

static void assert_refused(kvr_text bytes, const char *words) {
    kvr_snapshot snapshot;
    kvr_error error;
    assert_int_equal(kvr_snapshot_read(&snapshot, bytes, &error), KVR_EINVAL);
    assert_non_null(strstr(error.message, words));
    assert_int_equal(snapshot.registrations.count + snapshot.ranks.count, 0);
}

TEST(it_reads_what_it_wrote) {
    kvr_buf bytes = sample();
    kvr_saved_rank rank = sample_rank();
    kvr_snapshot snapshot;
    assert_int_equal(kvr_snapshot_read(&snapshot, kvr_buf_text(&bytes), NULL), KVR_OK);
    assert_int_equal(snapshot.registrations.count, 1);
    assert_true(snapshot.registrations.items[0].declared);
    assert_true(kvr_text_is(snapshot.registrations.items[0].json, "{}"));
    assert_int_equal(snapshot.ranks.count, 1);
    const kvr_saved_rank *read = &snapshot.ranks.items[0];
    assert_true(kvr_rank_fingerprint_equal(&read->fingerprint, &rank.fingerprint));
    assert_true(read->followed);
    assert_int_equal(read->saved_unix_ms, rank.saved_unix_ms);
    assert_int_equal(read->position.next_seq, rank.position.next_seq);
    assert_int_equal(read->position.digest_count, 3);
    assert_memory_equal(read->position.digests, rank.position.digests,
                        sizeof rank.position.digests);
    assert_true(kvr_text_equal(read->cache, rank.cache));
    kvr_snapshot_free(&snapshot);
    kvr_buf_free(&bytes);
}

TEST(every_cut_and_every_flipped_bit_is_noticed) {
    kvr_buf bytes = sample();
    unsigned char *raw = (unsigned char *)bytes.data;
    for (size_t at = 0; at < bytes.size; at++) {
        assert_refused((kvr_text){bytes.data, at}, "is damaged");
        for (unsigned bit = 1; bit < 256; bit *= 2) {
            raw[at] ^= (unsigned char)bit;
            assert_refused(kvr_buf_text(&bytes), at / 4 == 2 ? "format version" : "is damaged");
            raw[at] ^= (unsigned char)bit;
        }
    }
    kvr_buf_free(&bytes);
}

TEST(a_right_checksum_does_not_excuse_a_bad_record) {
    kvr_buf bytes = sample();
    bytes.size -= CHECKSUM_BYTES + 1;
    seal(&bytes);
    assert_refused(kvr_buf_text(&bytes), "record 2 is malformed");

    kvr_saved_rank rank = sample_rank();
    rank.position.next_seq = rank.position.digest_count - 1;
    kvr_buf_free(&bytes);
    bytes = sample_with(rank);
    assert_refused(kvr_buf_text(&bytes), "record 2 is malformed");
    kvr_buf_free(&bytes);
}

TEST(the_number_of_records_is_limited) {
    kvr_buf bytes = {0};
    kvr_snapshot_put_header(&bytes);
    for (int i = 0; i <= KVR_MAX_SNAPSHOT_RECORDS; i++) {
        kvr_snapshot_put_registration(&bytes, &(kvr_saved_registration){0});
    }
    seal(&bytes);
    assert_refused(kvr_buf_text(&bytes), "over 65536 records");
    kvr_buf_free(&bytes);
}

static const kvr_overlap *query(kvr_router *router, const char *lora_name, const char *cache_salt,
                                uint32_t expected_count) {
    uint32_t tokens[32];
    for (uint32_t i = 0; i < KVR_COUNT(tokens); i++) {
        tokens[i] = i + 1;
    }
    kvr_request request = {.model = kvr_text_of("m"),
                           .prompt = {.tokens = tokens,
                                      .token_count = KVR_COUNT(tokens),
                                      .lora_name = kvr_text_of(lora_name),
                                      .cache_salt = kvr_text_of(cache_salt)}};
    const kvr_overlap *overlaps;
    uint32_t count;
    assert_int_equal(kvr_router_query(router, &request, &overlaps, &count), KVR_OK);
    assert_int_equal(count, expected_count);
    return overlaps;
}

/* Never regenerate the file. Its blocks have 4 tokens, counted from 1. Rank 0 has three on the GPU,
 * five in host memory, two under an adapter and a salt, and an orphan. The same stream fed rank 1,
 * a hybrid, with four in its full-attention group and two in its window group. */
TEST(a_version_1_file_still_gives_its_hits) {
    kvr_buf bytes = {0};
    kvr_snapshot snapshot;
    kvr_worker *worker;
    kvr_router *router = kvr_router_new(NULL);
    const char *path = KVR_SOURCE_DIR "/tests/release/0.1.0/version-1.snapshot";
    assert_int_equal(kvr_buf_read_file(&bytes, path, KVR_MAX_SNAPSHOT_BYTES, NULL), KVR_OK);
    assert_int_equal(kvr_snapshot_read(&snapshot, kvr_buf_text(&bytes), NULL), KVR_OK);
    const kvr_saved_rank *rank = &snapshot.ranks.items[0];
    assert_int_equal(rank->position.digests[1], 22);
    kvr_worker_config config = {.instance_id = 7, .model = rank->fingerprint.model};
    assert_int_equal(kvr_router_add_worker(router, &config, &worker, NULL), KVR_OK);
    assert_int_equal(kvr_worker_restore(worker, rank->cache.data, rank->cache.size, 0, NULL),
                     KVR_OK);

    const kvr_overlap *plain = query(router, NULL, NULL, 2);
    assert_int_equal(plain[0].tokens[KVR_TIER_GPU], 12);
    assert_int_equal(plain[0].tokens[KVR_TIER_CPU], 20);
    assert_int_equal(plain[1].tokens[KVR_TIER_GPU], 8);
    assert_int_equal(query(router, "adapter", "tenant", 1)->tokens[KVR_TIER_GPU], 8);
    query(router, "adapter", NULL, 0);
    kvr_router_free(router);
    kvr_snapshot_free(&snapshot);
    kvr_buf_free(&bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_reads_what_it_wrote),
        cmocka_unit_test(every_cut_and_every_flipped_bit_is_noticed),
        cmocka_unit_test(a_right_checksum_does_not_excuse_a_bad_record),
        cmocka_unit_test(the_number_of_records_is_limited),
        cmocka_unit_test(a_version_1_file_still_gives_its_hits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
