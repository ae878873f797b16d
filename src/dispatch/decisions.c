#include "dispatch/decisions.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "dispatch/access_log.h"
#include "dispatch/metrics.h"
#include "fleet/fleet.h"

enum { DEFAULT_COUNT = 1024, CANDIDATES_EACH = 32 };

/* Every try's candidates, end to end, in a ring. A position counts all that were ever written. */
typedef struct {
    kvr_candidate *items;
    size_t capacity;
    uint64_t oldest;
    uint64_t next;
} candidate_ring;

/* A search reads these, and so touches no record that does not match. */
typedef struct {
    uint64_t id;
    uint64_t client_hash;
    kvr_record *record;
} entry;

struct kvr_decisions {
    kvr_record_outputs outputs;
    uint64_t next_id;
    kvr_list open;
    kvr_record *spare; /* the last that was dropped, so that a full log seldom allocates */
    candidate_ring candidates;
    kvr_buf line; /* scratch */
    uint64_t ended_count;
    size_t capacity;
    entry ended[];
};

kvr_decisions *kvr_decisions_new(uint64_t first_id, size_t count) {
    count = count > 0 ? count : DEFAULT_COUNT;
    kvr_decisions *log = calloc(1, sizeof *log + count * sizeof *log->ended);
    if (log) {
        log->next_id = first_id;
        log->capacity = count;
    }
    return log;
}

static void free_record(kvr_record *record) {
    if (record) {
        free(record->tries.items);
        kvr_buf_free(&record->storage);
        kvr_buf_free(&record->trace_line);
        free(record);
    }
}

static size_t kept_count(const kvr_decisions *log) {
    return (size_t)KVR_MIN(log->ended_count, log->capacity);
}

void kvr_decisions_free(kvr_decisions *log) {
    if (!log) {
        return;
    }
    for (kvr_link *link = log->open.first, *next; link; link = next) {
        next = link->next;
        free_record(KVR_OWNER(link, kvr_record, link));
    }
    for (size_t i = 0; i < kept_count(log); i++) {
        free_record(log->ended[i].record);
    }
    free_record(log->spare);
    free(log->candidates.items);
    kvr_buf_free(&log->line);
    free(log);
}

void kvr_decisions_set_outputs(kvr_decisions *log, kvr_record_outputs outputs) {
    log->outputs = outputs;
}

/* ---- Candidates ---- */

/* The ring grows with the fleet, so that a small one costs little memory. */
static void fit_ring(candidate_ring *ring, size_t record_count, size_t candidate_count) {
    size_t each = 2;
    while (each < KVR_MIN(candidate_count, (size_t)CANDIDATES_EACH)) {
        each *= 2;
    }
    size_t capacity = KVR_MAX(record_count * each, candidate_count);
    kvr_candidate *items = capacity > ring->capacity ? malloc(capacity * sizeof *items) : NULL;
    if (!items) {
        return;
    }
    for (uint64_t at = ring->oldest; ring->capacity > 0 && at < ring->next; at++) {
        items[at % capacity] = ring->items[at % ring->capacity];
    }
    free(ring->items);
    ring->items = items;
    ring->capacity = capacity;
}

/* Returns the position of the first. If memory ran out, they count as overwritten already. */
static uint64_t keep_candidates(kvr_decisions *log, const kvr_candidate *items, size_t count) {
    candidate_ring *ring = &log->candidates;
    uint64_t first = ring->next;
    fit_ring(ring, log->capacity, count);
    ring->next += count;
    if (count > ring->capacity) {
        ring->oldest = ring->next;
    } else if (count > 0) {
        size_t at = first % ring->capacity;
        size_t before_wrap = KVR_MIN(count, ring->capacity - at);
        memcpy(ring->items + at, items, before_wrap * sizeof *items);
        memcpy(ring->items, items + before_wrap, (count - before_wrap) * sizeof *items);
        ring->oldest = ring->next - KVR_MIN(ring->next - ring->oldest, ring->capacity);
    }
    return first;
}

const kvr_candidate *kvr_decisions_candidate(const kvr_decisions *log,
                                             const kvr_record_try *attempt, size_t index) {
    const candidate_ring *ring = &log->candidates;
    return index < attempt->candidate_count && attempt->first_candidate >= ring->oldest
               ? &ring->items[(attempt->first_candidate + index) % ring->capacity]
               : NULL;
}

