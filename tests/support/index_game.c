#include "support/index_game.h"

#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/index/restore.h"
#include "core/index/save.h"
#include "support/naive.h"
#include "support/scene.h"

enum { RANKS = 3, MAX_EVENTS = NAIVE_CHANGES };

typedef struct {
    kvr_group_rule rule;
    uint32_t size;
    uint32_t window;
} group_plan;

typedef struct {
    kvr_rank *real;
    naive_rank model;
    kvr_rank_options options;
    group_plan groups[NAIVE_GROUPS];
    uint32_t group_count;
    uint32_t chunk; /* a multiple of every block size */
} player;

typedef struct {
    kvr_reader moves;
    game_report *report;
    kvr_index *index;
    player players[RANKS];
    uint32_t tokens[NAIVE_PROMPTS][NAIVE_TOKENS];
    kvr_change changes[MAX_EVENTS];
    kvr_event events[MAX_EVENTS];
    uint64_t hashes[MAX_EVENTS][NAIVE_TOKENS];
    uint32_t count;
} game;

/* Some tokens of a prompt. */
typedef struct {
    uint32_t identity;
    uint32_t twin;
    uint32_t prompt;
    uint32_t start;
    uint32_t end;
} passage;

static uint32_t choose(game *play, uint32_t options) {
    return (uint32_t)kvr_read_uint(&play->moves, 1) % KVR_MAX(options, 1);
}

static bool rarely(game *play) {
    return choose(play, 8) == 7;
}

static void plan(game *play, player *who) {
    who->group_count = choose(play, 2) ? 1 : 1 + choose(play, NAIVE_GROUPS);
    uint32_t dense = choose(play, who->group_count);
    uint32_t size = 1U << choose(play, 3);
    bool mixed = choose(play, 3) == 2;
    for (uint32_t i = 0; i < who->group_count; i++) {
        who->groups[i] = (group_plan){i == dense ? KVR_GROUP_PREFIX : choose(play, 4),
                                      size << (mixed && choose(play, 2)), 1 + choose(play, 24)};
    }
    who->chunk = size * (mixed ? 2 : 1) * (1 + choose(play, 3));
    who->options = (kvr_rank_options){.copies_as_set = who->group_count == 1 && rarely(play),
                                      .clear_gpu_only = choose(play, 2)};
}

/* ---- Events ---- */

static passage pick_passage(game *play, uint32_t unit) {
    passage part = {.identity = choose(play, 2) ? 0 : choose(play, NAIVE_IDENTITIES)};
    part.twin = rarely(play);
    part.prompt = choose(play, NAIVE_PROMPTS);
    uint32_t units = NAIVE_TOKENS / unit;
    uint32_t first = choose(play, 2) ? 0 : choose(play, units);
    part.start = first * unit;
    part.end = (first + 1 + choose(play, units - first)) * unit;
    return part;
}

/* Adds a dense event about the passage, in blocks of `size`. */
static kvr_event *add_event(game *play, const player *who, uint32_t group, passage part,
                            uint32_t size, kvr_change change) {
    uint64_t *hashes = play->hashes[play->count];
    kvr_event *event = &play->events[play->count];
    *event = (kvr_event){.hashes = hashes,
                         .group_idx = group,
                         .has_group = true,
                         .has_parent = part.start > 0,
                         .parent = naive_hash(part.identity, part.twin, part.prompt, part.start),
                         .tokens = play->tokens[part.prompt] + part.start,
                         .token_count = part.end - part.start,
                         .block_size = size,
                         .sliding_window = who->groups[group].window,
                         .ownership = kvr_text_of(rarely(play) ? "other" : NULL),
                         .lora_name = kvr_text_of(naive_adapters[part.identity]),
                         .cache_salt = kvr_text_of(naive_salts[part.identity])};
    for (uint32_t end = part.start + size; end <= part.end; end += size) {
        hashes[event->hash_count++] = naive_hash(part.identity, part.twin, part.prompt, end);
    }
    change.event = event;
    change.rule = who->groups[group].rule;
    play->changes[play->count++] = change;
    return event;
}

/* A sparse window that is finer than another group is placed by counting back, which the model
 * leaves out. */
static bool may_be_sparse(const player *who, const group_plan *group) {
    bool finer = false;
    for (uint32_t i = 0; i < who->group_count; i++) {
        finer |= who->groups[i].size > group->size;
    }
    return group->rule == KVR_GROUP_STATE || (group->rule == KVR_GROUP_WINDOW && !finer);
}

