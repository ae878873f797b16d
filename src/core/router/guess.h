/* guess.h: where prompts were sent, for when no event says what a worker holds.
 *
 * A prompt, as tokens or as text, leaves a trail of marks: chained hashes of ever longer prefixes,
 * about 6% apart. Marks form a trie, and each lists the workers whose guesses pass through it. */
#ifndef KVR_ROUTER_GUESS_H
#define KVR_ROUTER_GUESS_H

#include "core/base/array.h"
#include "core/base/list.h"
#include "core/base/table.h"
#include "kvroute.h"

enum { KVR_BYTES_PER_TOKEN = 4 };

typedef enum { KVR_BY_TOKENS, KVR_BY_TEXT, KVR_TRAIL_KINDS } kvr_trail_kind;

/* A worker's claim to its guesses. Ending it voids them all at once. */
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
typedef struct kvr_guess kvr_guess;

/* Zero it, and set the first three fields. */
typedef struct {
    uint64_t max_bytes;
    double brief_s;
    double lasting_s;
    kvr_table marks;
    kvr_list brief; /* both in order of expiry */
    kvr_list lasting;
    kvr_trail trails[KVR_TRAIL_KINDS]; /* of the last lookup */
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

/* Finds how much of the request each guesser was sent before. Only equal seeds match. */
void kvr_guesses_look_up(kvr_guesses *all, const kvr_request *request, uint64_t seed);

/* The guesser's share of the last lookup. Accepts NULL. */
static inline uint32_t kvr_guessed(const kvr_guesses *all, const kvr_guesser *guesser,
                                   kvr_trail_kind kind) {
    return guesser && guesser->lookup == all->lookup ? guesser->tokens[kind] : 0;
}

/* Records the last lookup's prompt. The guess stays until it is kept or dropped.
 * NULL if the prompt is too short, or there is no room. */
kvr_guess *kvr_guess_add(kvr_guesses *all, kvr_guesser *guesser, kvr_trail_kind kind);

/* The engine has the prompt now, so the guess starts to age. Both accept NULL. */
void kvr_guess_keep(kvr_guesses *all, kvr_guess *guess, double now_s);
void kvr_guess_drop(kvr_guesses *all, kvr_guess *guess);

/* Does one slice, and returns true if more is due. */
bool kvr_guesses_expire(kvr_guesses *all, double now_s);

#endif
