/* hit.c: each group gets a bitmap of the positions at which a block that it holds ends. A hit is
 * the largest position that every group accepts. Positions here count units, the gcd of all the
 * rank's block and chunk sizes. */
#include "core/index/hit.h"

#include <string.h>

#include "core/base/bounds.h"
#include "core/index/shared_tier.h"

enum { MAX_POSITION = KVR_MAX_PROMPT_TOKENS };

/* What a group needs for a hit to end at some position, besides the block that ends there. */
typedef struct {
    const uint64_t *held;
    uint32_t stride; /* between its whole blocks or chunks */
    uint32_t tail;   /* how many of the last of those; UINT32_MAX for all */
} need;

/* What is asked of one tier. */
typedef struct {
    need needs[KVR_MAX_GROUPS];
    uint32_t count;
    uint32_t base; /* a faster tier provides everything up to here */
    uint32_t step; /* a hit ends at a multiple of it */
} tier_query;

static bool has(const uint64_t *bits, uint32_t position) {
    return bits[position / 64] >> position % 64 & 1;
}

/* The bits of `position`'s word up to and including its own. */
static uint64_t up_to(uint32_t position) {
    return UINT64_MAX >> (63 - position % 64);
}

static uint32_t highest(uint32_t word, uint64_t bits) {
    return word * 64 + 63 - (uint32_t)__builtin_clzll(bits);
}

/* The lowest multiple of the stride in (from, to] that the group lacks, or something above `to`. */
static uint32_t first_gap(const need *group, uint32_t from, uint32_t to) {
    uint32_t at = (from / group->stride + 1) * group->stride;
    while (at <= to && has(group->held, at)) {
        uint64_t gaps = ~group->held[at / 64] >> at % 64;
        at += group->stride > 1 ? group->stride
                                : (gaps ? (uint32_t)__builtin_ctzll(gaps) : 64 - at % 64);
    }
    return at;
}

/* The highest such multiple, or 0. */
static uint32_t last_gap(const need *group, uint32_t from, uint32_t to) {
    uint32_t at = to / group->stride * group->stride;
    while (at > from && has(group->held, at)) {
        uint64_t gaps = ~group->held[at / 64] & up_to(at); /* position 0 is always one */
        at = group->stride > 1 ? at - group->stride
                               : (gaps ? highest(at / 64, gaps) : at / 64 * 64 - 1);
    }
    return at > from ? at : 0;
}

/* The highest position up to `limit` at which every group holds a block, or 0. */
static uint32_t last_common(const tier_query *query, uint32_t limit) {
    uint64_t mask = up_to(limit);
    for (uint32_t word = limit / 64 + 1; word-- > query->base / 64; mask = UINT64_MAX) {
        for (uint32_t i = 0; i < query->count; i++) {
            mask &= query->needs[i].held[word];
        }
        if (mask != 0) {
            return highest(word, mask);
        }
    }
    return 0;
}

/* The highest gap in a window that ends at `end`, or 0. */
static uint32_t window_gap(const tier_query *query, uint32_t end) {
    for (uint32_t i = 0; i < query->count; i++) {
        const need *group = &query->needs[i];
        if (group->tail != UINT32_MAX) {
            uint32_t whole = end / group->stride;
            uint32_t from = (whole - KVR_MIN(whole, group->tail)) * group->stride;
            uint32_t gap = last_gap(group, KVR_MAX(from, query->base), end);
            if (gap != 0) {
                return gap;
            }
        }
    }
    return 0;
}

/* The longest hit up to `limit`, below which no prefix group has a gap. The base if none. */
static uint32_t longest(const tier_query *query, uint32_t limit) {
    for (uint32_t end = last_common(query, limit); end > query->base;) {
        /* A window with a gap rules out every end from that gap up. */
        uint32_t bad = end % query->step != 0 ? end : window_gap(query, end);
        if (bad == 0) {
            return end;
        }
        end = last_common(query, bad - 1);
    }
    return query->base;
}

