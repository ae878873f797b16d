#include "support/naive.h"

#include <string.h>

const char *const naive_adapters[NAIVE_IDENTITIES] = {NULL, "sql", NULL};
const char *const naive_salts[NAIVE_IDENTITIES] = {NULL, NULL, "red"};

/* Hashes that are equal modulo PASSAGES stand for the same tokens. */
enum { PASSAGES = NAIVE_PROMPTS * (NAIVE_TOKENS + 1), NOBODY = NAIVE_IDENTITIES };

/* Each prompt leaves prompt 0 at this token: at once, inside a block, and past a run's end. */
static const uint32_t branches[NAIVE_PROMPTS] = {0, 0, 21, 72};

uint32_t naive_token(uint32_t prompt, uint32_t position) {
    return position < branches[prompt] ? position % 5 : prompt * 10 + position % 5;
}

uint64_t naive_hash(uint32_t identity, uint32_t twin, uint32_t prompt, uint32_t end) {
    prompt = end <= branches[prompt] ? 0 : prompt;
    return ((identity * NAIVE_TWINS + twin) * NAIVE_PROMPTS + prompt) * (NAIVE_TOKENS + 1) + end;
}

static uint32_t gcd(uint32_t a, uint32_t b) {
    uint32_t divisor = KVR_MAX(a, b);
    while (divisor > 0 && (a % divisor != 0 || b % divisor != 0)) {
        divisor--;
    }
    return divisor;
}

static uint32_t ceiling(uint32_t tokens, uint32_t size) {
    return (tokens + size - 1) / size;
}

/* ---- Events ---- */

static bool lists_blocks(const kvr_change *store) {
    const kvr_event *event = store->event;
    return store->action == KVR_DO_STORE && store->rule != KVR_GROUP_IGNORE &&
           event->token_count > 0 && event->token_count == event->hash_count * event->block_size &&
           (store->tier == KVR_TIER_GPU || !event->has_group);
}

static bool is_main(const kvr_change *store) {
    return lists_blocks(store) && store->tier == KVR_TIER_GPU && store->rule == KVR_GROUP_PREFIX;
}

/* Returns true if the store places its hashes. A page shorter than the tier's chunks does not. */
static bool learn(naive_rank *rank, const kvr_change *store) {
    const kvr_event *event = store->event;
    uint32_t group = event->group_idx;
    rank->groups[group].seen = true;
    rank->groups[group].rule = store->rule;
    rank->groups[group].window = event->sliding_window;
    if (store->tier == KVR_TIER_GPU) {
        rank->groups[group].size = KVR_MAX(rank->groups[group].size, event->block_size);
        rank->grain = gcd(rank->grain, event->block_size);
    } else if (event->token_count > 0 && store->rule != KVR_GROUP_IGNORE) {
        kvr_chunking *chunking = &rank->chunking[store->tier];
        if (lists_blocks(store) && chunking->stated && event->block_size < chunking->tokens) {
            return false;
        }
        chunking->tokens =
            lists_blocks(store) ? event->block_size : gcd(chunking->tokens, event->token_count);
        chunking->stated = true;
    }
    return lists_blocks(store);
}

static bool has_copies(const naive_block *block) {
    static const naive_block unknown;
    return memcmp(block->copies, unknown.copies, sizeof unknown.copies) != 0;
}

/* Whether the tier has the tokens of `hash` under that identity, by whatever hash. */
static bool tier_holds(const naive_rank *rank, kvr_tier tier, uint32_t identity, uint64_t hash) {
    for (uint64_t i = hash % PASSAGES; i < NAIVE_BLOCKS; i += PASSAGES) {
        const naive_block *block = &rank->blocks[i];
        const uint32_t *copies = block->copies[0][tier]; /* pages have no other group */
        if (block->state == NAIVE_PLACED && block->identity == identity &&
            copies[0] + copies[1] > 0) {
            return true;
        }
    }
    return false;
}

/* The identity of the one recent prompt that starts as the page does and lacks it, or NOBODY. */
static uint32_t owner_of(const naive_rank *rank, const kvr_change *page) {
    uint32_t owner = NOBODY;
    for (size_t i = 0; i < KVR_RECENT_ROOTS; i++) {
        uint64_t hash = rank->recent.hashes[i];
        const naive_block *root = &rank->blocks[hash];
        if (root->state == NAIVE_PLACED && hash % PASSAGES == page->event->hashes[0] % PASSAGES &&
            (naive_adapters[root->identity] != NULL) == (page->event->lora_name.size > 0) &&
            !tier_holds(rank, page->tier, root->identity, hash)) {
            if (owner != NOBODY && owner != root->identity) {
                return NOBODY;
            }
            owner = root->identity;
        }
    }
    return owner;
}