/* ---- A record's life ---- */

/* Nearly every request has one try, so there is room for just that. */
static kvr_record *new_record(void) {
    kvr_record *record = calloc(1, sizeof *record);
    kvr_record_try *tries = malloc(sizeof *tries);
    if (!record || !tries) {
        free(record);
        free(tries);
        return NULL;
    }
    record->tries.items = tries;
    record->tries.capacity = 1;
    return record;
}

kvr_record *kvr_decisions_begin(kvr_decisions *log, const char *via, kvr_text client_id,
                                double now_s) {
    kvr_record *record = log->spare ? log->spare : new_record();
    if (!record) {
        return NULL;
    }
    log->spare = NULL;
    *record = (kvr_record){.ttft_s = NAN,
                           .input_tokens = NAN,
                           .delivered_tokens = NAN,
                           .output_tokens = NAN,
                           .id = log->next_id++,
                           .via = via,
                           .arrived_s = now_s,
                           .held_since_s = NAN,
                           .latency_s = NAN,
                           .tries = {record->tries.items, 0, record->tries.capacity},
                           .storage = {record->storage.data, 0, record->storage.capacity, false}};
    record->texts[KVR_RECORD_CLIENT_ID] = kvr_record_keep(record, client_id);
    kvr_list_append(&log->open, &record->link);
    return record;
}

static void leave_queue(kvr_record *record, double now_s) {
    if (!isnan(record->held_since_s)) {
        record->queue_s += now_s - record->held_since_s;
        record->held_since_s = NAN;
    }
}

static double best_tokens(const kvr_decision *decision) {
    double best = 0;
    for (uint32_t i = 0; i < decision->candidate_count; i++) {
        const kvr_candidate *candidate = &decision->candidates[i];
        best = KVR_MAX(best, candidate->cached_tokens + candidate->guessed_tokens);
    }
    return best;
}

static void note_worker(kvr_record *record, kvr_record_try *attempt, const kvr_candidate *chosen) {
    const kvr_fleet_rank *rank = chosen->worker ? kvr_worker_context(chosen->worker) : NULL;
    attempt->has_worker = true;
    attempt->chosen = *chosen;
    attempt->worker_name = rank ? kvr_record_keep(record, kvr_text_of(rank->instance->name)) : 0;
}

static void note_request(kvr_record *record, const kvr_request *request) {
    kvr_record_set(record, KVR_RECORD_BASE_MODEL, request->model);
    kvr_record_set(record, KVR_RECORD_ADAPTER, request->prompt.lora_name);
    if (record->texts[KVR_RECORD_MODEL] == 0) {
        record->texts[KVR_RECORD_MODEL] = record->texts[KVR_RECORD_BASE_MODEL];
    }
}

size_t kvr_decisions_add_try(kvr_decisions *log, kvr_record *record, const char *phase,
                             const kvr_request *request, const kvr_decision *decision,
                             double now_s) {
    size_t index = record->tries.count;
    leave_queue(record, now_s);
    note_request(record, request);
    record->prompt_tokens = decision->prompt_tokens;
    if (log->outputs.trace && index == 0 && decision->prompt_tokens > 0 &&
        !kvr_record_is_route(record)) {
        kvr_trace_begin(&log->outputs.trace_options, record, request);
    }
    if (!KVR_RESERVE(record->tries, index + 1)) {
        return SIZE_MAX;
    }
    kvr_record_try *attempt = &record->tries.items[record->tries.count++];
    *attempt = (kvr_record_try){
        .phase = phase,
        .started_s = now_s - record->arrived_s,
        .ended_s = NAN,
        .best_tokens = best_tokens(decision),
        .common_tokens = decision->common_tokens,
        .candidate_count = decision->candidate_count,
        .first_candidate = keep_candidates(log, decision->candidates, decision->candidate_count)};
    if (decision->policy_version) {
        memcpy(attempt->policy_version, decision->policy_version,
               strnlen(decision->policy_version, sizeof attempt->policy_version - 1));
    }
    if (decision->chosen) {
        note_worker(record, attempt, decision->chosen);
        record->texts[KVR_RECORD_REFUSAL] = 0;
    } else {
        kvr_record_set(record, KVR_RECORD_REFUSAL, kvr_text_of(decision->refusal));
        kvr_record_end_try(record, index, "refused", 0, now_s);
    }
    return index;
}