/* Under EAGLE the engine must also match one step past the hit's end. */
static uint32_t longest_with_lookahead(const tier_query *query, uint32_t limit) {
    for (uint32_t end = longest(query, limit); end > query->base;) {
        uint32_t before = longest(query, end - query->step);
        if (before + query->step == end) {
            return before;
        }
        end = before;
    }
    return query->base;
}

static uint32_t answer(const kvr_rank *rank, const tier_query *query, uint32_t limit) {
    for (uint32_t i = 0; i < query->count; i++) {
        if (query->needs[i].tail == UINT32_MAX) {
            limit = KVR_MIN(limit, first_gap(&query->needs[i], query->base, limit) - 1);
        }
    }
    return rank->options.lookahead ? longest_with_lookahead(query, limit) : longest(query, limit);
}

/* ---- From a rank's lanes to a query for each tier ---- */

typedef struct {
    const kvr_rank *rank;
    const kvr_shared_tier *shared; /* NULL unless the walk met a store that the rank shares */
    const kvr_rank *writer;        /* then one of the ranks that stored there */
    const kvr_rank *groups_of;     /* the rank; or the writer, if the rank has stored nothing yet */
    const kvr_span *spans;
    uint32_t walk;
    uint32_t unit;  /* in tokens */
    uint32_t limit; /* the highest position that any lane holds */
    uint32_t words; /* in each group's bitmap */
    uint64_t *maps;
} bitmaps;

static void set_span(const bitmaps *work, const kvr_span *span, uint64_t *map) {
    uint32_t unit = work->unit;
    uint32_t first = span->start / unit + 1;
    if (span->block_tokens == unit && span->start % unit == 0 && first <= work->limit) {
        map[first / 64] |= span->blocks << first % 64;
        map[first / 64 + 1] |= span->blocks >> 1 >> (63 - first % 64);
        return;
    }
    for (uint64_t rest = span->blocks; rest != 0; rest &= rest - 1) {
        uint32_t end = span->start + ((uint32_t)__builtin_ctzll(rest) + 1) * span->block_tokens;
        if (end % unit == 0 && end / unit <= work->limit) {
            map[end / unit / 64] |= UINT64_C(1) << end / unit % 64;
        }
    }
}

/* How many lanes may count for the rank: its own, and then those of a shared store. */
static size_t lane_count(const bitmaps *work) {
    return kvr_rank_row_count(work->rank) + (work->shared ? work->shared->lanes.count : 0);
}

/* NULL unless the walk met it. */
static const kvr_lane *lane_at(const bitmaps *work, size_t at) {
    const kvr_block_map *map = work->rank->block_map;
    size_t own = kvr_rank_row_count(work->rank);
    const kvr_lane *lane =
        at < own ? kvr_block_map_lane(map, at)
                 : &work->rank->index->shared.lanes.items[work->shared->lanes.items[at - own]];
    return lane->rank && lane->walk == work->walk ? lane : NULL;
}

static uint32_t chunk_tokens(const bitmaps *work, kvr_tier tier) {
    bool is_shared = work->shared && work->shared->tier == tier;
    return kvr_rank_chunk_tokens(is_shared ? work->writer : work->rank, tier);
}

static void fill_bitmaps(const bitmaps *work, kvr_tier tier) {
    memset(work->maps, 0, work->groups_of->layout.groups.count * work->words * sizeof *work->maps);
    for (size_t i = 0, count = lane_count(work); i < count; i++) {
        const kvr_lane *lane = lane_at(work, i);
        uint32_t group = lane ? lane->group : 0;
        if (!lane || lane->tier != tier ||
            (lane->rank != work->groups_of &&
             !kvr_rank_find_group(work->groups_of, lane->rank->layout.groups.items[group].group_idx,
                                  &group))) {
            continue;
        }
        for (uint32_t at = lane->last_span; at != 0; at = work->spans[at].previous) {
            set_span(work, &work->spans[at], work->maps + (size_t)group * work->words);
        }
    }
}

