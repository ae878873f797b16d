/* assets.h: files built into the binaries, so that they run from anywhere.
 * They are lua/, policies/ and the assets folders under src/, named by their path in the project.
 */
#ifndef KVR_CORE_BASE_ASSETS_H
#define KVR_CORE_BASE_ASSETS_H

#include "kvroute.h"

typedef struct {
    const char *path;
    kvr_text content; /* followed by a terminator */
} kvr_asset;

/* Sorted by path. The build generates them. */
extern const kvr_asset kvr_assets[];
extern const size_t kvr_asset_count;

/* Returns an absent text if there is no such file. */
kvr_text kvr_asset_find(const char *path);

#endif
