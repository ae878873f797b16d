#include "ha/snapshot/snapshot.h"

#include <stdlib.h>

#include "core/base/binary.h"
#include "core/base/status.h"
#include "core/base/text.h"

static const char MAGIC[] = "KVRSTATE";

enum { MAGIC_BYTES = sizeof MAGIC - 1, HEADER_BYTES = MAGIC_BYTES + 4, CHECKSUM_BYTES = 8 };
enum { RECORD_REGISTRATION = 1, RECORD_RANK = 2 };
enum { COPIES_AS_SET = 1, CLEAR_GPU_ONLY = 2, LOOKAHEAD = 4, FOLLOWED = 8 };

static const kvr_rank_fingerprint LEARNED = {.instance_id = UINT64_MAX, .dp_rank = UINT32_MAX};

static uint32_t option_bits(const kvr_rank_options *options) {
    return (options->copies_as_set ? COPIES_AS_SET : 0U) |
           (options->clear_gpu_only ? CLEAR_GPU_ONLY : 0U) | (options->lookahead ? LOOKAHEAD : 0U);
}

bool kvr_rank_fingerprint_equal(const kvr_rank_fingerprint *a, const kvr_rank_fingerprint *b) {
    return a->instance_id == b->instance_id && a->dp_rank == b->dp_rank &&
           kvr_text_equal(a->model, b->model) && kvr_text_equal(a->endpoint, b->endpoint) &&
           kvr_text_equal(a->topic, b->topic) &&
           option_bits(&a->options) == option_bits(&b->options) &&
           a->options.offload_chunk_tokens == b->options.offload_chunk_tokens;
}

/* ---- Writing ------------------------------------------------------------------------------ */

void kvr_snapshot_put_header(kvr_buf *out) {
    kvr_buf_add(out, MAGIC, MAGIC_BYTES);
    kvr_put_uint(out, KVR_SNAPSHOT_VERSION, 4);
}

void kvr_snapshot_put_registration(kvr_buf *out, const kvr_saved_registration *saved) {
    kvr_put_uint(out, RECORD_REGISTRATION, 1);
    kvr_put_uint(out, saved->declared, 1);
    kvr_put_uint(out, saved->json.size, 8);
    kvr_buf_add(out, saved->json.data, saved->json.size);
}

static void put_position(kvr_buf *out, const kvr_position *position) {
    kvr_put_uint(out, position->next_seq, 8);
    kvr_put_uint(out, position->digest_count, 4);
    for (uint32_t back = 1; back <= position->digest_count; back++) {
        kvr_put_uint(out, position->digests[(position->next_seq - back) % KVR_POSITION_DIGESTS], 4);
    }
}

void kvr_snapshot_put_rank(kvr_buf *out, const kvr_saved_rank *saved) {
    const kvr_rank_fingerprint *fingerprint = &saved->fingerprint;
    kvr_put_uint(out, RECORD_RANK, 1);
    kvr_put_uint(out, fingerprint->instance_id, 8);
    kvr_put_uint(out, fingerprint->dp_rank, 4);
    kvr_put_text(out, fingerprint->model);
    kvr_put_text(out, fingerprint->endpoint);
    kvr_put_text(out, fingerprint->topic);
    kvr_put_uint(out, option_bits(&fingerprint->options) | (saved->followed ? FOLLOWED : 0U), 1);
    kvr_put_uint(out, fingerprint->options.offload_chunk_tokens, 4);
    kvr_put_uint(out, saved->saved_unix_ms, 8);
    put_position(out, &saved->position);
}

void kvr_snapshot_put_learned(kvr_buf *out) {
    kvr_snapshot_put_rank(out, &(kvr_saved_rank){.fingerprint = LEARNED});
}

void kvr_snapshot_put_cache_size(kvr_buf *out, size_t size) {
    kvr_put_uint(out, size, 8);
}

void kvr_snapshot_put_checksum(kvr_buf *out, uint64_t checksum) {
    kvr_put_uint(out, checksum, CHECKSUM_BYTES);
}

/* ---- Reading ------------------------------------------------------------------------------ */

static void take_position(kvr_reader *in, kvr_position *position) {
    position->next_seq = kvr_read_uint(in, 8);
    position->digest_count = kvr_read_u32(in, 4);
    if (position->digest_count > KVR_MIN(position->next_seq, (uint64_t)KVR_POSITION_DIGESTS)) {
        in->failed = true;
        return;
    }
    for (uint32_t back = 1; back <= position->digest_count; back++) {
        position->digests[(position->next_seq - back) % KVR_POSITION_DIGESTS] = kvr_read_u32(in, 4);
    }
}

