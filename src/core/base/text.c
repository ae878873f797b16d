#include "core/base/text.h"

#include <stdlib.h>

#include "core/base/hash.h"

enum { LONGEST_WORD = 64 };

static int lower(char c) {
    return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
}

bool kvr_text_is_nocase(kvr_text text, const char *string) {
    for (size_t i = 0; i < text.size; i++) {
        if (string[i] == '\0' || lower(text.data[i]) != lower(string[i])) {
            return false;
        }
    }
    return string[text.size] == '\0';
}

char *kvr_text_dup(kvr_text text) {
    char *copy = malloc(text.size + 1);
    if (!copy) {
        return NULL;
    }
    if (text.size > 0) {
        memcpy(copy, text.data, text.size);
    }
    copy[text.size] = '\0';
    return copy;
}

kvr_text kvr_text_copy(kvr_text text, char **room) {
    if (text.size == 0) {
        return (kvr_text){0};
    }
    kvr_text copy = {memcpy(*room, text.data, text.size), text.size};
    *room += text.size;
    return copy;
}

static kvr_text copy_present(kvr_text text, char **room) {
    return text.size > 0 ? kvr_text_copy(text, room) : kvr_text_of("");
}

kvr_pair *kvr_pairs_copy(const kvr_pair *pairs, uint32_t count, kvr_text *const *texts) {
    size_t size = count * sizeof *pairs;
    for (uint32_t i = 0; i < count; i++) {
        size += pairs[i].name.size + pairs[i].value.size;
    }
    for (size_t i = 0; texts[i]; i++) {
        size += texts[i]->size;
    }
    kvr_pair *copies = malloc(size + 1);
    if (!copies) {
        return NULL;
    }
    char *room = (char *)(copies + count);
    for (uint32_t i = 0; i < count; i++) {
        copies[i].name = copy_present(pairs[i].name, &room);
        copies[i].value = copy_present(pairs[i].value, &room);
    }
    for (size_t i = 0; texts[i]; i++) {
        *texts[i] = kvr_text_copy(*texts[i], &room);
    }
    return copies;
}

uint64_t kvr_text_hash(kvr_text text, uint64_t seed) {
    return kvr_hash(text.size > 0 ? text.data : "", text.size, seed);
}

bool kvr_text_to_u64(kvr_text text, uint64_t *value) {
    uint64_t sum = 0;
    for (size_t i = 0; i < text.size; i++) {
        unsigned digit = (unsigned)(text.data[i] - '0');
        if (digit > 9 || __builtin_mul_overflow(sum, 10, &sum) ||
            __builtin_add_overflow(sum, digit, &sum)) {
            return false;
        }
    }
    *value = sum;
    return text.size > 0;
}

/* Levenshtein's distance, ignoring case. `word` has at most LONGEST_WORD bytes. */
static size_t distance(kvr_text word, const char *name) {
    size_t row[LONGEST_WORD + 1];
    for (size_t j = 0; j <= word.size; j++) {
        row[j] = j;
    }
    for (; *name; name++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= word.size; j++) {
            size_t replace = diagonal + (lower(word.data[j - 1]) != lower(*name));
            size_t skip = (row[j] < row[j - 1] ? row[j] : row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = replace < skip ? replace : skip;
        }
    }
    return row[word.size];
}

const char *kvr_text_suggest(kvr_text word, const char *const *names, size_t count) {
    if (word.size > LONGEST_WORD) {
        return NULL;
    }
    const char *best = NULL;
    size_t least = (word.size < 4 ? 1 : 2 + word.size / 8) + 1;
    for (size_t i = 0; i < count; i++) {
        size_t edits = distance(word, names[i]);
        if (edits < least) {
            least = edits;
            best = names[i];
        }
    }
    return best;
}
