/* Which inputs hold which GPU blocks, and so what is news to a consumer. */
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/table.h"
#include "core/base/tally.h"
#include "core/base/text.h"
#include "core/relay/output.h"

/* Over all inputs. Their removal must fit one message. */
enum { KVR_MAX_RELAY_BLOCKS = 1 << 23 };

/* In its table, `value` counts a block's copies and `extra` is its group's code. */
typedef struct {
    kvr_table blocks;
    uint64_t next_id;
    bool has_rank;
    uint32_t dp_rank; /* ranks are separate caches, so only inputs of one rank share blocks */
} stream;

struct kvr_relay {
    kvr_output output;
    kvr_tally refusals;
    double timestamp_s;
    uint64_t blocks; /* announced */
    uint64_t entries;
    uint64_t admitted;
    uint64_t dropped;
    uint32_t input_count;
    stream inputs[];
};

kvr_relay *kvr_relay_new(uint32_t input_count) {
    kvr_relay *relay = calloc(1, sizeof *relay + (size_t)input_count * sizeof(stream));
    if (relay) {
        relay->input_count = input_count;
    }
    return relay;
}

static void forget_all(kvr_relay *relay) {
    for (uint32_t i = 0; i < relay->input_count; i++) {
        kvr_table_free(&relay->inputs[i].blocks);
    }
    relay->blocks = relay->entries = 0;
}

void kvr_relay_free(kvr_relay *relay) {
    if (relay) {
        forget_all(relay);
        kvr_output_free(&relay->output);
        kvr_tally_free(&relay->refusals);
        free(relay);
    }
}

/* ---- Blocks -------------------------------------------------------------------------------- */

/* A key is a hash plus this, so the hash can be had back. An absent group is group 0. */
static uint64_t group_offset(uint32_t code) {
    return kvr_mix(code > 0 ? code - 1 : 0);
}

static bool held_elsewhere(const kvr_relay *relay, const stream *from, uint64_t key) {
    for (const stream *other = relay->inputs; other < relay->inputs + relay->input_count; other++) {
        if (other != from && other->dp_rank == from->dp_rank &&
            kvr_table_find(&other->blocks, key)) {
            return true;
        }
    }
    return false;
}

/* Returns true if this is the block's first copy on any input. */
static bool add_copy(kvr_relay *relay, stream *from, uint64_t hash, uint32_t code) {
    uint64_t key = hash + group_offset(code);
    size_t before = from->blocks.count;
    kvr_slot *slot = kvr_table_insert(&from->blocks, key, 1);
    if (!slot) {
        relay->output.failed = true;
        return false;
    }
    if (from->blocks.count == before) {
        slot->value += slot->value < UINT32_MAX;
        return false;
    }
    slot->extra = code;
    relay->entries++;
    bool is_first = !held_elsewhere(relay, from, key);
    relay->blocks += is_first;
    return is_first;
}

/* The input has lost its last copy. Returns true if no other has one. */
static bool release(kvr_relay *relay, const stream *from, uint64_t key) {
    bool was_last = !held_elsewhere(relay, from, key);
    relay->entries--;
    relay->blocks -= was_last;
    return was_last;
}

static void apply_store(kvr_relay *relay, stream *from, const kvr_event *event) {
    kvr_cutter cutter = kvr_cutter_of(event);
    uint32_t start = 0;
    for (uint32_t i = 0; i < event->hash_count; i++) {
        if (!add_copy(relay, from, event->hashes[i], kvr_group_code(event))) {
            if (start < i) {
                kvr_output_store(&relay->output, &cutter, start, i);
            }
            start = i + 1;
        }
    }
    /* One with no hashes still tells a consumer that its group exists. */
    if (start < event->hash_count || event->hash_count == 0) {
        kvr_output_store(&relay->output, &cutter, start, event->hash_count);
    }
}

static void apply_removal(kvr_relay *relay, stream *from, const kvr_event *event) {
    uint64_t *gone = kvr_output_take(&relay->output, event->hash_count, sizeof *gone);
    uint32_t code = kvr_group_code(event);
    uint32_t count = 0;
    for (uint32_t i = 0; gone && i < event->hash_count; i++) {
        uint64_t key = event->hashes[i] + group_offset(code);
        kvr_slot *slot = kvr_table_find(&from->blocks, key);
        if (slot && slot->value > 1) {
            slot->value--;
        } else if (slot) {
            kvr_table_remove(&from->blocks, slot);
            gone[count] = event->hashes[i];
            count += release(relay, from, key);
        }
    }
    kvr_output_removal(&relay->output, gone, count, code);
}

typedef struct {
    kvr_relay *relay;
    const stream *from;
    kvr_slot *gone;
    size_t count;
} emptying;

static bool collect(void *context, kvr_slot *slot) {
    emptying *sweep = context;
    if (release(sweep->relay, sweep->from, slot->key)) {
        sweep->gone[sweep->count++] = *slot;
    }
    return true;
}

static int by_group(const void *a, const void *b) {
    uint32_t first = ((const kvr_slot *)a)->extra;
    uint32_t second = ((const kvr_slot *)b)->extra;
    return (first > second) - (first < second);
}

