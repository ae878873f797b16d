/* text.h: making, comparing and copying kvr_text. */
#ifndef KVR_CORE_BASE_TEXT_H
#define KVR_CORE_BASE_TEXT_H

#include <string.h>

#include "kvroute.h"

/* The two arguments of a "%.*s". */
#define KVR_TEXT_ARG(text) (int)(text).size, (text).data ? (text).data : ""

/* NULL gives an absent text. */
static inline kvr_text kvr_text_of(const char *string) {
    return (kvr_text){string, string ? strlen(string) : 0};
}

/* An absent text equals an empty one. */
static inline bool kvr_text_equal(kvr_text a, kvr_text b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

static inline bool kvr_text_is(kvr_text text, const char *string) {
    return kvr_text_equal(text, kvr_text_of(string));
}

static inline bool kvr_text_starts(kvr_text text, const char *prefix) {
    size_t size = strlen(prefix);
    return text.size >= size && kvr_text_equal((kvr_text){text.data, size}, kvr_text_of(prefix));
}

/* Drops UTF-8's byte order mark from the start, if it is there. */
static inline kvr_text kvr_text_without_bom(kvr_text text) {
    return kvr_text_starts(text, "\xef\xbb\xbf") ? (kvr_text){text.data + 3, text.size - 3} : text;
}

/* At most `size` bytes of it. The cut never falls inside a UTF-8 character. */
static inline kvr_text kvr_text_truncate(kvr_text text, size_t size) {
    if (size >= text.size) {
        return text;
    }
    while (size > 0 && (text.data[size] & 0xc0) == 0x80) {
        size--;
    }
    return (kvr_text){text.data, size};
}

/* Ignores ASCII case. */
bool kvr_text_is_nocase(kvr_text text, const char *string);

/* Returns a terminated copy for the caller to free, or NULL if memory ran out. */
char *kvr_text_dup(kvr_text text);

/* Copies `text` to `*room`, and moves that past it. An empty text comes back absent. */
kvr_text kvr_text_copy(kvr_text text, char **room);

/* Returns a copy of `pairs` for the caller to free, or NULL if memory ran out. An empty name or
 * value stays present. The same block takes each of `texts`, a list that NULL ends, which then
 * point into it. */
kvr_pair *kvr_pairs_copy(const kvr_pair *pairs, uint32_t count, kvr_text *const *texts);

/* XXH3 of its bytes. */
uint64_t kvr_text_hash(kvr_text text, uint64_t seed);

/* Reads decimal digits and nothing else. False if the number needs over 64 bits. */
bool kvr_text_to_u64(kvr_text text, uint64_t *value);

/* Returns the one of `count` names that `word` is probably a misspelling of, or NULL. */
const char *kvr_text_suggest(kvr_text word, const char *const *names, size_t count);

#endif
