#include "fleet/decisions.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/text.h"

enum { DEFAULT_COUNT = 1024, CANDIDATES_EACH = 32 };

struct kvr_decisions {
    uint64_t first_id;
    uint64_t oldest; /* these three count from `first_id` */
    uint64_t oldest_whole;
    uint64_t next;
    size_t candidate_count; /* of the whole ones */
    size_t capacity;
    kvr_record records[];
};

kvr_decisions *kvr_decisions_new(uint64_t first_id, size_t count) {
    count = count > 0 ? count : DEFAULT_COUNT;
    kvr_decisions *log = calloc(1, sizeof *log + count * sizeof *log->records);
    if (log) {
        log->first_id = first_id;
        log->capacity = count;
    }
    return log;
}

static kvr_record *record_at(kvr_decisions *log, uint64_t number) {
    return &log->records[number % log->capacity];
}

void kvr_decisions_free(kvr_decisions *log) {
    for (; log && log->oldest < log->next; log->oldest++) {
        free(record_at(log, log->oldest)->candidates.items);
    }
    free(log);
}

/* `fresh` inherits the array if it can use it, so that a full log seldom allocates. One left by a
 * far larger fleet would hold memory that the count does not show. */
static void bequeath(kvr_record *old, kvr_record *fresh) {
    size_t room = old->candidates.capacity;
    size_t wanted = fresh->candidate_count;
    if (fresh->candidates.items || room < wanted || room > 4 * wanted + 16) {
        free(old->candidates.items);
    } else {
        fresh->candidates.items = old->candidates.items;
        fresh->candidates.capacity = room;
    }
}

static void keep_only_chosen(kvr_record *old, kvr_record *fresh) {
    kvr_candidate *chosen = old->chosen < old->candidates.count ? malloc(sizeof *chosen) : NULL;
    if (chosen) {
        *chosen = old->candidates.items[old->chosen];
    }
    bequeath(old, fresh);
    old->candidates.items = chosen;
    old->candidates.count = old->candidates.capacity = chosen != NULL;
    old->chosen = 0;
}

static kvr_record *make_room(kvr_decisions *log, uint32_t candidate_count) {
    kvr_record fresh = {.id = log->first_id + log->next,
                        .candidate_count = candidate_count,
                        .delivered_tokens = NAN,
                        .ttft_s = NAN};
    if (log->next - log->oldest == log->capacity) {
        kvr_record *old = record_at(log, log->oldest);
        if (log->oldest++ == log->oldest_whole) {
            log->oldest_whole++;
            log->candidate_count -= old->candidates.count;
        }
        bequeath(old, &fresh);
    }
    while (log->oldest_whole < log->next &&
           log->candidate_count + candidate_count > log->capacity * CANDIDATES_EACH) {
        kvr_record *old = record_at(log, log->oldest_whole++);
        log->candidate_count -= old->candidates.count;
        keep_only_chosen(old, &fresh);
    }
    kvr_record *record = record_at(log, log->next++);
    *record = fresh;
    return record;
}

/* `to` is zeroed. The cut never falls inside a character. */
static void copy_name(char *to, size_t room, kvr_text name) {
    size_t size = KVR_MIN(name.size, room - 1);
    while (size > 0 && size < name.size && (name.data[size] & 0xc0) == 0x80) {
        size--;
    }
    if (size > 0) {
        memcpy(to, name.data, size);
    }
}

kvr_record *kvr_decisions_add(kvr_decisions *log, const char *via, double now_s,
                              const kvr_request *request, const kvr_decision *decision) {
    uint32_t count = decision->candidate_count;
    kvr_record *record = make_room(log, count);
    record->time_s = now_s;
    record->via = via;
    record->prompt_tokens = decision->prompt_tokens;
    record->common_tokens = decision->common_tokens;
    record->chosen =
        decision->chosen ? (uint32_t)(decision->chosen - decision->candidates) : UINT32_MAX;
    copy_name(record->model, sizeof record->model, request->model);
    copy_name(record->lora_name, sizeof record->lora_name, request->prompt.lora_name);
    copy_name(record->policy_version, sizeof record->policy_version,
              kvr_text_of(decision->policy_version));
    copy_name(record->refusal, sizeof record->refusal, kvr_text_of(decision->refusal));
    if (count > 0 && KVR_RESERVE(record->candidates, count)) {
        memcpy(record->candidates.items, decision->candidates, count * sizeof(kvr_candidate));
        record->candidates.count = count;
        log->candidate_count += count;
    }
    return record;
}

kvr_record *kvr_decisions_find(kvr_decisions *log, uint64_t id) {
    uint64_t number = id - log->first_id;
    return number >= log->oldest && number < log->next ? record_at(log, number) : NULL;
}

kvr_record *kvr_decisions_recent(kvr_decisions *log, size_t back) {
    return back < log->next - log->oldest ? record_at(log, log->next - 1 - back) : NULL;
}

static const char hex_digits[] = "0123456789abcdef";

void kvr_decision_id_format(uint64_t id, char text[KVR_DECISION_ID_BYTES]) {
    text[KVR_DECISION_ID_BYTES - 1] = '\0';
    for (int at = KVR_DECISION_ID_BYTES - 2; at >= 0; at--, id >>= 4) {
        text[at] = hex_digits[id & 15];
    }
}

bool kvr_decision_id_parse(kvr_text text, uint64_t *id) {
    *id = 0;
    for (size_t i = 0; i < text.size; i++) {
        const char *digit = memchr(hex_digits, text.data[i], sizeof hex_digits - 1);
        if (!digit) {
            return false;
        }
        *id = *id << 4 | (uint64_t)(digit - hex_digits);
    }
    return text.size == KVR_DECISION_ID_BYTES - 1;
}