static void store_on_gpu(game *play, const player *who) {
    passage part = pick_passage(play, who->chunk);
    uint32_t opaque_tokens = rarely(play) && part.twin ? who->chunk : 0;
    for (uint32_t i = 0; i < who->group_count; i++) {
        const group_plan *group = &who->groups[i];
        kvr_event *event =
            add_event(play, who, i, part, group->size, (kvr_change){.action = KVR_DO_STORE});
        if (may_be_sparse(who, group) && choose(play, 2)) {
            uint32_t skipped = 1 + choose(play, event->hash_count);
            event->hashes += skipped;
            event->hash_count -= skipped;
        }
        event->opaque_count = KVR_MIN(event->hash_count, opaque_tokens / group->size);
    }
}

static void offload(game *play, const player *who) {
    passage part = pick_passage(play, who->chunk);
    kvr_change change = {.action = KVR_DO_STORE, .tier = KVR_TIER_CPU + choose(play, 3)};
    bool pages = who->group_count == 1 && choose(play, 2);
    bool described = !pages && rarely(play);
    part.end = described ? part.start + who->chunk : part.end;
    for (uint32_t i = 0; i < who->group_count; i++) {
        uint32_t size = pages || described ? who->groups[i].size : who->chunk;
        kvr_event *event = add_event(play, who, i, part, size, change);
        event->has_group = !pages;
        event->token_count = pages || described ? event->token_count : 0;
        event->cache_salt = rarely(play) ? (kvr_text){0} : event->cache_salt;
    }
}

static void evict(game *play, const player *who) {
    uint32_t group = choose(play, who->group_count);
    uint32_t size = who->groups[group].size;
    passage part = pick_passage(play, size);
    part.start = choose(play, 3) ? part.end - size : part.start;
    kvr_change change = {.action = KVR_DO_REMOVE};
    change.tier = choose(play, 2) ? KVR_TIER_GPU : choose(play, KVR_TIER_COUNT);
    add_event(play, who, group, part, size, change);
}

/* ---- Comparing ---- */

static void compare_hits(game *play) {
    uint32_t identity = choose(play, 2) ? 0 : choose(play, NAIVE_IDENTITIES);
    uint32_t which = choose(play, NAIVE_PROMPTS);
    kvr_prompt prompt = {.tokens = play->tokens[which],
                         .token_count = NAIVE_TOKENS - choose(play, 2) * choose(play, NAIVE_TOKENS),
                         .lora_name = kvr_text_of(naive_adapters[identity]),
                         .cache_salt = kvr_text_of(naive_salts[identity])};
    const kvr_hit *hits = NULL;
    uint32_t count = 0;
    if (kvr_index_match(play->index, kvr_text_of("m"), &prompt, &hits, &count) != KVR_OK) {
        kvr_error_set(&play->report->mismatch, "a match failed");
    }
    for (const player *who = play->players; who < play->players + RANKS; who++) {
        kvr_hit found = {0};
        for (uint32_t i = 0; i < count; i++) {
            found = hits[i].rank == who->real ? hits[i] : found;
        }
        uint32_t wanted[KVR_TIER_COUNT];
        naive_hit(&who->model, identity, which, prompt.token_count, wanted);
        for (kvr_tier tier = 0; tier < KVR_TIER_COUNT; tier++) {
            play->report->hits[tier] += wanted[tier] > (tier > 0 ? wanted[tier - 1] : 0);
            if (found.tokens[tier] != wanted[tier]) {
                kvr_error_set(&play->report->mismatch, "on the %s tier the index has %u, not %u",
                              kvr_tier_name(tier), found.tokens[tier], wanted[tier]);
            }
        }
        play->report->hybrid_hits += who->group_count > 1 && wanted[KVR_TIER_GPU] > 0;
    }
}

static void compare_counts(game *play) {
    uint64_t wanted[KVR_TIER_COUNT] = {0};
    for (const player *who = play->players; who < play->players + RANKS; who++) {
        naive_count(&who->model, wanted);
    }
    kvr_index_stats stats;
    kvr_index_get_stats(play->index, &stats);
    if (memcmp(stats.blocks, wanted, sizeof wanted) != 0) {
        kvr_error_set(&play->report->mismatch, "the counts of blocks differ");
    }
}

