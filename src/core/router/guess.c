#include "core/router/guess.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/base/hash.h"
#include "core/base/sorted.h"

enum {
    FIRST_STEP_BYTES = 16 * KVR_BYTES_PER_TOKEN,
    STEPS_PER_DOUBLING = 16,
    MAX_PIECE_STEPS = 1024, /* past this many, the end of a piece of text gets no mark */
    EXPIRY_SLICE = 32
};

/* `uses` counts the guesser's guesses that end at this mark, and its holds on the next ones. */
typedef struct {
    kvr_guesser *guesser;
    size_t uses;
} hold;

typedef struct mark {
    struct mark *parent;
    uint64_t key;
    hold *holds; /* at first `&one` */
    uint32_t count;
    uint32_t capacity;
    hold one;
} mark;

struct kvr_guess {
    kvr_link link;
    kvr_list *queue; /* NULL until it is kept */
    kvr_guesser *guesser;
    mark *tip;
    kvr_trail_kind kind;
    double due_s;
};

kvr_guesser *kvr_guesser_new(void) {
    kvr_guesser *guesser = calloc(1, sizeof *guesser);
    if (guesser) {
        guesser->uses = 1;
    }
    return guesser;
}

void kvr_guesser_release(kvr_guesser *guesser) {
    if (guesser && --guesser->uses == 0) {
        free(guesser);
    }
}

/* ---- Trails ---- */

static size_t next_mark(size_t bytes) {
    size_t power = (size_t)1 << (63 - __builtin_clzll(bytes | 1));
    size_t step = KVR_MAX(power / STEPS_PER_DOUBLING, FIRST_STEP_BYTES);
    return (bytes / step + 1) * step;
}

/* Marking the end of each message is what tells two chats with one system prompt apart.
 * Without memory the trail is shorter. */
static void trace(kvr_trail *trail, const kvr_text *pieces, uint32_t count, bool mark_ends) {
    uint64_t chain = mark_ends;
    trail->count = 0;
    size_t bytes = 0;
    for (uint32_t i = 0; i < count; i++) {
        for (size_t done = 0; done < pieces[i].size;) {
            size_t goal = next_mark(bytes);
            size_t size = KVR_MIN(goal - bytes, pieces[i].size - done);
            chain = kvr_hash_pair(chain, kvr_hash(pieces[i].data + done, size, 0));
            done += size;
            bytes += size;
            kvr_step step = {chain, (uint32_t)((bytes - 1) / KVR_BYTES_PER_TOKEN + 1)};
            bool marked = bytes == goal || (mark_ends && trail->count < MAX_PIECE_STEPS);
            if (marked && !KVR_PUSH(*trail, step)) {
                return;
            }
        }
    }
}

void kvr_trails_make(kvr_trails *trails, const kvr_request *request) {
    const kvr_prompt *prompt = &request->prompt;
    kvr_text tokens = {(const char *)prompt->tokens, prompt->token_count * sizeof *prompt->tokens};
    trace(&trails->by[KVR_BY_TOKENS], &tokens, 1, false);
    trace(&trails->by[KVR_BY_TEXT], request->texts, request->text_count, true);
}

void kvr_trails_free(kvr_trails *trails) {
    for (int kind = 0; kind < KVR_TRAIL_KINDS; kind++) {
        free(trails->by[kind].items);
    }
    *trails = (kvr_trails){0};
}

static mark *find_mark(const kvr_guesses *all, const kvr_trail *trail, uint64_t seed, size_t at) {
    return kvr_table_get(&all->marks, trail->items[at].key ^ seed);
}

/* How many of the trail's steps have a mark. Those come first, so they can be bisected. */
static size_t known_steps(const kvr_guesses *all, const kvr_trail *trail, uint64_t seed) {
    KVR_LOWER_BOUND(step, trail->count, find_mark(all, trail, seed, step));
    return step;
}

void kvr_guesses_match_too(kvr_guesses *all, const kvr_trails *trails, kvr_trail_kind kind) {
    const kvr_trail *trail = &trails->by[kind];
    uint64_t seed = trails->seed;
    size_t depth = known_steps(all, trail, seed);
    uint32_t credited = 0; /* whoever holds a mark also holds those before it */
    for (const mark *at = depth > 0 ? find_mark(all, trail, seed, depth - 1) : NULL;
         at && depth-- > 0; at = at->parent) {
        for (uint32_t i = 0; at->count > credited && i < at->count; i++) {
            kvr_guesser *guesser = at->holds[i].guesser;
            if (guesser->lookup != all->lookup) {
                guesser->lookup = all->lookup;
                memset(guesser->tokens, 0, sizeof guesser->tokens);
            }
            guesser->tokens[kind] = KVR_MAX(guesser->tokens[kind], trail->items[depth].tokens);
        }
        credited = at->count;
    }
}

void kvr_guesses_match(kvr_guesses *all, const kvr_trails *trails) {
    all->lookup++;
    kvr_guesses_match_too(all, trails, KVR_BY_TOKENS);
    kvr_guesses_match_too(all, trails, KVR_BY_TEXT);
}

/* ---- Holds ---- */

static hold *find_hold(const mark *at, const kvr_guesser *guesser) {
    for (uint32_t i = 0; i < at->count; i++) {
        if (at->holds[i].guesser == guesser) {
            return &at->holds[i];
        }
    }
    return NULL;
}

static size_t mark_bytes(const mark *at) {
    return sizeof *at + (at->capacity > 1 ? at->capacity * sizeof(hold) : 0);
}

