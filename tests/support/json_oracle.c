#include "support/json_oracle.h"

#include <jansson.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "io/json/kernels.h"
#include "io/json/writer.h"

typedef struct {
    kvr_json json;
    kvr_buf out;
    kvr_buf storage;
    bool undecoded; /* a name may have been too long to decode */
} copier;

static void copy_value(copier *with);

static void copy_object(copier *with) {
    kvr_json_object(&with->json);
    kvr_json_open(&with->out, '{');
    for (kvr_text name; kvr_json_member(&with->json, &name); copy_value(with)) {
        with->undecoded |=
            name.size > KVR_JSON_MAX_ESCAPED_NAME && memchr(name.data, '\\', name.size) != NULL;
        kvr_json_text_key(&with->out, name);
    }
    kvr_json_close(&with->out, '}');
}

static void copy_value(copier *with) {
    kvr_json *json = &with->json;
    kvr_json_type type = kvr_json_peek(json);
    if (type == KVR_JSON_OBJECT) {
        copy_object(with);
    } else if (type == KVR_JSON_ARRAY) {
        kvr_json_open(&with->out, '[');
        for (kvr_json_array(json); kvr_json_element(json);) {
            copy_value(with);
        }
        kvr_json_close(&with->out, ']');
    } else if (type == KVR_JSON_STRING) {
        kvr_json_put_text(&with->out, kvr_json_text(json, &with->storage));
    } else if (type == KVR_JSON_NUMBER) {
        kvr_json_put_double(&with->out, kvr_json_double(json));
    } else if (kvr_json_null(json)) {
        kvr_json_put_null(&with->out);
    } else {
        kvr_json_put_bool(&with->out, kvr_json_bool(json));
    }
}

static json_t *load(kvr_text text, json_error_t *error) {
    size_t flags = JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;
    return json_loadb(text.data, text.size, flags, error);
}

/* RFC 8259 allows lone surrogates, and NUL in a name. */
static bool jansson_is_stricter(const json_error_t *error) {
    return json_error_code(error) == json_error_null_byte_in_key ||
           strstr(error->text, "invalid Unicode") != NULL;
}

static const char *compare_with_jansson(kvr_text input, const copier *copy) {
    json_error_t error;
    /* jansson passes over a NUL that follows a number or a word. */
    bool has_nul = memchr(input.data, '\0', input.size) != NULL;
    json_t *theirs = has_nul ? NULL : load(input, &error);
    json_t *ours = load(kvr_buf_text(&copy->out), NULL);
    const char *fault = NULL;
    if (copy->json.status != KVR_OK) {
        fault = theirs && copy->json.status != KVR_ELIMIT ? "only jansson accepts it" : NULL;
    } else if (!theirs) {
        fault = has_nul || !jansson_is_stricter(&error) ? "only jansson refuses it" : NULL;
    } else if (!copy->undecoded && !json_equal(ours, theirs)) {
        fault = "the values differ";
    }
    json_decref(ours);
    json_decref(theirs);
    return fault;
}

const char *json_check_document(kvr_text input) {
    copier copy = {0};
    kvr_error error;
    kvr_json_start(&copy.json, input);
    copy_value(&copy);
    kvr_json_finish(&copy.json, &error);
    const char *fault = compare_with_jansson(input, &copy);

    kvr_json skipper;
    kvr_json_start(&skipper, input);
    kvr_json_skip(&skipper);
    bool skipped = kvr_json_finish(&skipper, &error) == KVR_OK;
    if (skipped ? copy.json.malformed : copy.json.status == KVR_OK) {
        fault = "skipping and reading disagree";
    }
    kvr_buf_free(&copy.out);
    kvr_buf_free(&copy.storage);
    return fault;
}

static size_t no_tokens(const char **at, const char *end, uint32_t *out, size_t room) {
    (void)at, (void)end, (void)out, (void)room;
    return 0;
}

static size_t no_hashes(const char **at, const char *end, uint64_t *out, size_t room) {
    (void)at, (void)end, (void)out, (void)room;
    return 0;
}

/* Appends the values that were read, and the message if there was one. */
static void read_arrays(const kvr_json_kernel *kernel, kvr_text input, size_t limit, kvr_buf *out) {
    kvr_tokens tokens = {0};
    kvr_hashes hashes = {0};
    for (int wide = 0; wide <= 1; wide++) {
        kvr_json json;
        kvr_json_start(&json, input);
        if (wide) {
            kvr_json_hashes_by(kernel, &json, &hashes, limit);
        } else {
            kvr_json_tokens_by(kernel, &json, &tokens, limit);
        }
        kvr_error error = {0};
        kvr_json_finish(&json, &error);
        kvr_buf_puts(out, error.message);
    }
    kvr_buf_add(out, tokens.items, tokens.count * sizeof *tokens.items);
    kvr_buf_add(out, hashes.items, hashes.count * sizeof *hashes.items);
    free(tokens.items);
    free(hashes.items);
}

const char *json_check_arrays(kvr_text input, size_t limit) {
    static const kvr_json_kernel cursor_alone = {"none", no_tokens, no_hashes};
    kvr_buf expected = {0};
    kvr_buf found = {0};
    read_arrays(&cursor_alone, input, limit, &expected);
    const char *fault = NULL;
    for (const kvr_json_kernel *const *kernel = kvr_json_kernels(); *kernel && !fault; kernel++) {
        kvr_buf_clear(&found);
        read_arrays(*kernel, input, limit, &found);
        fault =
            kvr_text_equal(kvr_buf_text(&expected), kvr_buf_text(&found)) ? NULL : (*kernel)->name;
    }
    kvr_buf_free(&expected);
    kvr_buf_free(&found);
    return fault;
}

const char *json_check_string(kvr_text bytes) {
    kvr_buf out = {0};
    kvr_json_put_text(&out, bytes);
    json_t *written = load(kvr_buf_text(&out), NULL);
    json_t *original = json_stringn(bytes.data, bytes.size); /* NULL unless it is UTF-8 */
    const char *fault = !written                                     ? "the string is invalid"
                        : original && !json_equal(original, written) ? "the string changed"
                                                                     : NULL;
    json_decref(written);
    json_decref(original);
    kvr_buf_free(&out);
    return fault;
}
