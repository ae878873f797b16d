/* The cursor's walk through objects and arrays. */
#include "io/json/reader.h"

#include "core/base/text.h"
#include "io/json/internal.h"

void kvr_json_start(kvr_json *json, kvr_text text) {
    /* Field by field, to leave the two buffers at the end untouched. */
    json->start = json->at = json->value = text.data ? text.data : "";
    json->end = json->start + text.size;
    json->status = KVR_OK;
    json->malformed = false;
    json->first = false;
    json->python_numbers = false;
    json->depth = 0;
}

kvr_status kvr_json_finish(kvr_json *json, kvr_error *error) {
    kvr_json_next_byte(json);
    if (json->at != json->end) {
        kvr_json_fail_syntax(json, json->at, "the end of the input");
    }
    return kvr_json_check(json, error);
}

kvr_json_type kvr_json_peek(kvr_json *json) {
    if (json->status != KVR_OK) {
        return KVR_JSON_INVALID;
    }
    char c = kvr_json_next_byte(json);
    json->value = json->at;
    switch (c) {
    case '{':
        return KVR_JSON_OBJECT;
    case '[':
        return KVR_JSON_ARRAY;
    case '"':
        return KVR_JSON_STRING;
    case 't':
    case 'f':
        return KVR_JSON_BOOL;
    case 'n':
        return KVR_JSON_NULL;
    case 'N':
    case 'I':
        return json->python_numbers ? KVR_JSON_NUMBER : KVR_JSON_INVALID;
    default:
        return c == '-' || kvr_is_digit(c) ? KVR_JSON_NUMBER : KVR_JSON_INVALID;
    }
}

bool kvr_json_expect(kvr_json *json, kvr_json_type type, const char *wanted) {
    static const char *const names[] = {
        [KVR_JSON_NULL] = "null",       [KVR_JSON_BOOL] = "a boolean",
        [KVR_JSON_NUMBER] = "a number", [KVR_JSON_STRING] = "a string",
        [KVR_JSON_ARRAY] = "an array",  [KVR_JSON_OBJECT] = "an object"};
    kvr_json_type found = kvr_json_peek(json);
    if (found == type) {
        return true;
    }
    if (found == KVR_JSON_INVALID) {
        return kvr_json_fail_syntax(json, json->at, wanted);
    }
    /* Only the first byte was looked at, and "nonsense" is no null. */
    const char *value = json->value;
    kvr_json_skip(json);
    if (json->status == KVR_OK) {
        json->value = value;
    }
    return kvr_json_fail(json, KVR_EINVAL, "expected %s, found %s", wanted, names[found]);
}

static bool take_word(kvr_json *json, const char *word) {
    if (!kvr_text_starts((kvr_text){json->at, (size_t)(json->end - json->at)}, word)) {
        return kvr_json_fail_syntax(json, json->at, "a value");
    }
    json->at += strlen(word);
    return true;
}

bool kvr_json_null(kvr_json *json) {
    return kvr_json_peek(json) == KVR_JSON_NULL && take_word(json, "null");
}

static bool take_bool(kvr_json *json) {
    bool value = *json->at == 't';
    return take_word(json, value ? "true" : "false") && value;
}

bool kvr_json_bool(kvr_json *json) {
    return kvr_json_expect(json, KVR_JSON_BOOL, "true or false") && take_bool(json);
}

static bool enter(kvr_json *json) {
    if (json->depth == KVR_JSON_MAX_DEPTH) {
        return kvr_json_fail(json, KVR_ELIMIT, "nested deeper than the limit of %d levels",
                             KVR_JSON_MAX_DEPTH);
    }
    json->depth++;
    json->at++;
    json->first = true;
    return true;
}

bool kvr_json_object(kvr_json *json) {
    return kvr_json_expect(json, KVR_JSON_OBJECT, "an object") && enter(json);
}

bool kvr_json_array(kvr_json *json) {
    return kvr_json_expect(json, KVR_JSON_ARRAY, "an array") && enter(json);
}

/* Moves to the container's next item, or past its closing bracket. */
static bool next_item(kvr_json *json, char bracket) {
    if (json->status != KVR_OK) {
        return false;
    }
    bool first = json->first;
    json->first = false;
    char c = kvr_json_next_byte(json);
    if (c == bracket) {
        json->value = json->at++;
        json->depth--;
        return false;
    }
    if (!first) {
        if (c != ',') {
            return kvr_json_fail_syntax(json, json->at,
                                        bracket == '}' ? "',' or '}'" : "',' or ']'");
        }
        json->at++;
        kvr_json_next_byte(json);
    }
    json->value = json->at;
    return true;
}

bool kvr_json_element(kvr_json *json) {
    return next_item(json, ']');
}

static bool next_raw_member(kvr_json *json, kvr_text *name, bool *escaped) {
    if (!next_item(json, '}')) {
        return false;
    }
    if (kvr_json_next_byte(json) != '"') {
        return kvr_json_fail_syntax(json, json->at, "a name in double quotes");
    }
    *name = kvr_json_scan_string(json, escaped);
    if (!name->data || kvr_json_next_byte(json) != ':') {
        return kvr_json_fail_syntax(json, json->at, "':'");
    }
    json->at++;
    kvr_json_next_byte(json);
    json->value = json->at;
    return true;
}

bool kvr_json_member(kvr_json *json, kvr_text *name) {
    bool escaped = false;
    if (!next_raw_member(json, name, &escaped)) {
        return false;
    }
    if (escaped && name->size <= sizeof json->name) {
        *name = (kvr_text){json->name, kvr_json_unescape(*name, json->name)};
    }
    return true;
}

bool kvr_json_given_member(kvr_json *json, kvr_text *name) {
    while (kvr_json_member(json, name)) {
        if (!kvr_json_null(json)) {
            return true;
        }
    }
    return false;
}

bool kvr_json_find(kvr_json *json, const char *name) {
    for (kvr_text found = {0}; kvr_json_member(json, &found); kvr_json_skip(json)) {
        if (kvr_text_is(found, name)) {
            return true;
        }
    }
    return false;
}

/* The depth limit bounds the recursion. */
static void skip_value(kvr_json *json) {
    bool unused = false;
    kvr_text name;
    switch (kvr_json_peek(json)) {
    case KVR_JSON_OBJECT:
        for (enter(json); next_raw_member(json, &name, &unused);) {
            skip_value(json);
        }
        break;
    case KVR_JSON_ARRAY:
        for (enter(json); kvr_json_element(json);) {
            skip_value(json);
        }
        break;
    case KVR_JSON_STRING:
        kvr_json_scan_string(json, &unused);
        break;
    case KVR_JSON_NUMBER:
        kvr_json_scan_number(json, &unused);
        break;
    case KVR_JSON_BOOL:
        take_bool(json);
        break;
    case KVR_JSON_NULL:
        take_word(json, "null");
        break;
    case KVR_JSON_INVALID:
        kvr_json_fail_syntax(json, json->at, "a value");
        break;
    }
}

kvr_text kvr_json_skip(kvr_json *json) {
    kvr_json_next_byte(json);
    const char *start = json->at;
    skip_value(json);
    return json->status == KVR_OK ? (kvr_text){start, (size_t)(json->at - start)} : (kvr_text){0};
}
