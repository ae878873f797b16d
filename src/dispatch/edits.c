#include "dispatch/edits.h"

#include "core/base/text.h"
#include "io/json/writer.h"

static bool removes(const kvr_edits *edits, kvr_text name) {
    for (size_t i = 0; i < edits->removed_count; i++) {
        if (kvr_text_is(name, edits->removed[i])) {
            return true;
        }
    }
    return false;
}

void kvr_edits_remove(kvr_edits *edits, const char *name) {
    if (edits->removed_count == KVR_MAX_EDITED_FIELDS) {
        edits->added.failed = true;
    } else if (!removes(edits, kvr_text_of(name))) {
        edits->removed[edits->removed_count++] = name;
    }
}

kvr_buf *kvr_edits_set(kvr_edits *edits, const char *name) {
    kvr_edits_remove(edits, name);
    return kvr_json_key(&edits->added, name);
}

bool kvr_edits_change(const kvr_edits *edits, const kvr_request_body *body) {
    bool changes = edits->added.size > 0 || edits->added.failed;
    for (size_t i = 0; i < body->members.count && edits->removed_count > 0 && !changes; i++) {
        changes = removes(edits, body->members.items[i].name);
    }
    return changes;
}

static void add_span(kvr_buf *out, const char *start, const char *end) {
    kvr_buf_add(out, start, (size_t)(end - start));
}

void kvr_edits_apply(const kvr_edits *edits, const kvr_request_body *body, kvr_text text,
                     kvr_buf *out) {
    const kvr_body_member *members = body->members.items;
    const char *at =
        body->members.count > 0 ? members[0].whole.data : memrchr(text.data, '}', text.size);
    kvr_buf_room(out, text.size + edits->added.size + 1);
    add_span(out, text.data, at);
    bool is_empty = true;
    for (size_t i = 0; i < body->members.count; i++) {
        const char *end = members[i].whole.data + members[i].whole.size;
        if (!removes(edits, members[i].name)) {
            /* From `at` it has the comma before it. */
            add_span(out, is_empty ? members[i].whole.data : at, end);
            is_empty = false;
        }
        at = end;
    }
    kvr_buf_puts(out, is_empty || edits->added.size == 0 ? "" : ",");
    kvr_buf_add(out, edits->added.data, edits->added.size);
    add_span(out, at, text.data + text.size);
    out->failed |= edits->added.failed;
}

void kvr_edits_free(kvr_edits *edits) {
    kvr_buf_free(&edits->added);
}
