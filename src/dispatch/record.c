#include "dispatch/record.h"

#include <math.h>

#include "core/base/text.h"

uint32_t kvr_record_keep(kvr_record *record, kvr_text text) {
    text = kvr_text_truncate(text, KVR_RECORD_TEXT_BYTES);
    kvr_buf *storage = &record->storage;
    char *room = text.size > 0 ? kvr_buf_room(storage, text.size + 1) : NULL;
    if (!room) {
        return 0;
    }
    memcpy(room, text.data, text.size);
    room[text.size] = '\0';
    storage->size += text.size + 1;
    return (uint32_t)(room - storage->data) + 1;
}

static const char *kept(const kvr_record *record, uint32_t handle) {
    return handle > 0 ? record->storage.data + handle - 1 : NULL;
}

void kvr_record_set(kvr_record *record, kvr_record_text which, kvr_text text) {
    if (!kvr_text_is(text, kvr_record_get(record, which))) {
        record->texts[which] = kvr_record_keep(record, text);
    }
}

const char *kvr_record_get(const kvr_record *record, kvr_record_text which) {
    return kept(record, record->texts[which]);
}

void kvr_record_hold(kvr_record *record, double now_s) {
    record->was_held = true;
    if (isnan(record->held_since_s)) {
        record->held_since_s = now_s;
    }
}

void kvr_record_end_try(kvr_record *record, size_t index, const char *outcome, int status,
                        double now_s) {
    if (index < record->tries.count) {
        kvr_record_try *attempt = &record->tries.items[index];
        attempt->outcome = outcome;
        attempt->status = status;
        attempt->ended_s = now_s - record->arrived_s;
    }
}

bool kvr_record_is_route(const kvr_record *record) {
    return strcmp(record->via, "route") == 0;
}

double kvr_record_prompt_tokens(const kvr_record *record) {
    if (!isnan(record->input_tokens)) {
        return record->input_tokens;
    }
    return record->tries.count > 0 ? (double)record->prompt_tokens : NAN;
}

bool kvr_record_was_refused(const kvr_record *record) {
    return strcmp(record->result, "refused") == 0 ||
           (record->code && strcmp(record->result, "client_error") == 0);
}

const char *kvr_record_reason(const kvr_record *record) {
    const char *refusal = kvr_record_get(record, KVR_RECORD_REFUSAL);
    return refusal ? refusal : record->code;
}

size_t kvr_record_sent_tries(const kvr_record *record) {
    size_t count = 0;
    for (size_t i = 0; i < record->tries.count; i++) {
        count += record->tries.items[i].has_worker;
    }
    return count;
}

const char *kvr_record_worker(const kvr_record *record, const kvr_record_try *attempt) {
    return attempt ? kept(record, attempt->worker_name) : NULL;
}

const kvr_record_try *kvr_record_last_try(const kvr_record *record, bool is_prefill) {
    for (size_t i = record->tries.count; i-- > 0;) {
        const kvr_record_try *attempt = &record->tries.items[i];
        if (attempt->has_worker &&
            is_prefill == kvr_text_is(kvr_text_of(attempt->phase), "prefill")) {
            return attempt;
        }
    }
    return NULL;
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