static mark *add_mark(kvr_guesses *all, mark *parent, uint64_t key) {
    mark *added = malloc(sizeof *added);
    if (!added || !kvr_table_put(&all->marks, key, added)) {
        free(added);
        return NULL;
    }
    *added = (mark){.parent = parent, .key = key, .holds = &added->one, .capacity = 1};
    all->heap_bytes += mark_bytes(added);
    return added;
}

static bool add_hold(kvr_guesses *all, mark *at, kvr_guesser *guesser) {
    if (at->count == at->capacity) {
        hold *holds = realloc(at->capacity > 1 ? at->holds : NULL, 2 * sizeof *holds * at->count);
        if (!holds) {
            return false;
        }
        if (at->capacity == 1) {
            holds[0] = at->one;
        }
        all->heap_bytes -= mark_bytes(at);
        at->holds = holds;
        at->capacity *= 2;
        all->heap_bytes += mark_bytes(at);
    }
    at->holds[at->count++] = (hold){guesser, 1};
    return true;
}

/* Takes one use of the trail's end for the guesser, and returns how far it got. */
static mark *take_trail(kvr_guesses *all, const kvr_trail *trail, uint64_t seed,
                        kvr_guesser *guesser) {
    size_t depth = known_steps(all, trail, seed);
    mark *tip = depth > 0 ? find_mark(all, trail, seed, depth - 1) : NULL;
    for (; tip && depth > 0; tip = tip->parent, depth--) {
        hold *held = find_hold(tip, guesser);
        if (held) {
            held->uses++;
            break;
        }
    }
    for (; depth < trail->count; depth++) { /* each new hold inherits the use of the one before */
        mark *next = find_mark(all, trail, seed, depth);
        next = next ? next : add_mark(all, tip, trail->items[depth].key ^ seed);
        if (!next || next->parent != tip || !add_hold(all, next, guesser)) {
            break;
        }
        tip = next;
    }
    return tip;
}

static void release_trail(kvr_guesses *all, mark *at, const kvr_guesser *guesser) {
    for (hold *held; at && (held = find_hold(at, guesser)) && --held->uses == 0;) {
        mark *parent = at->parent;
        *held = at->holds[--at->count];
        if (at->count == 0) {
            all->heap_bytes -= mark_bytes(at);
            kvr_table_delete(&all->marks, at->key);
            free(at->capacity > 1 ? at->holds : NULL);
            free(at);
        }
        at = parent;
    }
}

/* ---- Guesses ---- */

/* Takes the oldest guess off the queue, if it is due by then. */
static kvr_guess *take_due(kvr_list *queue, double now_s) {
    kvr_guess *guess = queue->first ? KVR_OWNER(queue->first, kvr_guess, link) : NULL;
    if (!guess || guess->due_s > now_s) {
        return NULL;
    }
    kvr_list_remove(queue, queue->first);
    guess->queue = NULL;
    return guess;
}

static void enqueue(kvr_guess *guess, kvr_list *queue, double due_s) {
    if (guess->queue) {
        kvr_list_remove(guess->queue, &guess->link);
    }
    guess->queue = queue;
    guess->due_s = due_s;
    kvr_list_append(queue, &guess->link);
}

void kvr_guess_drop(kvr_guesses *all, kvr_guess *guess) {
    if (!guess) {
        return;
    }
    if (guess->queue) {
        kvr_list_remove(guess->queue, &guess->link);
    }
    release_trail(all, guess->tip, guess->guesser);
    kvr_guesser_release(guess->guesser);
    all->count--;
    all->heap_bytes -= sizeof *guess;
    free(guess);
}

/* Returns false if none has been kept. */
static bool drop_oldest(kvr_guesses *all) {
    kvr_guess *guess = take_due(all->lasting.first ? &all->lasting : &all->brief, INFINITY);
    kvr_guess_drop(all, guess);
    return guess != NULL;
}

kvr_guess *kvr_guess_new(kvr_guesses *all, kvr_guesser *guesser, const kvr_trails *trails,
                         kvr_trail_kind kind) {
    kvr_guess *guess = trails->by[kind].count > 0 ? malloc(sizeof *guess) : NULL;
    if (!guess) {
        return NULL;
    }
    *guess = (kvr_guess){.guesser = guesser,
                         .tip = take_trail(all, &trails->by[kind], trails->seed, guesser),
                         .kind = kind};
    guesser->uses++;
    all->count++;
    all->heap_bytes += sizeof *guess;
    while (kvr_guesses_bytes(all) > all->max_bytes) {
        if (!drop_oldest(all)) {
            kvr_guess_drop(all, guess);
            return NULL;
        }
    }
    return guess;
}

void kvr_guess_keep(kvr_guesses *all, kvr_guess *guess, double now_s) {
    if (guess && guess->kind == KVR_BY_TEXT) { /* no event speaks of text */
        enqueue(guess, &all->lasting, now_s + all->lasting_s);
    } else if (guess) {
        enqueue(guess, &all->brief, now_s + all->brief_s);
    }
}

/* Blindness is judged when a brief guess ends, as the prompt's own stores may be the first sign. */
bool kvr_guesses_expire(kvr_guesses *all, double now_s) {
    for (int i = 0; i < EXPIRY_SLICE; i++) {
        kvr_guess *brief = take_due(&all->brief, now_s);
        kvr_guess *guess = brief ? brief : take_due(&all->lasting, now_s);
        if (!guess) {
            return false;
        }
        if (brief && brief->guesser->blind) {
            enqueue(brief, &all->lasting, brief->due_s - all->brief_s + all->lasting_s);
        } else {
            kvr_guess_drop(all, guess);
        }
    }
    return true;
}

void kvr_guesses_free(kvr_guesses *all) {
    while (drop_oldest(all)) {
    }
}
