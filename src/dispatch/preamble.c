#include "dispatch/preamble.h"

#include "core/base/cut.h"
#include "io/json/reader.h"

enum { MAX_LINE_BYTES = 64 << 10 }; /* the rest of a longer line is not read */

static bool opens_a_stream(kvr_text name) {
    static const char *const names[] = {"message_start", "ping", "response.created",
                                        "response.queued", "response.in_progress"};
    for (size_t i = 0; i < KVR_COUNT(names); i++) {
        if (kvr_text_is(name, names[i])) {
            return true;
        }
    }
    return false;
}

/* OpenAI's errors have their status as `code`. Anthropic's have only a type. */
static int read_error_status(kvr_json *json) {
    int status = 500;
    uint64_t code = 0;
    if (kvr_json_peek(json) != KVR_JSON_OBJECT) {
        kvr_json_skip(json);
        return status;
    }
    kvr_json_object(json);
    for (kvr_text name; kvr_json_member(json, &name);) {
        bool is_code = kvr_text_is(name, "code");
        kvr_text value = kvr_json_skip(json);
        if (is_code) {
            kvr_text_to_u64(value, &code);
        } else if (kvr_text_is(value, "\"invalid_request_error\"") ||
                   kvr_text_is(value, "\"BadRequestError\"")) {
            status = 400;
        } else if (kvr_text_is(value, "\"rate_limit_error\"")) {
            status = 429;
        }
    }
    return code >= 400 && code < 600 ? (int)code : status;
}

static bool is_blank(kvr_text value) {
    return kvr_text_is(value, "\"\"") || kvr_text_is(value, "[]");
}

static bool has_only_a_role(kvr_json *delta) {
    bool has_role = false;
    bool has_more = false;
    kvr_json_object(delta);
    for (kvr_text name; kvr_json_given_member(delta, &name);) {
        bool is_role = kvr_text_is(name, "role");
        has_role |= is_role;
        has_more |= !is_blank(kvr_json_skip(delta)) && !is_role;
    }
    return has_role && !has_more;
}

static bool are_role_only(kvr_json *choices) {
    size_t count = 0;
    size_t role_only = 0;
    bool is_finished = false;
    kvr_json_array(choices);
    for (; kvr_json_element(choices) && kvr_json_object(choices); count++) {
        for (kvr_text name; kvr_json_given_member(choices, &name);) {
            is_finished |= kvr_text_is(name, "finish_reason");
            if (kvr_text_is(name, "delta")) {
                role_only += has_only_a_role(choices);
            } else {
                kvr_json_skip(choices);
            }
        }
    }
    return count > 0 && role_only == count && !is_finished;
}

static void read_data(kvr_preamble *preamble, kvr_text data) {
    bool is_preamble = false;
    preamble->error_status = preamble->event == KVR_SSE_ERROR ? 500 : 0;
    kvr_json json;
    kvr_json_start(&json, data);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name);) {
        if (kvr_text_is(name, "error")) {
            preamble->error_status = read_error_status(&json);
        } else if (kvr_text_is(name, "choices")) {
            is_preamble = are_role_only(&json);
        } else if (kvr_text_is(name, "type") && kvr_json_peek(&json) == KVR_JSON_STRING) {
            is_preamble = opens_a_stream(kvr_json_raw_text(&json));
        } else {
            kvr_json_skip(&json);
        }
    }
    preamble->has_output = preamble->error_status == 0 && !(is_preamble && json.status == KVR_OK);
}

static void read_line(kvr_preamble *preamble, kvr_text line) {
    line.size -= line.size > 0 && line.data[line.size - 1] == '\r';
    kvr_text value = line;
    kvr_text field = kvr_text_cut(&value, ':');
    if (kvr_text_starts(value, " ")) {
        value = (kvr_text){value.data + 1, value.size - 1};
    }
    if (line.size == 0) {
        preamble->event = KVR_SSE_UNNAMED;
    } else if (kvr_text_is(field, "event")) {
        bool is_error = kvr_text_is(value, "error") || kvr_text_is(value, "response.failed");
        preamble->event = is_error                ? KVR_SSE_ERROR
                          : opens_a_stream(value) ? KVR_SSE_PREAMBLE
                                                  : KVR_SSE_UNNAMED;
    } else if (kvr_text_is(field, "data")) {
        if (preamble->event != KVR_SSE_PREAMBLE) {
            read_data(preamble, value);
        }
    } else if (field.size > 0 && !kvr_text_is(field, "id") && !kvr_text_is(field, "retry")) {
        preamble->has_output = true;
    }
}

static bool could_be_output(const kvr_preamble *preamble, kvr_text start) {
    kvr_text event = {"event:", KVR_MIN(start.size, sizeof "event:" - 1)};
    return preamble->event == KVR_SSE_UNNAMED && start.size > 0 && start.data[0] != ':' &&
           start.data[0] != '\r' && memcmp(start.data, event.data, event.size) != 0 &&
           !kvr_text_starts(start, "data: {\"error\"");
}

void kvr_preamble_read(kvr_preamble *preamble, kvr_text piece) {
    kvr_buf *kept = &preamble->line;
    while (piece.size > 0 && !preamble->has_output && preamble->error_status == 0) {
        kvr_text line = kvr_text_cut(&piece, '\n');
        if (kept->size > 0 || !piece.data) {
            kvr_buf_add(kept, line.data, KVR_MIN(line.size, MAX_LINE_BYTES - kept->size));
            line = kvr_buf_text(kept);
        }
        if (piece.data) {
            read_line(preamble, line);
            kvr_buf_clear(kept);
        } else {
            preamble->has_output = could_be_output(preamble, line) || kept->failed;
        }
    }
    if (preamble->has_output) {
        kvr_preamble_free(preamble);
    }
}

void kvr_preamble_free(kvr_preamble *preamble) {
    kvr_buf_free(&preamble->line);
}