/* `chunk` is 0 on the GPU. */
static need need_of(const kvr_group_info *group, uint32_t chunk, uint32_t unit) {
    uint64_t size = group->block_size > 0 ? group->block_size : unit;
    uint64_t stride = chunk > 0 ? size / kvr_gcd((uint32_t)size, chunk) * chunk : size;
    need result = {.stride = (uint32_t)KVR_MIN(stride / unit, MAX_POSITION), .tail = UINT32_MAX};
    if (group->rule == KVR_GROUP_STATE) {
        result.tail = 0;
    } else if (group->rule == KVR_GROUP_WINDOW && group->sliding_window > 0) {
        /* The window includes the next token, which only the GPU's count leaves out. */
        uint64_t tokens = group->sliding_window - (chunk == 0);
        result.tail = (uint32_t)KVR_MIN((tokens + stride - 1) / stride, MAX_POSITION);
    }
    return result;
}

/* The hit in tokens, when the faster tiers provide `so_far`. */
static uint32_t hit_on_tier(const bitmaps *work, kvr_tier tier, uint32_t so_far) {
    const kvr_layout *layout = &work->groups_of->layout;
    uint32_t chunk = tier == KVR_TIER_GPU ? 0 : chunk_tokens(work, tier);
    uint32_t step = tier == KVR_TIER_GPU ? layout->grain : chunk;
    if (step == 0) {
        return so_far;
    }
    fill_bitmaps(work, tier);
    tier_query query;
    query.count = 0;
    query.step = step / work->unit;
    query.base = so_far / step * query.step;
    for (size_t i = 0; i < layout->groups.count; i++) {
        if (layout->groups.items[i].rule != KVR_GROUP_IGNORE) {
            query.needs[query.count] = need_of(&layout->groups.items[i], chunk, work->unit);
            query.needs[query.count++].held = work->maps + i * work->words;
        }
    }
    uint32_t tokens = query.count > 0 ? answer(work->rank, &query, work->limit) * work->unit : 0;
    return tokens >= (uint64_t)so_far + step ? tokens : so_far;
}

bool kvr_rank_hit(const kvr_rank *rank, uint32_t walk, const kvr_span *spans, kvr_bits *scratch,
                  uint32_t tokens[KVR_TIER_COUNT]) {
    uint32_t reach[KVR_TIER_COUNT] = {0};
    uint32_t deepest = 0;
    bitmaps work = {.rank = rank, .groups_of = rank, .spans = spans, .walk = walk};
    if (rank->shared_tier && rank->shared_tier->walk == walk) {
        work.shared = rank->shared_tier;
        work.writer = rank->index->shared.lanes.items[work.shared->lanes.items[0]].rank;
        work.groups_of = rank->layout.groups.count > 0 ? rank : work.writer;
    }
    const kvr_layout *layout = &work.groups_of->layout;
    work.unit = layout->grain;
    for (size_t i = 0, count = lane_count(&work); i < count; i++) {
        const kvr_lane *lane = lane_at(&work, i);
        if (lane) {
            reach[lane->tier] = KVR_MAX(reach[lane->tier], lane->reach);
            deepest = KVR_MAX(deepest, lane->reach);
            work.unit = kvr_gcd(work.unit, chunk_tokens(&work, lane->tier));
        }
    }
    memset(tokens, 0, KVR_TIER_COUNT * sizeof *tokens);
    if (work.unit == 0 || layout->lost_group) {
        return true;
    }
    work.limit = KVR_MIN(deepest / work.unit, MAX_POSITION);
    work.words = work.limit / 64 + 2;
    if (!KVR_RESERVE(*scratch, layout->groups.count * work.words)) {
        return false;
    }
    work.maps = scratch->items;
    uint32_t so_far = 0;
    for (kvr_tier tier = KVR_TIER_GPU; tier < KVR_TIER_COUNT; tier++) {
        so_far = tokens[tier] = reach[tier] > so_far ? hit_on_tier(&work, tier, so_far) : so_far;
    }
    return true;
}
