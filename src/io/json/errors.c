/* Recording an error, and saying where it is. The cursor keeps no path as it goes: the path is
 * found afterwards, by reading the input again up to the error. */
#include <stdio.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "io/json/internal.h"

enum { SHOWN_LEVELS = 6, SHOWN_NAME_BYTES = 40 };

typedef struct {
    bool array;
    size_t index;
    kvr_text name; /* absent until the member's colon */
} level;

typedef struct {
    level levels[KVR_JSON_MAX_DEPTH];
    size_t depth;
} path;

static void record(kvr_json *json, kvr_status status, const char *format, va_list args)
    __attribute__((format(printf, 3, 0)));

static void record(kvr_json *json, kvr_status status, const char *format, va_list args) {
    if (json->status == KVR_OK) {
        json->status = status;
        vsnprintf(json->message, sizeof json->message, format, args);
    }
}

bool kvr_json_fail(kvr_json *json, kvr_status status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    record(json, status, format, args);
    va_end(args);
    return false;
}

void kvr_json_reject(kvr_json *json, const char *format, ...) {
    va_list args;
    va_start(args, format);
    record(json, KVR_EINVAL, format, args);
    va_end(args);
}

bool kvr_json_fail_syntax(kvr_json *json, const char *at, const char *expected) {
    if (json->status != KVR_OK) {
        return false;
    }
    char found[24] = "the end of the input";
    if (at < json->end && *at >= ' ' && *at <= '~') {
        snprintf(found, sizeof found, "'%c'", *at);
    } else if (at < json->end) {
        snprintf(found, sizeof found, "the byte 0x%02x", (unsigned char)*at);
    }
    json->malformed = true;
    json->value = at;
    return kvr_json_fail(json, KVR_EINVAL, "invalid JSON: expected %s, found %s", expected, found);
}

/* The closing quote of the string whose content starts at `at`, or else `end`. */
static const char *closing_quote(const char *at, const char *end) {
    while ((at = kvr_json_skip_plain(at, end)) < end && *at != '"') {
        at += *at == '\\' && at + 1 < end ? 2 : 1;
    }
    return at;
}

/* Everything before the error was checked, so its punctuation can be trusted. */
static void find_path(const kvr_json *json, path *to) {
    kvr_text string = {0};
    for (const char *at = json->start; at < json->value; at++) {
        level *top = &to->levels[to->depth > 0 ? to->depth - 1 : 0];
        if (*at == '"') {
            string.data = at + 1;
            at = closing_quote(string.data, json->value);
            string.size = (size_t)(at - string.data);
            if (at == json->value) {
                return;
            }
        } else if ((*at == '[' || *at == '{') && to->depth < KVR_JSON_MAX_DEPTH) {
            to->levels[to->depth++] = (level){.array = *at == '['};
        } else if ((*at == ']' || *at == '}') && to->depth > 0) {
            to->depth--;
        } else if (*at == ',') {
            *top = (level){.array = top->array, .index = top->index + 1};
        } else if (*at == ':') {
            top->name = string;
        }
    }
    bool at_close = json->value < json->end && (*json->value == ']' || *json->value == '}');
    if (at_close && !json->malformed && to->depth > 0) {
        to->depth--; /* the objection is to the container as a whole */
    }
}

static void write_path(const path *from, char *out, size_t capacity) {
    size_t size = 0;
    for (size_t i = 0; i < KVR_MIN(from->depth, (size_t)SHOWN_LEVELS); i++) {
        const level *step = &from->levels[i];
        int shown = (int)KVR_MIN(step->name.size, (size_t)SHOWN_NAME_BYTES);
        if (step->array) {
            size += (size_t)snprintf(out + size, capacity - size, "[%zu]", step->index);
        } else if (step->name.data) {
            size += (size_t)snprintf(out + size, capacity - size, "%s%.*s", size > 0 ? "." : "",
                                     shown, step->name.data);
        }
    }
    snprintf(out + size, capacity - size, "%s%s", from->depth > SHOWN_LEVELS ? "..." : "",
             size > 0 ? ": " : "");
}

kvr_status kvr_json_check(const kvr_json *json, kvr_error *error) {
    if (json->status == KVR_OK || !error) {
        return json->status;
    }
    path found = {0};
    find_path(json, &found);
    char prefix[SHOWN_LEVELS * (SHOWN_NAME_BYTES + 1) + sizeof "...: "];
    write_path(&found, prefix, sizeof prefix);
    return kvr_fail(error, json->status, "%s%s (at byte %td)", prefix, json->message,
                    json->value - json->start);
}