static void sweep_all(game *play) {
    while (kvr_index_tick(play->index, 0)) {
    }
}

/* ---- Moves ---- */

static void send_batch(game *play, player *who, bool may_clear) {
    bool gpu_cleared = false;
    play->count = 0;
    for (uint32_t left = 1 + choose(play, 4); left > 0 && !gpu_cleared; left--) {
        uint32_t kind = choose(play, 64);
        if (kind == 63 && may_clear) {
            play->changes[play->count++] = (kvr_change){.action = KVR_DO_CLEAR};
            gpu_cleared = who->options.clear_gpu_only;
        } else {
            (kind < 18 ? store_on_gpu : kind < 32 ? offload : evict)(play, who);
        }
    }
    naive_apply(&who->model, &who->options, play->changes, play->count);
    kvr_rank_apply(who->real, play->changes, play->count);
    compare_hits(play);
    if (gpu_cleared) { /* until the sweep the index still knows the places of cleared blocks */
        sweep_all(play);
    }
}

/* Batches come during the save, and the restored rank must be as it was before them. */
static void save_and_restore(game *play, player *who) {
    naive_rank *before = malloc(sizeof *before);
    *before = who->model;
    kvr_rank_saver saver = {0};
    kvr_rank_saver_begin(&saver, who->real);
    for (uint32_t left = choose(play, 4); left > 0; left--) {
        send_batch(play, who, false);
    }
    while (kvr_rank_saver_step(&saver)) {
    }
    before->recent = who->model.recent; /* which is neither saved nor reset */
    who->model = *before;
    kvr_rank *spare = kvr_rank_new(play->index, who->real->model_tree, NULL);
    kvr_reader in = {.rest = kvr_buf_text(&saver.out)};
    kvr_rank_reader reader;
    kvr_rank_reader_begin(&reader, spare, &in, 0);
    while (kvr_rank_reader_step(&reader)) {
    }
    if (reader.status != KVR_OK || in.rest.size > 0) {
        kvr_error_set(&play->report->mismatch, "a rank could not be saved and restored");
    }
    kvr_rank_take_over(who->real, spare);
    kvr_rank_reader_free(&reader);
    kvr_index_remove_rank(play->index, spare);
    kvr_rank_saver_free(&saver);
    free(before);
}

static void replace_engine(game *play, player *who) {
    if (who->real) {
        kvr_index_remove_rank(play->index, who->real);
    }
    memset(&who->model, 0, sizeof who->model);
    plan(play, who);
    who->real = kvr_index_add_rank(play->index, kvr_text_of("m"), &who->options);
}

static void move(game *play) {
    player *who = &play->players[choose(play, RANKS)];
    uint32_t kind = choose(play, 64);
    if (kind == 63) {
        replace_engine(play, who);
    } else if (kind == 62) {
        save_and_restore(play, who);
    } else if (kind == 61) {
        compare_counts(play);
    } else if (kind >= 56) {
        kvr_index_tick(play->index, 0);
    } else {
        send_batch(play, who, true);
    }
    compare_hits(play);
}

void play_index_game(const uint8_t *moves, size_t size, game_report *report) {
    game *play = calloc(1, sizeof *play);
    if (!play || !(play->index = kvr_index_new(0))) {
        abort();
    }
    play->moves.rest = (kvr_text){(const char *)moves, size};
    play->report = report;
    for (uint32_t i = 0; i < NAIVE_PROMPTS * NAIVE_TOKENS; i++) {
        play->tokens[i / NAIVE_TOKENS][i % NAIVE_TOKENS] =
            naive_token(i / NAIVE_TOKENS, i % NAIVE_TOKENS);
    }
    for (player *who = play->players; who < play->players + RANKS; who++) {
        replace_engine(play, who);
    }
    while (!play->moves.failed && report->mismatch.message[0] == '\0') {
        move(play);
    }
    for (player *who = play->players; who < play->players + RANKS; who++) {
        kvr_index_remove_rank(play->index, who->real);
    }
    sweep_all(play);
    kvr_index_stats stats;
    kvr_index_get_stats(play->index, &stats);
    if (stats.runs > 0 || stats.bytes > 0) {
        kvr_error_set(&report->mismatch, "the empty index still holds memory");
    }
    kvr_index_free(play->index);
    free(play);
}
