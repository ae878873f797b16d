#include "core/base/assets.h"

#include <string.h>

kvr_text kvr_asset_find(const char *path) {
    for (size_t i = 0; i < kvr_asset_count; i++) {
        if (strcmp(kvr_assets[i].path, path) == 0) {
            return kvr_assets[i].content;
        }
    }
    return (kvr_text){0};
}