/* What a first page without a salt follows, on a rank that has seen salts. */
static naive_block root_of_page(naive_rank *rank, const kvr_change *page) {
    naive_block *block = &rank->blocks[page->event->hashes[0]];
    if (block->state == NAIVE_PLACED && (block->placer != page->tier || !has_copies(block))) {
        return *block;
    }
    uint32_t owner = owner_of(rank, page);
    if (block->state == NAIVE_PLACED && block->identity != owner) {
        block->state = NAIVE_OPAQUE; /* two salts may now share the hash */
        owner = NOBODY;
    }
    return owner == NOBODY ? (naive_block){.state = NAIVE_OPAQUE}
                           : (naive_block){.state = NAIVE_PLACED, .identity = owner};
}

/* What the first block of a prompt follows. */
static naive_block root_of(naive_rank *rank, const kvr_change *store) {
    const kvr_event *event = store->event;
    bool is_salted = event->cache_salt.size > 0;
    if (store->tier != KVR_TIER_GPU && !is_salted && rank->has_salts) {
        return root_of_page(rank, store);
    }
    if (store->tier == KVR_TIER_GPU && event->opaque_count < event->hash_count) {
        uint64_t *recent = rank->recent.hashes;
        rank->has_salts |= is_salted;
        if (recent[0] != event->hashes[0]) {
            memmove(recent + 1, recent, (KVR_RECENT_ROOTS - 1) * sizeof *recent);
            recent[0] = event->hashes[0];
        }
    }
    uint32_t identity = event->lora_name.size > 0 ? 1 : is_salted ? 2 : 0;
    return (naive_block){.state = NAIVE_PLACED, .identity = identity};
}

static void place(naive_rank *rank, const kvr_change *store) {
    const kvr_event *event = store->event;
    naive_block before = event->has_parent ? rank->blocks[event->parent] : root_of(rank, store);
    for (uint32_t i = 0; i < event->hash_count; i++) {
        naive_block *block = &rank->blocks[event->hashes[i]];
        before.state = i < event->hash_count - event->opaque_count ? before.state : NAIVE_OPAQUE;
        bool particular = before.state == NAIVE_OPAQUE || naive_salts[before.identity];
        bool overrules = store->tier < block->placer && (store->tier == KVR_TIER_GPU || particular);
        if (before.state != NAIVE_UNPLACED && (block->state == NAIVE_UNPLACED || overrules)) {
            block->state = before.state;
            block->identity = before.identity;
            block->placer = store->tier;
        }
        before = *block;
    }
}

static void count_copies(naive_rank *rank, const kvr_rank_options *options,
                         const kvr_change *change) {
    const kvr_event *event = change->event;
    bool as_set = options->copies_as_set && change->tier == KVR_TIER_GPU;
    for (uint32_t i = 0; i < event->hash_count; i++) {
        naive_block *block = &rank->blocks[event->hashes[i]];
        uint32_t *copies =
            &block->copies[event->group_idx][change->tier][event->ownership.size > 0];
        if (change->action == KVR_DO_REMOVE) {
            *copies -= *copies > 0;
            continue;
        }
        *copies = as_set ? 1 : *copies + 1;
        if (change->tier != KVR_TIER_GPU && event->token_count == 0 &&
            block->state == NAIVE_PLACED) {
            kvr_chunking *chunking = &rank->chunking[change->tier];
            chunking->tokens =
                gcd(chunking->tokens, (uint32_t)(event->hashes[i] % (NAIVE_TOKENS + 1)));
            chunking->ends++;
        }
    }
}

static void forget(naive_rank *rank) {
    for (size_t i = 0; i < NAIVE_BLOCKS; i++) {
        naive_block *block = &rank->blocks[i];
        if (block->state != NAIVE_UNPLACED && !has_copies(block)) {
            *block = (naive_block){0};
        }
    }
}

static void apply_stretch(naive_rank *rank, const kvr_rank_options *options,
                          const kvr_change *changes, uint32_t count) {
    bool only_main = true;
    bool places[NAIVE_CHANGES] = {0};
    for (uint32_t i = 0; i < count; i++) {
        if (changes[i].action == KVR_DO_STORE) {
            places[i] = learn(rank, &changes[i]);
            only_main &= is_main(&changes[i]) || changes[i].rule == KVR_GROUP_IGNORE;
        }
    }
    for (uint32_t i = 0; !only_main && i < 2 * count; i++) {
        if (places[i % count] && is_main(&changes[i % count]) == (i < count)) {
            place(rank, &changes[i % count]);
        }
    }
    for (uint32_t i = 0; i < count; i++) {
        if (places[i]) {
            place(rank, &changes[i]);
        }
        if (changes[i].rule != KVR_GROUP_IGNORE) {
            count_copies(rank, options, &changes[i]);
        }
    }
    forget(rank);
}

