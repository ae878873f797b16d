/* hit.c: each group gets a bitmap of the positions at which a block that it holds ends. A hit is
 * the largest position that every group accepts. Positions here count units, the gcd of all the
 * rank's block and chunk sizes. */
#include "core/index/hit.h"

#include <string.h>

#include "core/base/bounds.h"

enum { MAX_POSITION = KVR_MAX_PROMPT_TOKENS };

/* What a group needs for a hit to end at some position, besides the block that ends there. */
typedef struct {
    const uint64_t *held;
    uint32_t stride; /* between its whole blocks or chunks */
    uint32_t tail;   /* how many of the last of those; UINT32_MAX for all */
} need;

/* The question on one tier. */
typedef struct {
    need needs[KVR_MAX_GROUPS];
    uint32_t count;
    uint32_t base; /* a faster tier provides everything up to here */
    uint32_t step; /* a hit ends at a multiple of it */
} question;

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
static uint32_t last_common(const question *asked, uint32_t limit) {
    uint64_t mask = up_to(limit);
    for (uint32_t word = limit / 64 + 1; word-- > asked->base / 64; mask = UINT64_MAX) {
        for (uint32_t i = 0; i < asked->count; i++) {
            mask &= asked->needs[i].held[word];
        }
        if (mask != 0) {
            return highest(word, mask);
        }
    }
    return 0;
}

/* The highest gap in a window that ends at `end`, or 0. */
static uint32_t window_gap(const question *asked, uint32_t end) {
    for (uint32_t i = 0; i < asked->count; i++) {
        const need *group = &asked->needs[i];
        if (group->tail != UINT32_MAX) {
            uint32_t whole = end / group->stride;
            uint32_t from = (whole - KVR_MIN(whole, group->tail)) * group->stride;
            uint32_t gap = last_gap(group, KVR_MAX(from, asked->base), end);
            if (gap != 0) {
                return gap;
            }
        }
    }
    return 0;
}

/* The longest hit up to `limit`, below which no prefix group has a gap. The base if none. */
static uint32_t longest(const question *asked, uint32_t limit) {
    for (uint32_t end = last_common(asked, limit); end > asked->base;) {
        /* A window with a gap rules out every end from that gap up. */
        uint32_t bad = end % asked->step != 0 ? end : window_gap(asked, end);
        if (bad == 0) {
            return end;
        }
        end = last_common(asked, bad - 1);
    }
    return asked->base;
}

/* Under EAGLE the engine must also match one step past the hit's end. */
static uint32_t longest_with_lookahead(const question *asked, uint32_t limit) {
    for (uint32_t end = longest(asked, limit); end > asked->base;) {
        uint32_t before = longest(asked, end - asked->step);
        if (before + asked->step == end) {
            return before;
        }
        end = before;
    }
    return asked->base;
}

static uint32_t answer(const kvr_rank *rank, const question *asked, uint32_t limit) {
    for (uint32_t i = 0; i < asked->count; i++) {
        if (asked->needs[i].tail == UINT32_MAX) {
            limit = KVR_MIN(limit, first_gap(&asked->needs[i], asked->base, limit) - 1);
        }
    }
    return rank->options.lookahead ? longest_with_lookahead(asked, limit) : longest(asked, limit);
}

/* ---- From a rank's lanes to questions ---- */

typedef struct {
    const kvr_rank *rank;
    const kvr_span *spans;
    uint32_t walk;
    uint32_t unit;  /* in tokens */
    uint32_t limit; /* the highest position that any lane holds */
    uint32_t words; /* in each group's bitmap */
    uint64_t *maps;
} canvas;

