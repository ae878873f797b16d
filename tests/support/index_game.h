/* index_game.h: plays the same random events to the index and to the naive model. It covers
 * groups, tiers, chunks, holes, duplicates, orphans, clears, restarts and saving. */
#ifndef KVR_SUPPORT_INDEX_GAME_H
#define KVR_SUPPORT_INDEX_GAME_H

#include "kvroute.h"

typedef struct {
    uint64_t hits[KVR_TIER_COUNT]; /* answers in which the tier added something */
    uint64_t hybrid_hits;
    kvr_error mismatch; /* empty if the two agreed throughout, and the index ended empty */
} game_report;

/* Each byte of `moves` is one choice. Adds to the report's counts. */
void play_index_game(const uint8_t *moves, size_t size, game_report *report);

#endif