static void take_rank(kvr_reader *in, kvr_saved_rank *saved) {
    kvr_rank_fingerprint *fingerprint = &saved->fingerprint;
    fingerprint->instance_id = kvr_read_uint(in, 8);
    fingerprint->dp_rank = kvr_read_u32(in, 4);
    fingerprint->model = kvr_read_text(in);
    fingerprint->endpoint = kvr_read_text(in);
    fingerprint->topic = kvr_read_text(in);
    uint64_t bits = kvr_read_uint(in, 1);
    fingerprint->options.copies_as_set = bits & COPIES_AS_SET;
    fingerprint->options.clear_gpu_only = bits & CLEAR_GPU_ONLY;
    fingerprint->options.lookahead = bits & LOOKAHEAD;
    saved->followed = bits & FOLLOWED;
    fingerprint->options.offload_chunk_tokens = kvr_read_u32(in, 4);
    saved->saved_unix_ms = kvr_read_uint(in, 8);
    take_position(in, &saved->position);
    saved->cache = kvr_read_bytes(in, kvr_read_uint(in, 8));
}

/* False if memory ran out. */
static bool take_record(kvr_reader *in, kvr_snapshot *snapshot) {
    uint64_t type = kvr_read_uint(in, 1);
    if (type == RECORD_REGISTRATION) {
        kvr_saved_registration saved = {.declared = kvr_read_uint(in, 1) != 0};
        saved.json = kvr_read_bytes(in, kvr_read_uint(in, 8));
        return KVR_PUSH(snapshot->registrations, saved);
    }
    if (type == RECORD_RANK) {
        kvr_saved_rank saved = {0};
        take_rank(in, &saved);
        if (kvr_rank_fingerprint_equal(&saved.fingerprint, &LEARNED)) {
            snapshot->learned = saved.cache;
            return true;
        }
        return KVR_PUSH(snapshot->ranks, saved);
    }
    in->failed = true;
    return true;
}

static kvr_status read_records(kvr_snapshot *snapshot, kvr_text records, kvr_error *error) {
    kvr_reader in = {.rest = records};
    for (size_t count = 1; in.rest.size > 0; count++) {
        if (count > KVR_MAX_SNAPSHOT_RECORDS) {
            return kvr_fail(error, KVR_EINVAL, "has over %d records", KVR_MAX_SNAPSHOT_RECORDS);
        }
        if (!take_record(&in, snapshot)) {
            return kvr_fail(error, KVR_ENOMEM, "does not fit in memory");
        }
        if (in.failed) {
            return kvr_fail(error, KVR_EINVAL, "is damaged: record %zu is malformed", count);
        }
    }
    return KVR_OK;
}

/* The version comes before the checksum, which a later one may compute in another way. */
static kvr_status unwrap(kvr_text bytes, kvr_text *records, kvr_error *error) {
    if (bytes.size < HEADER_BYTES + CHECKSUM_BYTES) {
        return kvr_fail(error, KVR_EINVAL, "is damaged: it has only %zu bytes", bytes.size);
    }
    kvr_reader in = {.rest = bytes};
    if (!kvr_text_is(kvr_read_bytes(&in, MAGIC_BYTES), MAGIC)) {
        return kvr_fail(error, KVR_EINVAL, "is damaged, or is not a kvroute snapshot");
    }
    uint32_t version = kvr_read_u32(&in, 4);
    if (version != KVR_SNAPSHOT_VERSION) {
        return kvr_fail(error, KVR_EINVAL, "has format version %u, and kvroute %s reads version %d",
                        version, kvr_version(), KVR_SNAPSHOT_VERSION);
    }
    *records = kvr_read_bytes(&in, in.rest.size - CHECKSUM_BYTES);
    if (kvr_read_uint(&in, CHECKSUM_BYTES) !=
        kvr_hash(bytes.data, bytes.size - CHECKSUM_BYTES, 0)) {
        return kvr_fail(error, KVR_EINVAL, "is damaged: its checksum does not match");
    }
    return KVR_OK;
}

kvr_status kvr_snapshot_read(kvr_snapshot *snapshot, kvr_text bytes, kvr_error *error) {
    *snapshot = (kvr_snapshot){0};
    kvr_text records = {0};
    kvr_status status = unwrap(bytes, &records, error);
    if (status == KVR_OK) {
        status = read_records(snapshot, records, error);
    }
    if (status != KVR_OK) {
        kvr_snapshot_free(snapshot);
    }
    return status;
}

void kvr_snapshot_free(kvr_snapshot *snapshot) {
    free(snapshot->registrations.items);
    free(snapshot->ranks.items);
    *snapshot = (kvr_snapshot){0};
}