static void paint_span(const canvas *page, const kvr_span *span, uint64_t *map) {
    uint32_t unit = page->unit;
    uint32_t first = span->start / unit + 1;
    if (span->block_tokens == unit && span->start % unit == 0 && first <= page->limit) {
        map[first / 64] |= span->blocks << first % 64;
        map[first / 64 + 1] |= span->blocks >> 1 >> (63 - first % 64);
        return;
    }
    for (uint64_t rest = span->blocks; rest != 0; rest &= rest - 1) {
        uint32_t end = span->start + ((uint32_t)__builtin_ctzll(rest) + 1) * span->block_tokens;
        if (end % unit == 0 && end / unit <= page->limit) {
            map[end / unit / 64] |= UINT64_C(1) << end / unit % 64;
        }
    }
}

static void paint(const canvas *page, kvr_tier tier) {
    const kvr_shelf *shelf = page->rank->shelf;
    memset(page->maps, 0, page->rank->layout.groups.count * page->words * sizeof *page->maps);
    for (uint32_t row = 0; row < shelf->rows.count; row++) {
        const kvr_lane *lane = kvr_shelf_lane(shelf, row);
        if (lane->rank && lane->walk == page->walk && lane->tier == tier) {
            for (uint32_t at = lane->last_span; at != 0; at = page->spans[at].previous) {
                paint_span(page, &page->spans[at], page->maps + (size_t)lane->group * page->words);
            }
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
static uint32_t hit_on_tier(const canvas *page, kvr_tier tier, uint32_t so_far) {
    const kvr_layout *layout = &page->rank->layout;
    uint32_t chunk = tier == KVR_TIER_GPU ? 0 : kvr_rank_chunk_tokens(page->rank, tier);
    uint32_t step = tier == KVR_TIER_GPU ? layout->grain : chunk;
    if (step == 0) {
        return so_far;
    }
    paint(page, tier);
    question asked;
    asked.count = 0;
    asked.step = step / page->unit;
    asked.base = so_far / step * asked.step;
    for (size_t i = 0; i < layout->groups.count; i++) {
        if (layout->groups.items[i].rule != KVR_GROUP_IGNORE) {
            asked.needs[asked.count] = need_of(&layout->groups.items[i], chunk, page->unit);
            asked.needs[asked.count++].held = page->maps + i * page->words;
        }
    }
    uint32_t tokens = asked.count > 0 ? answer(page->rank, &asked, page->limit) * page->unit : 0;
    return tokens >= (uint64_t)so_far + step ? tokens : so_far;
}

bool kvr_rank_hit(const kvr_rank *rank, uint32_t walk, const kvr_span *spans, kvr_bits *scratch,
                  uint32_t tokens[KVR_TIER_COUNT]) {
    uint32_t reach[KVR_TIER_COUNT] = {0};
    uint32_t deepest = 0;
    canvas page = {.rank = rank, .spans = spans, .walk = walk, .unit = rank->layout.grain};
    for (uint32_t row = 0; row < rank->shelf->rows.count; row++) {
        const kvr_lane *lane = kvr_shelf_lane(rank->shelf, row);
        if (lane->rank && lane->walk == walk) {
            reach[lane->tier] = KVR_MAX(reach[lane->tier], lane->reach);
            deepest = KVR_MAX(deepest, lane->reach);
            page.unit = kvr_gcd(page.unit, kvr_rank_chunk_tokens(rank, lane->tier));
        }
    }
    memset(tokens, 0, KVR_TIER_COUNT * sizeof *tokens);
    if (page.unit == 0 || rank->layout.lost_group) {
        return true;
    }
    page.limit = KVR_MIN(deepest / page.unit, MAX_POSITION);
    page.words = page.limit / 64 + 2;
    if (!KVR_RESERVE(*scratch, rank->layout.groups.count * page.words)) {
        return false;
    }
    page.maps = scratch->items;
    uint32_t so_far = 0;
    for (kvr_tier tier = KVR_TIER_GPU; tier < KVR_TIER_COUNT; tier++) {
        so_far = tokens[tier] = reach[tier] > so_far ? hit_on_tier(&page, tier, so_far) : so_far;
    }
    return true;
}