static void empty_input(kvr_relay *relay, stream *from) {
    size_t held = from->blocks.count;
    emptying sweep = {relay, from, kvr_output_take(&relay->output, held, sizeof(kvr_slot)), 0};
    uint64_t *hashes = kvr_output_take(&relay->output, held, sizeof *hashes);
    if (!sweep.gone || !hashes || held == 0) {
        return;
    }
    for (uint64_t cursor = 0; kvr_table_sweep(&from->blocks, &cursor, collect, &sweep);) {
    }
    kvr_table_free(&from->blocks);
    qsort(sweep.gone, sweep.count, sizeof *sweep.gone, by_group);
    for (size_t i = 0, start = 0; i < sweep.count; i++) {
        uint32_t code = sweep.gone[i].extra;
        hashes[i] = sweep.gone[i].key - group_offset(code);
        if (i + 1 == sweep.count || sweep.gone[i + 1].extra != code) {
            kvr_output_removal(&relay->output, hashes + start, (uint32_t)(i + 1 - start), code);
            start = i + 1;
        }
    }
}

/* ---- Admission ----------------------------------------------------------------------------- */

static const char MALFORMED_REMOVAL[] = "malformed_removal";

/* Cutting a store relies on every hash having its tokens. */
static bool is_malformed(const kvr_event *event) {
    if (event->fault || (event->has_group && event->group_idx == UINT32_MAX)) {
        return true;
    }
    uint64_t needed = (uint64_t)event->hash_count * event->block_size;
    return event->type == KVR_EVENT_STORED &&
           ((event->token_count > 0 && event->token_count < needed) ||
            event->opaque_count > event->hash_count);
}

/* NULL, or the reason to drop it. */
static const char *screen(const kvr_relay *relay, const kvr_event *event, kvr_tier *tier) {
    static const char *const WRONG_TIER[] = {NULL, "host_tier", "disk_tier", "external_tier"};
    bool is_store = event->type == KVR_EVENT_STORED;
    if (!is_store && event->type != KVR_EVENT_REMOVED) {
        return event->type == KVR_EVENT_CLEARED ? NULL : "unknown_event";
    }
    if (!kvr_medium_tier(event->medium, tier)) {
        return "unknown_medium";
    }
    if (*tier != KVR_TIER_GPU) {
        return WRONG_TIER[*tier];
    }
    if (is_malformed(event)) {
        return is_store ? "malformed_store" : MALFORMED_REMOVAL;
    }
    if (event->locality.size > 0 && !kvr_text_is(event->locality, "LOCAL")) {
        return "non_local_locality";
    }
    if (event->ownership.size > 0) {
        return "foreign_ownership";
    }
    bool fits = !is_store || relay->entries + event->hash_count <= KVR_MAX_RELAY_BLOCKS;
    return fits ? NULL : "too_many_blocks";
}

static kvr_verdict apply_event(kvr_relay *relay, stream *from, const kvr_event *event,
                               bool is_own_rank) {
    kvr_verdict verdict = {0};
    verdict.reason = is_own_rank ? screen(relay, event, &verdict.tier) : "other_rank";
    if (verdict.reason) {
        relay->dropped++;
        (void)kvr_tally_add(&relay->refusals, verdict.reason);
        if (verdict.reason == MALFORMED_REMOVAL) { /* any block may have gone */
            empty_input(relay, from);
        }
        return verdict;
    }
    relay->admitted++;
    verdict.id = from->next_id++;
    if (event->type == KVR_EVENT_STORED) {
        apply_store(relay, from, event);
    } else if (event->type == KVR_EVENT_REMOVED) {
        apply_removal(relay, from, event);
    } else {
        empty_input(relay, from);
    }
    return verdict;
}

/* Without memory the news is incomplete, and only starting over keeps the consumer right. */
static kvr_status finish(kvr_relay *relay, const stream *from, kvr_batch *out) {
    static const kvr_event CLEAR = {.type = KVR_EVENT_CLEARED};
    *out = (kvr_batch){.timestamp_s = relay->timestamp_s,
                       .events = relay->output.events.items,
                       .event_count = (uint32_t)relay->output.events.count,
                       .dp_rank = from->dp_rank,
                       .has_rank = from->has_rank};
    if (!relay->output.failed) {
        return KVR_OK;
    }
    forget_all(relay);
    out->events = &CLEAR;
    out->event_count = 1;
    return KVR_ENOMEM;
}

kvr_status kvr_relay_apply(kvr_relay *relay, uint32_t input, const kvr_batch *batch,
                           kvr_verdict *verdicts, kvr_batch *out) {
    if (input >= relay->input_count) {
        *out = (kvr_batch){0};
        return KVR_EINVAL;
    }
    stream *from = &relay->inputs[input];
    if (batch->has_rank && from->blocks.count == 0) {
        from->has_rank = true;
        from->dp_rank = batch->dp_rank;
    }
    bool is_own_rank = !batch->has_rank || batch->dp_rank == from->dp_rank;
    relay->timestamp_s = batch->timestamp_s;
    kvr_output_reset(&relay->output);
    for (uint32_t i = 0; i < batch->event_count; i++) {
        kvr_verdict verdict = apply_event(relay, from, &batch->events[i], is_own_rank);
        if (verdicts) {
            verdicts[i] = verdict;
        }
    }
    return finish(relay, from, out);
}

kvr_status kvr_relay_empty(kvr_relay *relay, uint32_t input, kvr_batch *out) {
    if (input >= relay->input_count) {
        *out = (kvr_batch){0};
        return KVR_EINVAL;
    }
    kvr_output_reset(&relay->output);
    empty_input(relay, &relay->inputs[input]);
    return finish(relay, &relay->inputs[input], out);
}

void kvr_relay_get_stats(const kvr_relay *relay, kvr_relay_stats *stats) {
    *stats = (kvr_relay_stats){.blocks = relay->blocks,
                               .events_admitted = relay->admitted,
                               .events_dropped = relay->dropped,
                               .refusals = relay->refusals.items,
                               .refusal_count = (uint32_t)relay->refusals.count};
}
