#include "support/batch_text.h"

#include <inttypes.h>
#include <jansson.h>
#include <msgpack.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "support/unit.h"

void unhex(kvr_buf *out, const char *digits) {
    for (; digits[0] && digits[1]; digits += 2) {
        char byte = (char)strtol((char[]){digits[0], digits[1], '\0'}, NULL, 16);
        kvr_buf_add(out, &byte, 1);
    }
}

static int append(void *out, const char *data, size_t size) {
    kvr_buf_add(out, data, size);
    return 0;
}

static void pack_string(msgpack_packer *packer, const char *string) {
    if (strncmp(string, "u64:", 4) == 0) {
        msgpack_pack_uint64(packer, strtoull(string + 4, NULL, 10));
    } else if (strncmp(string, "bin:", 4) == 0) {
        msgpack_pack_bin(packer, strlen(string + 4) / 2);
        unhex(packer->data, string + 4);
    } else {
        msgpack_pack_str(packer, strlen(string));
        kvr_buf_puts(packer->data, string);
    }
}

static void pack_value(msgpack_packer *packer, json_t *value) {
    const char *key;
    json_t *member;
    if (json_is_object(value)) {
        msgpack_pack_map(packer, json_object_size(value));
        json_object_foreach(value, key, member) {
            pack_string(packer, key);
            pack_value(packer, member);
        }
    } else if (json_is_array(value)) {
        msgpack_pack_array(packer, json_array_size(value));
        for (size_t i = 0; i < json_array_size(value); i++) {
            pack_value(packer, json_array_get(value, i));
        }
    } else if (json_is_string(value)) {
        pack_string(packer, json_string_value(value));
    } else if (json_is_integer(value)) {
        msgpack_pack_int64(packer, json_integer_value(value));
    } else if (json_is_real(value)) {
        msgpack_pack_double(packer, json_real_value(value));
    } else {
        (json_is_null(value) ? msgpack_pack_nil : msgpack_pack_true)(packer);
    }
}

void pack_json(kvr_buf *out, const char *json) {
    char *quoted = strdup(json);
    for (char *at = quoted; at && (at = strchr(at, '\''));) {
        *at = '"';
    }
    json_error_t error;
    json_t *value = json_loads(quoted, JSON_DECODE_ANY, &error);
    free(quoted);
    if (!value) {
        fail_msg("%s in %s", error.text, json);
    }
    pack_value(&(msgpack_packer){out, append}, value);
    json_decref(value);
}

static void put_text(kvr_buf *out, const char *name, kvr_text text) {
    if (text.data) {
        kvr_buf_printf(out, " %s=", name);
        kvr_buf_add(out, text.data, text.size);
    }
}

static void put_number(kvr_buf *out, const char *name, bool present, uint64_t value) {
    if (present) {
        kvr_buf_printf(out, " %s=%" PRIu64, name, value);
    }
}

static void put_list(kvr_buf *out, const void *items, size_t item_size, uint32_t count) {
    kvr_buf_puts(out, "[");
    for (uint32_t i = 0; i < count; i++) {
        kvr_buf_puts(out, i > 0 ? "," : "");
        kvr_buf_put_u64(out, item_size == sizeof(uint64_t) ? ((const uint64_t *)items)[i]
                                                           : ((const uint32_t *)items)[i]);
    }
    kvr_buf_puts(out, "]");
}

static void describe_store(kvr_buf *out, const kvr_event *event) {
    put_number(out, "parent", event->has_parent, event->parent);
    kvr_buf_puts(out, " tokens=");
    put_list(out, event->tokens, sizeof(uint32_t), event->token_count);
    if (event->wide_tokens) {
        kvr_buf_puts(out, " wide=");
        put_list(out, event->wide_tokens, sizeof(uint64_t), event->token_count);
    }
    put_number(out, "size", true, event->block_size);
    put_number(out, "lora_id", event->has_lora_id, (uint64_t)event->lora_id);
    put_text(out, "lora", event->lora_name);
    put_text(out, "salt", event->cache_salt);
    put_text(out, "kind", event->kind);
    put_number(out, "window", event->sliding_window > 0, event->sliding_window);
    put_text(out, "session", event->session_id);
    put_number(out, "opaque", event->opaque_count > 0, event->opaque_count);
    for (uint32_t i = 0, start = 0; event->lookahead_ends && i < event->hash_count; i++) {
        kvr_buf_puts(out, i > 0 ? "" : event->paired ? " pairs=" : " lookahead=");
        put_list(out, event->lookahead + start, sizeof(uint32_t), event->lookahead_ends[i] - start);
        start = event->lookahead_ends[i];
    }
}

static void describe_event(kvr_buf *out, const kvr_event *event) {
    static const char *const TYPES[] = {"stored", "removed", "cleared", "unknown"};
    kvr_buf_puts(out, TYPES[event->type]);
    if (event->fault) {
        put_text(out, "fault", (kvr_text){event->fault, strcspn(event->fault, " ")});
    }
    if (event->type > KVR_EVENT_REMOVED) {
        return;
    }
    if (!event->fault) {
        kvr_buf_puts(out, " ");
        put_list(out, event->hashes, sizeof(uint64_t), event->hash_count);
    }
    if (!event->fault && event->type == KVR_EVENT_STORED) {
        describe_store(out, event);
    }
    put_text(out, "medium", event->medium);
    put_number(out, "group", event->has_group, event->group_idx);
    put_text(out, "locality", event->locality);
    put_text(out, "owner", event->ownership);
}

void describe_events(kvr_buf *out, const kvr_batch *batch) {
    for (uint32_t i = 0; i < batch->event_count; i++) {
        kvr_buf_puts(out, i > 0 ? "; " : "");
        describe_event(out, &batch->events[i]);
    }
}