static uint64_t client_hash(kvr_text client_id) {
    return client_id.size > 0 ? kvr_text_hash(client_id, 0) : 0;
}

static kvr_text client_id_of(const kvr_record *record) {
    return kvr_text_of(kvr_record_get(record, KVR_RECORD_CLIENT_ID));
}

static void put_line(kvr_line_writer *writer, const kvr_buf *line) {
    if (!line->failed) {
        kvr_line_writer_put(writer, kvr_buf_text(line));
    }
}

static void write_outputs(kvr_decisions *log, kvr_record *record) {
    const kvr_record_outputs *outputs = &log->outputs;
    if (outputs->metrics) {
        kvr_request_metrics_add(outputs->metrics, record);
    }
    if (outputs->ended) {
        outputs->ended(outputs->context, record);
    }
    if (outputs->access_log) {
        kvr_buf_clear(&log->line);
        kvr_access_log_format(record, &log->line);
        put_line(outputs->access_log, &log->line);
    }
    if (outputs->trace && kvr_trace_end(record)) {
        put_line(outputs->trace, &record->trace_line);
    }
    kvr_buf_free(&record->trace_line);
}

void kvr_decisions_end(kvr_decisions *log, kvr_record *record, const char *result, double now_s) {
    leave_queue(record, now_s);
    record->result = result;
    record->latency_s = now_s - record->arrived_s;
    write_outputs(log, record);
    kvr_list_remove(&log->open, &record->link);
    entry *slot = &log->ended[log->ended_count++ % log->capacity];
    if (slot->record) {
        free_record(log->spare);
        log->spare = slot->record;
    }
    *slot = (entry){record->id, client_hash(client_id_of(record)), record};
}

/* ---- Finding ---- */

/* The one that ended last is 0 back. NULL past the oldest. */
static const entry *ended_at(const kvr_decisions *log, size_t back) {
    return back < kept_count(log) ? &log->ended[(log->ended_count - 1 - back) % log->capacity]
                                  : NULL;
}

kvr_record *kvr_decisions_find(kvr_decisions *log, uint64_t id) {
    for (kvr_link *link = log->open.last; link; link = link->previous) {
        if (KVR_OWNER(link, kvr_record, link)->id == id) {
            return KVR_OWNER(link, kvr_record, link);
        }
    }
    const entry *slot;
    for (size_t back = 0; (slot = ended_at(log, back)); back++) {
        if (slot->id == id) {
            return slot->record;
        }
    }
    return NULL;
}

kvr_record *kvr_decisions_find_client(kvr_decisions *log, kvr_text client_id) {
    client_id = kvr_text_truncate(client_id, KVR_RECORD_TEXT_BYTES);
    if (client_id.size == 0) {
        return NULL;
    }
    for (kvr_link *link = log->open.last; link; link = link->previous) {
        if (kvr_text_equal(client_id_of(KVR_OWNER(link, kvr_record, link)), client_id)) {
            return KVR_OWNER(link, kvr_record, link);
        }
    }
    uint64_t hash = client_hash(client_id);
    const entry *slot;
    for (size_t back = 0; (slot = ended_at(log, back)); back++) {
        if (slot->client_hash == hash && kvr_text_equal(client_id_of(slot->record), client_id)) {
            return slot->record;
        }
    }
    return NULL;
}

/* Merges the open records, by when they arrived, with the others, by when they ended. */
kvr_record *kvr_decisions_next(kvr_decisions *log, kvr_decisions_walk *walk) {
    kvr_link *link = walk->last_open ? walk->last_open->previous : log->open.last;
    kvr_record *open = link ? KVR_OWNER(link, kvr_record, link) : NULL;
    const entry *slot = ended_at(log, walk->ended_count);
    if (slot && (!open || slot->record->arrived_s + slot->record->latency_s >= open->arrived_s)) {
        walk->ended_count++;
        return slot->record;
    }
    walk->last_open = link ? link : walk->last_open;
    return open;
}

const kvr_list *kvr_decisions_open(const kvr_decisions *log) {
    return &log->open;
}
