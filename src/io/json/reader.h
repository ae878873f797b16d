/* reader.h: a validating JSON cursor. It builds no tree and allocates nothing of its own.
 *
 *     kvr_json json;
 *     kvr_json_start(&json, body);
 *     kvr_json_object(&json);
 *     for (kvr_text name; kvr_json_given_member(&json, &name);) {
 *         if (kvr_text_is(name, "model")) {
 *             model = kvr_json_text(&json, &model_storage);
 *         } else if (kvr_text_is(name, "token_ids")) {
 *             kvr_json_tokens(&json, &tokens, KVR_MAX_PROMPT_TOKENS);
 *         } else {
 *             kvr_json_skip(&json);
 *         }
 *     }
 *     kvr_status status = kvr_json_finish(&json, error);
 *
 * Each member and element must be read or skipped exactly once. The first error sticks: after it
 * every call returns false, zero or an absent text, so callers check once, at the end. Its message
 * says what and where: "messages[2].content: expected a string, found a number (at byte 71)".
 *
 * The input needs no terminator or padding, and must be UTF-8. A copy of the struct is a bookmark.
 */
#ifndef KVR_IO_JSON_READER_H
#define KVR_IO_JSON_READER_H

#include "core/base/array.h"
#include "core/base/buf.h"

enum {
    KVR_JSON_MAX_DEPTH = 128,
    KVR_JSON_MAX_NUMBER_BYTES = 1024, /* of one that is read as a double */
    KVR_JSON_MAX_ESCAPED_NAME = 128   /* a longer name with escapes is returned as it was written */
};

typedef enum {
    KVR_JSON_INVALID, /* no value starts here, or an error came before */
    KVR_JSON_NULL,
    KVR_JSON_BOOL,
    KVR_JSON_NUMBER,
    KVR_JSON_STRING,
    KVR_JSON_ARRAY,
    KVR_JSON_OBJECT
} kvr_json_type;

/* Only `status` and `malformed` are for callers to read, and `python_numbers` to set. */
typedef struct {
    const char *start;
    const char *at;
    const char *end;
    const char *value;   /* where the latest value began, or the error is */
    kvr_status status;   /* KVR_EINVAL, KVR_ELIMIT or KVR_ENOMEM after an error */
    bool malformed;      /* the error is in the syntax, not in a value's type or range */
    bool first;          /* the innermost container has had no item yet */
    bool python_numbers; /* NaN, Infinity and -Infinity can be skipped, as Python writes them */
    uint32_t depth;
    char message[160];
    char name[KVR_JSON_MAX_ESCAPED_NAME];
} kvr_json;

typedef KVR_ARRAY(uint32_t) kvr_tokens;
typedef KVR_ARRAY(uint64_t) kvr_hashes;

/* Borrows `text`, as do the texts that the cursor returns. */
void kvr_json_start(kvr_json *json, kvr_text text);

/* Checks that only white space is left, and reports the first error. */
kvr_status kvr_json_finish(kvr_json *json, kvr_error *error);

/* Reports the first error so far, for a caller that stops before the end. */
kvr_status kvr_json_check(const kvr_json *json, kvr_error *error);

/* Records the caller's own objection to the value that it just read or peeked at, such as "must be
 * positive". The path and the place are added. */
void kvr_json_reject(kvr_json *json, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The type of the next value, which stays unread. */
kvr_json_type kvr_json_peek(kvr_json *json);

/* Enters an object. Then call kvr_json_member until it returns false, which leaves the object. */
bool kvr_json_object(kvr_json *json);

/* `name` is decoded, and lasts until the next name is read. Repeated names are not refused. */
bool kvr_json_member(kvr_json *json, kvr_text *name);

/* As kvr_json_member, but passes over members that are null. */
bool kvr_json_given_member(kvr_json *json, kvr_text *name);

/* Skips the current object's members up to the next one with this name. False at the object's end.
 */
bool kvr_json_find(kvr_json *json, const char *name);

/* Enters an array. Then call kvr_json_element until it returns false, which leaves the array. */
bool kvr_json_array(kvr_json *json);
bool kvr_json_element(kvr_json *json);

/* Reads a null if one is next. Anything else stays unread, and is no error. */
bool kvr_json_null(kvr_json *json);

bool kvr_json_bool(kvr_json *json);

/* Integers are exact, and are written without a fraction or an exponent. */
uint32_t kvr_json_u32(kvr_json *json);
uint64_t kvr_json_u64(kvr_json *json);
int64_t kvr_json_i64(kvr_json *json);

/* Any number that is finite as a double. */
double kvr_json_double(kvr_json *json);

/* A string, decoded. Without escapes it borrows from the input. With them it replaces the content
 * of `storage`. It may hold NUL bytes. A lone surrogate becomes U+FFFD. */
kvr_text kvr_json_text(kvr_json *json, kvr_buf *storage);

/* A string, decoded and appended to `out`. */
bool kvr_json_append_text(kvr_json *json, kvr_buf *out);

/* A string as it was written between its quotes: checked, but not decoded. */
kvr_text kvr_json_raw_text(kvr_json *json);

/* Checks the next value, whatever it is, and returns it as it was written. */
kvr_text kvr_json_skip(kvr_json *json);

/* Replaces the content of `tokens` with an array of unsigned 32-bit integers. More than `limit` of
 * them is KVR_ELIMIT. Keep `tokens` between calls, so that its memory is reused. */
bool kvr_json_tokens(kvr_json *json, kvr_tokens *tokens, size_t limit);

/* Likewise for 64-bit integers, signed or not. A negative one gives its two's complement. */
bool kvr_json_hashes(kvr_json *json, kvr_hashes *hashes, size_t limit);

#endif