static void clear(naive_rank *rank, bool gpu_only) {
    for (size_t i = 0; i < NAIVE_BLOCKS; i++) {
        for (size_t group = 0; group < NAIVE_GROUPS; group++) {
            memset(rank->blocks[i].copies[group], 0,
                   (gpu_only ? 1 : KVR_TIER_COUNT) * sizeof rank->blocks[i].copies[group][0]);
        }
    }
    forget(rank);
}

void naive_apply(naive_rank *rank, const kvr_rank_options *options, const kvr_change *changes,
                 uint32_t count) {
    uint32_t first = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (changes[i].action == KVR_DO_CLEAR) {
            apply_stretch(rank, options, changes + first, i - first);
            clear(rank, options->clear_gpu_only);
            first = i + 1;
        }
    }
    apply_stretch(rank, options, changes + first, count - first);
}

/* ---- Answers ---- */

typedef struct {
    const naive_rank *rank;
    uint32_t identity;
    uint32_t prompt;
    kvr_tier tier;
    uint32_t chunk; /* 0 on the GPU */
    uint32_t base;
} question;

static bool holds(const question *asked, uint32_t group, uint32_t end) {
    for (uint32_t i = 0; i < NAIVE_IDENTITIES * NAIVE_TWINS; i++) {
        const naive_block *block =
            &asked->rank->blocks[naive_hash(i / NAIVE_TWINS, i % NAIVE_TWINS, asked->prompt, end)];
        const uint32_t *copies = block->copies[group][asked->tier];
        if (block->state == NAIVE_PLACED && block->identity == asked->identity &&
            copies[0] + copies[1] > 0) {
            return true;
        }
    }
    return false;
}

static bool accepts(const question *asked, uint32_t group, uint32_t end) {
    kvr_group_rule rule = asked->rank->groups[group].rule;
    if (!asked->rank->groups[group].seen || rule == KVR_GROUP_IGNORE) {
        return true;
    }
    uint32_t size = KVR_MAX(asked->rank->groups[group].size, 1);
    uint32_t stride = size;
    while (asked->chunk > 0 && stride % asked->chunk != 0) {
        stride += size;
    }
    uint32_t window = asked->rank->groups[group].window - (asked->chunk == 0);
    uint32_t needed = rule == KVR_GROUP_STATE    ? 0
                      : rule == KVR_GROUP_WINDOW ? ceiling(window, stride)
                                                 : NAIVE_TOKENS;
    bool ok = holds(asked, group, end);
    for (uint32_t at = end / stride * stride; ok && at > asked->base && needed-- > 0;
         at -= stride) {
        ok = holds(asked, group, at);
    }
    return ok;
}

static uint32_t longest(const question *asked, uint32_t step, uint32_t length) {
    for (uint32_t end = length / step * step; end > asked->base; end -= step) {
        bool held = false;
        bool accepted = true;
        for (uint32_t group = 0; accepted && group < NAIVE_GROUPS; group++) {
            held |= holds(asked, group, end);
            accepted = accepts(asked, group, end);
        }
        if (held && accepted) {
            return end;
        }
    }
    return 0;
}

void naive_hit(const naive_rank *rank, uint32_t identity, uint32_t prompt, uint32_t length,
               uint32_t tokens[KVR_TIER_COUNT]) {
    question asked = {.rank = rank, .identity = identity, .prompt = prompt};
    uint32_t hit = rank->grain > 0 ? longest(&asked, rank->grain, length) : 0;
    tokens[KVR_TIER_GPU] = hit;
    for (asked.tier = KVR_TIER_CPU; asked.tier < KVR_TIER_COUNT; asked.tier++) {
        const kvr_chunking *chunking = &rank->chunking[asked.tier];
        asked.chunk = chunking->tokens;
        if (asked.chunk > 0 &&
            (chunking->stated || chunking->ends >= 16 || asked.chunk == rank->grain)) {
            asked.base = hit / asked.chunk * asked.chunk;
            uint32_t further = longest(&asked, asked.chunk, length);
            hit = further >= hit + asked.chunk ? further : hit;
        }
        tokens[asked.tier] = hit;
    }
}

void naive_count(const naive_rank *rank, uint64_t blocks[KVR_TIER_COUNT]) {
    for (size_t i = 0; i < NAIVE_BLOCKS; i++) {
        for (size_t group = 0; group < NAIVE_GROUPS; group++) {
            for (size_t tier = 0; tier < KVR_TIER_COUNT; tier++) {
                const uint32_t *copies = rank->blocks[i].copies[group][tier];
                blocks[tier] += (uint64_t)(copies[0] > 0) + (copies[1] > 0);
            }
        }
    }
}
