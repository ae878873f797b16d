/* guess.h: where prompts were sent, for when no event says what a worker holds.
 *
 * A prompt, as tokens or as text, leaves a trail of marks: chained hashes of ever longer prefixes,
 * about 6% apart. Marks form a trie, and each lists the workers whose guesses pass through it. */
#ifndef KVR_CORE_ROUTER_GUESS_H
#define KVR_CORE_ROUTER_GUESS_H

#include "core/base/array.h"
#include "core/base/list.h"
#include "core/base/table.h"
#include "kvroute.h"

enum { KVR_BYTES_PER_TOKEN = 4 };

typedef enum { KVR_BY_TOKENS, KVR_BY_TEXT, KVR_TRAIL_KINDS } kvr_trail_kind;

/* Refcounted owner of a worker's guesses. Replacing it invalidates them all in O(1). */
typedef struct {
    uint64_t lookup; /* the last one that met it */
    uint32_t tokens[KVR_TRAIL_KINDS];
    uint32_t uses;
    bool blind; /* events will not confirm its guesses */
} kvr_guesser;

typedef struct {
    uint64_t key;
    uint32_t tokens;
} kvr_step;

typedef KVR_ARRAY(kvr_step) kvr_trail;

/* One prompt's trails. Zeroed, it has none. */
typedef struct {
    kvr_trail by[KVR_TRAIL_KINDS];
    uint64_t seed; /* only equal seeds match. It can be changed without hashing again */
} kvr_trails;

typedef struct kvr_guess kvr_guess;

/* Zero it, and set the first three fields. */
typedef struct {
    uint64_t max_bytes;
    double brief_s;
    double lasting_s;
    kvr_table marks;
    kvr_list brief; /* both in order of expiry */
    kvr_list lasting;
    uint64_t lookup;
    uint64_t count;
    size_t heap_bytes;
} kvr_guesses;

/* Every guess must have been kept or dropped. */
void kvr_guesses_free(kvr_guesses *all);

static inline size_t kvr_guesses_bytes(const kvr_guesses *all) {
    return all->heap_bytes + all->marks.bytes;
}

/* NULL if memory ran out. */
kvr_guesser *kvr_guesser_new(void);

/* Accepts NULL. */
void kvr_guesser_release(kvr_guesser *guesser);

/* Hashes the request's tokens and texts, reusing the memory of `trails`. It leaves `seed` alone.
 * Without memory a trail is shorter. */
void kvr_trails_make(kvr_trails *trails, const kvr_request *request);
void kvr_trails_free(kvr_trails *trails);

/* Finds how much of the prompt each guesser was sent before. Read the result with kvr_guessed. */
void kvr_guesses_match(kvr_guesses *all, const kvr_trails *trails);

/* Adds one more trail's result to that of the last match. */
void kvr_guesses_match_too(kvr_guesses *all, const kvr_trails *trails, kvr_trail_kind kind);

/* The guesser's share of the last match. Accepts NULL. */
static inline uint32_t kvr_guessed(const kvr_guesses *all, const kvr_guesser *guesser,
                                   kvr_trail_kind kind) {
    return guesser && guesser->lookup == all->lookup ? guesser->tokens[kind] : 0;
}

/* Records that the guesser was sent the prompt. The guess stays until it is kept or dropped.
 * NULL if the prompt is too short, or there is no room. */
kvr_guess *kvr_guess_new(kvr_guesses *all, kvr_guesser *guesser, const kvr_trails *trails,
                         kvr_trail_kind kind);

/* The engine has the prompt now, so the guess starts to age. Both accept NULL. */
void kvr_guess_keep(kvr_guesses *all, kvr_guess *guess, double now_s);
void kvr_guess_drop(kvr_guesses *all, kvr_guess *guess);

/* Does one slice, and returns true if more is due. */
bool kvr_guesses_expire(kvr_guesses *all, double now_s);

#endif
