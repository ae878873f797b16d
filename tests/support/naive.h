/* naive.h: the matching rules at their plainest, for the index to be compared with.
 *
 * The world has a few prompts that branch from one another. A block is named by what it really
 * stands for, so the model needs no tree and hashes no token. */
#ifndef KVR_SUPPORT_NAIVE_H
#define KVR_SUPPORT_NAIVE_H

#include "core/index/change.h"

enum {
    NAIVE_PROMPTS = 4,
    NAIVE_TOKENS = 144,
    NAIVE_IDENTITIES = 3,
    NAIVE_TWINS = 2, /* an engine can have two hashes for the same tokens */
    NAIVE_GROUPS = 4,
    NAIVE_CLASSES = 2,
    NAIVE_CHANGES = 4 * NAIVE_GROUPS, /* in one batch, at most */
    NAIVE_BLOCKS = NAIVE_IDENTITIES * NAIVE_TWINS * NAIVE_PROMPTS * (NAIVE_TOKENS + 1)
};

/* Identity 0 is plain, 1 has an adapter and 2 has a salt. */
extern const char *const naive_adapters[NAIVE_IDENTITIES];
extern const char *const naive_salts[NAIVE_IDENTITIES];

typedef struct {
    enum { NAIVE_UNPLACED, NAIVE_PLACED, NAIVE_OPAQUE } state;
    uint32_t identity; /* as placed, which a store that leaves out its salt gets wrong */
    kvr_tier placer;
    uint32_t copies[NAIVE_GROUPS][KVR_TIER_COUNT][NAIVE_CLASSES];
} naive_block;

/* The first blocks of the prompts that the GPU stored last, newest first. */
typedef struct {
    uint64_t hashes[KVR_RECENT_ROOTS];
} naive_roots;

/* Zeroed, it has just restarted. */
typedef struct {
    naive_block blocks[NAIVE_BLOCKS];
    struct {
        bool seen;
        kvr_group_rule rule;
        uint32_t size;
        uint32_t window;
    } groups[NAIVE_GROUPS];
    kvr_chunking chunking[KVR_TIER_COUNT];
    uint32_t grain;
    bool has_salts;
    naive_roots recent;
} naive_rank;

uint32_t naive_token(uint32_t prompt, uint32_t position);

/* The engine's hash of the block that ends after `end` tokens. */
uint64_t naive_hash(uint32_t identity, uint32_t twin, uint32_t prompt, uint32_t end);

void naive_apply(naive_rank *rank, const kvr_rank_options *options, const kvr_change *changes,
                 uint32_t count);

/* Fills `tokens` as in kvr_hit, for the first `length` tokens of a prompt. */
void naive_hit(const naive_rank *rank, uint32_t identity, uint32_t prompt, uint32_t length,
               uint32_t tokens[KVR_TIER_COUNT]);

/* Adds to `blocks` as in kvr_index_stats. */
void naive_count(const naive_rank *rank, uint64_t blocks[KVR_TIER_COUNT]);

#endif
