/* request_field.c: finding single fields in a body that has been read. */
#include "core/base/bounds.h"
#include "core/base/cut.h"
#include "core/base/text.h"
#include "dispatch/request_body.h"

static kvr_text last_member(kvr_text object, kvr_text wanted) {
    kvr_text found = {0};
    if (!kvr_text_starts(object, "{")) {
        return found;
    }
    kvr_json json;
    kvr_json_start(&json, object);
    json.python_numbers = true;
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_member(&json, &name);) {
        bool is_wanted = kvr_text_equal(name, wanted);
        kvr_text value = kvr_json_skip(&json);
        found = is_wanted ? value : found;
    }
    return found;
}

kvr_text kvr_request_body_find(const kvr_request_body *body, kvr_text path) {
    kvr_text name = kvr_text_cut(&path, '.');
    kvr_text value = {0};
    for (size_t i = body->members.count; i-- > 0 && !value.data;) {
        const kvr_body_member *member = &body->members.items[i];
        value = kvr_text_equal(member->name, name) ? member->value : value;
    }
    while (value.data && path.data) {
        value = last_member(value, kvr_text_cut(&path, '.'));
    }
    return !value.data || kvr_text_is(value, "null") ? (kvr_text){0} : value;
}

kvr_scalar kvr_request_body_field(const kvr_request_body *body, kvr_text path, kvr_buf *storage) {
    kvr_json json;
    kvr_json_start(&json, kvr_request_body_find(body, path));
    kvr_json_type type = kvr_json_peek(&json);
    kvr_scalar scalar = {0};
    if (type == KVR_JSON_STRING) {
        scalar = (kvr_scalar){KVR_SCALAR_STRING, .string = kvr_json_text(&json, storage)};
    } else if (type == KVR_JSON_NUMBER) {
        scalar = (kvr_scalar){KVR_SCALAR_NUMBER, .number = kvr_json_double(&json)};
    } else if (type == KVR_JSON_BOOL) {
        scalar = (kvr_scalar){KVR_SCALAR_BOOLEAN, .number = kvr_json_bool(&json)};
    }
    return json.status == KVR_OK ? scalar : (kvr_scalar){0};
}

kvr_text kvr_request_session(const kvr_request_body *body, kvr_http_headers headers) {
    static const char *const names[] = {"x-session-id", "x-claude-code-session-id", "session-id",
                                        "session_id"};
    kvr_text session = {0};
    for (size_t i = 0; i < KVR_COUNT(names) && session.size == 0; i++) {
        session = kvr_http_header(headers, names[i]);
    }
    return session.size > 0 ? kvr_text_truncate(session, KVR_MAX_NAME_BYTES) : body->session;
}
