/* pages.h: offloaded pages that have tokens and hashes of their own, such as LMCache's chunks. */
#ifndef KVR_CORE_INDEX_PAGES_H
#define KVR_CORE_INDEX_PAGES_H

#include "core/index/change.h"

/* A page that spans several GPU blocks takes the place of the last of them, so that every tier of
 * a prompt lies on one path. Returns the size of those blocks, or 0 if it does not. */
static inline uint32_t kvr_page_step(const kvr_rank *rank, const kvr_event *page) {
    uint32_t size = kvr_rank_block_size(rank);
    bool spans = size > 0 && page->block_size > size && page->block_size % size == 0;
    return spans && !page->lookahead_ends ? size : 0;
}

/* The GPU has stored the start of a prompt. */
static inline void kvr_pages_note_root(kvr_rank *rank, const kvr_event *store) {
    rank->layout.has_salts |= store->cache_salt.size > 0;
    if (rank->recent_roots[rank->root_count % KVR_RECENT_ROOTS] != store->hashes[0]) {
        rank->recent_roots[++rank->root_count % KVR_RECENT_ROOTS] = store->hashes[0];
    }
}

/* LMCache keys its chunks by a salt that it does not publish. A prompt's first page follows the
 * GPU's store of the same tokens, which does. This finds that store's salt, which may be none.
 *
 * False unless exactly one recent prompt fits. The page then credits nobody, and neither does an
 * earlier page with its hash, as a removal could mean either. */
bool kvr_pages_find_salt(kvr_rank *rank, const kvr_change *page, kvr_text *salt);

#endif
