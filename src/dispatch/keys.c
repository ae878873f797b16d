#include "dispatch/keys.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/cut.h"
#include "core/base/status.h"
#include "core/base/table.h"

enum { MOST_FILE_BYTES = 64 << 20, MOST_TENANT_BYTES = 256 };

/* A key is found by its SHA-256, so the time of a search says nothing about the key itself. */
typedef struct {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    size_t tenant; /* an offset in `tenants` */
    size_t line;
} key_entry;

struct kvr_keys {
    KVR_ARRAY(key_entry) entries;
    kvr_table positions; /* in `entries`, by a digest's first eight bytes */
    kvr_buf tenants;
};

/* Fills `digest`, and returns its first eight bytes. */
static uint64_t digest_key(kvr_text key, unsigned char digest[SHA256_DIGEST_LENGTH]) {
    uint64_t head;
    SHA256((const unsigned char *)key.data, key.size, digest);
    memcpy(&head, digest, sizeof head);
    return head;
}

/* Takes the next run of characters other than white space off `line`. */
static kvr_text next_word(kvr_text *line) {
    size_t start = 0;
    while (start < line->size && isspace((unsigned char)line->data[start])) {
        start++;
    }
    size_t end = start;
    while (end < line->size && !isspace((unsigned char)line->data[end])) {
        end++;
    }
    kvr_text word = {line->data + start, end - start};
    *line = (kvr_text){line->data + end, line->size - end};
    return word;
}

static bool is_blank_or_comment(kvr_text word) {
    return word.size == 0 || word.data[0] == '#';
}

static kvr_status add_line(kvr_keys *keys, kvr_text line, size_t number, kvr_error *error) {
    if (memchr(line.data, '\0', line.size)) {
        return kvr_fail(error, KVR_EINVAL, "it has a zero byte; save the file as UTF-8");
    }
    kvr_text key = next_word(&line);
    if (is_blank_or_comment(key)) {
        return KVR_OK;
    }
    kvr_text tenant = next_word(&line);
    if (is_blank_or_comment(tenant) || !is_blank_or_comment(next_word(&line))) {
        return kvr_fail(error, KVR_EINVAL, "expected two words: a key, then its tenant");
    }
    if (tenant.size > MOST_TENANT_BYTES) {
        return kvr_fail(error, KVR_ELIMIT, "the tenant is longer than %d bytes", MOST_TENANT_BYTES);
    }
    key_entry entry = {.tenant = keys->tenants.size, .line = number};
    uint64_t head = digest_key(key, entry.digest);
    const kvr_slot *twin = kvr_table_find(&keys->positions, head);
    if (twin) {
        return kvr_fail(error, KVR_EEXIST, "line %zu has the same key",
                        keys->entries.items[twin->value].line);
    }
    kvr_buf_add(&keys->tenants, tenant.data, tenant.size);
    kvr_buf_add(&keys->tenants, "", 1);
    bool ok = !keys->tenants.failed &&
              kvr_table_insert(&keys->positions, head, (uint32_t)keys->entries.count) &&
              KVR_PUSH(keys->entries, entry);
    return ok ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory");
}

static kvr_status add_lines(kvr_keys *keys, const char *path, kvr_text rest, kvr_error *error) {
    for (size_t number = 1; rest.size > 0; number++) {
        kvr_error cause;
        kvr_status status = add_line(keys, kvr_text_cut(&rest, '\n'), number, &cause);
        if (status != KVR_OK) {
            return kvr_fail(error, status, "%s:%zu: %s", path, number, cause.message);
        }
    }
    return KVR_OK;
}

kvr_keys *kvr_keys_load(const char *path, kvr_error *error) {
    kvr_keys *keys = calloc(1, sizeof *keys);
    kvr_buf content = {0};
    kvr_status status = keys ? kvr_buf_read_file(&content, path, MOST_FILE_BYTES, error)
                             : kvr_fail(error, KVR_ENOMEM, "out of memory");
    if (status == KVR_OK) {
        status = add_lines(keys, path, kvr_text_without_bom(kvr_buf_text(&content)), error);
    }
    kvr_buf_free(&content);
    if (status != KVR_OK) {
        kvr_keys_free(keys);
        return NULL;
    }
    return keys;
}

void kvr_keys_free(kvr_keys *keys) {
    if (keys) {
        free(keys->entries.items);
        kvr_table_free(&keys->positions);
        kvr_buf_free(&keys->tenants);
        free(keys);
    }
}

void kvr_keys_swap(kvr_keys *a, kvr_keys *b) {
    kvr_keys held = *a;
    *a = *b;
    *b = held;
}

size_t kvr_keys_count(const kvr_keys *keys) {
    return keys->entries.count;
}

static const char *tenant_of(const kvr_keys *keys, kvr_text key) {
    if (key.size == 0) {
        return NULL;
    }
    unsigned char digest[SHA256_DIGEST_LENGTH];
    const kvr_slot *slot = kvr_table_find(&keys->positions, digest_key(key, digest));
    const key_entry *entry = slot ? &keys->entries.items[slot->value] : NULL;
    return entry && CRYPTO_memcmp(entry->digest, digest, sizeof digest) == 0
               ? keys->tenants.data + entry->tenant
               : NULL;
}

static kvr_text bearer_token(kvr_text header) {
    if (header.size == 0 || !kvr_text_is_nocase(next_word(&header), "Bearer")) {
        return (kvr_text){0};
    }
    kvr_text token = next_word(&header);
    return next_word(&header).size == 0 ? token : (kvr_text){0};
}

const char *kvr_keys_tenant(const kvr_keys *keys, kvr_http_headers headers) {
    const char *tenant = tenant_of(keys, bearer_token(kvr_http_header(headers, "authorization")));
    return tenant ? tenant : tenant_of(keys, kvr_http_header(headers, "x-api-key"));
}

bool kvr_keys_is_key_header(kvr_text name) {
    return kvr_text_is_nocase(name, "authorization") || kvr_text_is_nocase(name, "x-api-key");
}
