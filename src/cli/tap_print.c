#include "cli/tap_print.h"

#include <inttypes.h>

#include "core/base/array.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "io/json/writer.h"

enum { RECORDING_VERSION = 1, PLAIN_HASHES = 2 };

static const char *const TYPES[] = {"stored", "removed", "cleared", "unknown"};

/* A line is the same list of named values in both styles: name=value, or a JSON object. */
typedef struct {
    kvr_buf *out;
    bool json;
} line;

static kvr_buf *name(line to, const char *key) {
    if (to.json) {
        return kvr_json_key(to.out, key);
    }
    kvr_buf_printf(to.out, "%s=", key);
    return to.out;
}

static void end_value(line to) {
    kvr_buf_puts(to.out, to.json ? "" : " ");
}

static void put_number(line to, const char *key, uint64_t value) {
    kvr_buf_put_u64(name(to, key), value);
    end_value(to);
}

static void put_text(line to, const char *key, kvr_text text) {
    if (!text.data) {
        return;
    }
    if (to.json) {
        kvr_json_put_text(name(to, key), text);
        return;
    }
    const char *quote = text.size == 0 || memchr(text.data, ' ', text.size) ? "\"" : "";
    kvr_buf_puts(name(to, key), quote);
    kvr_log_escape(to.out, text);
    kvr_buf_printf(to.out, "%s ", quote);
}

/* In hexadecimal, since many readers of JSON round integers of this size. */
static void put_hash(line to, uint64_t hash) {
    kvr_buf_printf(to.out, to.json ? "\"%016" PRIx64 "\"" : "%016" PRIx64, hash);
}

static void put_hashes(line to, const kvr_event *event) {
    put_number(to, "blocks", event->hash_count);
    kvr_buf_puts(name(to, "hashes"), to.json ? "[" : "");
    uint32_t shown =
        to.json ? event->hash_count : KVR_MIN(event->hash_count, (uint32_t)PLAIN_HASHES);
    for (uint32_t i = 0; i < shown; i++) {
        kvr_buf_puts(to.out, i > 0 ? "," : "");
        put_hash(to, event->hashes[i]);
    }
    kvr_buf_puts(to.out, to.json ? "]" : shown < event->hash_count ? ",... " : " ");
}

static void put_if_any(line to, const char *key, uint32_t value) {
    if (value > 0) {
        put_number(to, key, value);
    }
}

static void put_store(line to, const kvr_event *event, bool salts) {
    if (event->has_parent) {
        name(to, "parent");
        put_hash(to, event->parent);
        end_value(to);
    }
    put_number(to, "block_size", event->block_size);
    put_number(to, "tokens", event->token_count);
    put_text(to, "kind", event->kind);
    put_if_any(to, "window", event->sliding_window);
    put_text(to, "lora_name", event->lora_name);
    if (event->has_lora_id && !event->lora_name.data) {
        put_number(to, "lora_id", (uint64_t)event->lora_id);
    }
    put_text(to, "cache_salt",
             salts || !event->cache_salt.data ? event->cache_salt : kvr_text_of("(hidden)"));
    put_if_any(to, "opaque_blocks", event->opaque_count);
    if (event->lookahead_ends && event->hash_count > 0) {
        put_number(to, "lookahead_tokens", event->lookahead_ends[event->hash_count - 1]);
    }
}

static line begin_line(kvr_buf *out, const kvr_tap_style *style) {
    line to = {out, style->json};
    kvr_buf_puts(out, to.json ? "{" : "");
    put_text(to, "topic", kvr_text_of(style->topic));
    return to;
}

static void end_line(line to) {
    to.out->size -= !to.json && !to.out->failed; /* the last value's space */
    kvr_buf_puts(to.out, to.json ? "}\n" : "\n");
}

void kvr_tap_print_event(kvr_buf *out, const kvr_tap_style *style, uint64_t seq,
                         const kvr_batch *batch, const kvr_event *event,
                         const kvr_verdict *verdict) {
    line to = begin_line(out, style);
    put_number(to, "seq", seq);
    if (batch->has_rank) {
        put_number(to, "rank", batch->dp_rank);
    }
    put_text(to, "verdict", kvr_text_of(verdict->reason ? verdict->reason : "admitted"));
    if (!verdict->reason) {
        put_number(to, "id", verdict->id);
    }
    put_text(to, "type", kvr_text_of(TYPES[event->type]));
    put_text(to, "medium", event->medium);
    put_text(to, "fault", kvr_text_of(event->fault));
    if (!event->fault && event->type <= KVR_EVENT_REMOVED) {
        put_text(to, "locality", event->locality);
        put_text(to, "ownership", event->ownership);
        if (event->has_group) {
            put_number(to, "group", event->group_idx);
        }
        put_hashes(to, event);
    }
    if (!event->fault && event->type == KVR_EVENT_STORED) {
        put_store(to, event, style->salts);
    }
    end_line(to);
}

void kvr_tap_print_note(kvr_buf *out, const kvr_tap_style *style, const char *what,
                        const char *detail) {
    line to = begin_line(out, style);
    put_text(to, "stream", kvr_text_of(what));
    put_text(to, "detail", kvr_text_of(detail));
    end_line(to);
}

/* ---- Recordings ---------------------------------------------------------------------------- */

static void put_base64(kvr_buf *out, kvr_text bytes) {
    static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (size_t at = 0; at < bytes.size; at += 3) {
        size_t size = KVR_MIN(bytes.size - at, 3);
        uint32_t bits = 0;
        for (size_t i = 0; i < size; i++) {
            bits |= (uint32_t)(uint8_t)bytes.data[at + i] << (16 - 8 * i);
        }
        char group[4] = {'=', '=', '=', '='};
        for (size_t i = 0; i <= size; i++) {
            group[i] = DIGITS[bits >> (18 - 6 * i) & 63];
        }
        kvr_buf_add(out, group, sizeof group);
    }
}

void kvr_tap_record_header(kvr_buf *out, const char *endpoint) {
    line to = begin_line(out, &(kvr_tap_style){.json = true});
    put_text(to, "format", kvr_text_of("kvroute-tap"));
    put_number(to, "version", RECORDING_VERSION);
    put_text(to, "endpoint", kvr_text_of(endpoint));
    end_line(to);
}

void kvr_tap_record_batch(kvr_buf *out, uint64_t worker, const char *topic, uint64_t seq,
                          kvr_text payload) {
    line to = begin_line(out, &(kvr_tap_style){.json = true, .topic = topic});
    put_number(to, "worker", worker);
    put_number(to, "seq", seq);
    kvr_buf_puts(name(to, "payload"), "\"");
    put_base64(out, payload);
    kvr_buf_puts(out, "\"");
    end_line(to);
}
