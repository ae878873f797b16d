/* rank.h: the index, and what it knows of each rank: its cache groups, chunk sizes and block map.
 */
#ifndef KVR_CORE_INDEX_RANK_H
#define KVR_CORE_INDEX_RANK_H

#include "core/base/log.h"
#include "core/index/block_map.h"

enum { KVR_UNTAGGED_S = 600, KVR_RECENT_ROOTS = 64 };

/* How a host, disk or external tier cuts prompts into chunks. */
typedef struct {
    uint32_t tokens; /* the gcd of all evidence so far */
    uint32_t ends;   /* how many chunk ends that rests on */
    bool stated;     /* an event or a setting gave a size outright */
} kvr_chunking;

/* What a rank's events taught. It lasts until the engine restarts. */
typedef struct {
    KVR_ARRAY(kvr_group_info) groups; /* a block size of 0: not yet seen on the GPU */
    kvr_chunking chunking[KVR_TIER_COUNT];
    uint32_t grain; /* the gcd of all GPU block sizes */
    kvr_shape shape;
    bool mixed_shapes;
    bool lost_group;      /* one could not be recorded, so no hit is sure */
    bool has_salts;       /* some prompt on its GPU had one */
    kvr_echo echo;        /* of tags */
    bool echoes_sessions; /* of clients, which SGLang does though it is sent no tag */
    double untagged_s;    /* when it last stored for a request that no router tagged */
} kvr_layout;

static inline void kvr_layout_note_shape(kvr_layout *layout, kvr_shape shape) {
    layout->mixed_shapes |= layout->shape != 0 && layout->shape != shape;
    layout->shape = shape;
}

typedef struct kvr_shared_tier kvr_shared_tier;

struct kvr_rank {
    /* The answer to query number `query`. */
    uint64_t query;
    uint32_t tokens[KVR_TIER_COUNT];
    uint32_t walk;
    uint32_t text_guess; /* for the last digest that was matched */

    uint64_t resident_tokens;
    double evicted_age_s;
    kvr_index *index;
    kvr_model_tree *model_tree;
    kvr_block_map *block_map; /* NULL while it is empty */
    kvr_layout layout;
    kvr_rank_options options;
    kvr_link link;
    kvr_shared_tier *shared_tier; /* NULL unless it shares a store */
    const bool *unproved;         /* while true, what it stored there credits no other rank */
    /* The hashes of the first blocks of the prompts that its GPU stored last. */
    uint64_t recent_roots[KVR_RECENT_ROOTS];
    uint32_t root_count;
    kvr_list savers; /* under way */
    uint64_t stores;
    uint64_t orphan_stores;
    double recent_stores; /* these two decay */
    double recent_orphans;
};

typedef struct kvr_matcher kvr_matcher;

struct kvr_index {
    kvr_index_shared shared;
    kvr_list ranks;
    kvr_table shared_tiers;
    kvr_matcher *matcher;
    uint64_t query;
    uint64_t max_bytes;
    uint64_t shed_blocks;
    double now_s;
    double next_expiry_s;
    kvr_limiter medium_warning;
    kvr_limiter shed_warning;
};

static inline uint32_t kvr_gcd(uint32_t a, uint32_t b) {
    while (b != 0 && b != a) {
        uint32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static inline void kvr_index_set_time(kvr_index *index, double now_s) {
    index->now_s = now_s;
    double stamp = now_s * KVR_STAMPS_PER_S;
    index->shared.stamp = stamp > 0 && stamp < 0x1p63 ? (uint32_t)(uint64_t)stamp : 0;
}

/* As kvr_index_add_rank. */
kvr_rank *kvr_rank_new(kvr_index *index, kvr_model_tree *model_tree,
                       const kvr_rank_options *options);

/* Empties the rank, and forgets its layout. */
void kvr_rank_restart(kvr_rank *rank);

/* Obeys the engine's AllBlocksCleared. */
void kvr_rank_clear(kvr_rank *rank);

/* Takes the place away from each of its blocks that is the adapter's, as if its parent were
 * unknown. */
void kvr_rank_forget_adapter(kvr_rank *rank, kvr_text lora_name);

/* Retires the lanes that are due, and returns when the next one will be. */
double kvr_rank_expire(kvr_rank *rank);

/* Gives the position of a group. False if the rank has never stored in it. */
bool kvr_rank_find_group(const kvr_rank *rank, uint32_t group_idx, uint32_t *position);

/* Records what a store says of its group. False, with `lost_group` set, if there is no room. */
bool kvr_rank_learn_group(kvr_rank *rank, const kvr_event *store, kvr_tier tier,
                          kvr_group_rule rule, uint32_t *position);

/* The block size of its first prefix group, or else the grain. 0 until one is known. */
uint32_t kvr_rank_block_size(const kvr_rank *rank);

/* The tier's chunk size, or 0 while the evidence could still make it smaller. */
uint32_t kvr_rank_chunk_tokens(const kvr_rank *rank, kvr_tier tier);

/* Makes sure that there is a block map. False if memory ran out. */
bool kvr_rank_open(kvr_rank *rank);

/* Adds a lane with this tier, group, class and birth. False if there is no room. */
bool kvr_rank_add_lane(kvr_rank *rank, kvr_lane lane, uint32_t *row);

/* Updates what is derived from the lanes and the layout. Call it after changing either. */
void kvr_rank_refresh(kvr_rank *rank);

/* Adds the rank's blocks to `blocks`, by tier. */
void kvr_rank_count_blocks(const kvr_rank *rank, uint64_t blocks[KVR_TIER_COUNT]);

static inline uint32_t kvr_rank_row_count(const kvr_rank *rank) {
    return rank->block_map ? (uint32_t)rank->block_map->rows.count : 0;
}

/* The block that its engine calls `hash`, or NULL. */
static inline const kvr_entry *kvr_rank_entry(const kvr_rank *rank, uint64_t hash) {
    return rank->block_map ? kvr_table_find(&rank->block_map->entries, hash) : NULL;
}

static inline void kvr_rank_note_untagged(kvr_rank *rank) {
    rank->layout.untagged_s = rank->index->now_s;
}

/* Whether it stored untagged blocks so lately that it may well hold them. */
static inline bool kvr_rank_has_untagged(const kvr_rank *rank) {
    return rank->index->now_s < rank->layout.untagged_s + KVR_UNTAGGED_S;
}

/* Whether its recent stores were mostly orphans. */
static inline bool kvr_rank_is_blind(const kvr_rank *rank) {
    return 2 * rank->recent_orphans > rank->recent_stores;
}

#endif
