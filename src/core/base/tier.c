/* tier.c: the names of tiers, and the media that stand for them. */
#include "core/base/array.h"
#include "core/base/text.h"

#define MEDIUM(name, tier)                                                                         \
    { {name, sizeof(name) - 1}, tier }

static const struct {
    kvr_text name;
    kvr_tier tier;
} media[] = {
    MEDIUM("", KVR_TIER_GPU),
    MEDIUM("DEVICE", KVR_TIER_GPU),
    MEDIUM("CPU", KVR_TIER_CPU),
    MEDIUM("CPU_PINNED", KVR_TIER_CPU),
    MEDIUM("CPU_TIER1", KVR_TIER_CPU),
    MEDIUM("STORAGE", KVR_TIER_DISK),
    MEDIUM("CPU_TIER2", KVR_TIER_DISK),
    MEDIUM("DISK", KVR_TIER_DISK),
    MEDIUM("NVME", KVR_TIER_DISK),
    MEDIUM("EXTERNAL", KVR_TIER_EXTERNAL),
    MEDIUM("NETWORK", KVR_TIER_EXTERNAL),
    MEDIUM("REMOTE", KVR_TIER_EXTERNAL),
    MEDIUM("SHARED", KVR_TIER_EXTERNAL),
};

const char *kvr_tier_name(kvr_tier tier) {
    static const char *const names[] = {"gpu", "cpu", "disk", "external"};
    return (size_t)tier < KVR_COUNT(names) ? names[tier] : "unknown";
}

bool kvr_medium_tier(kvr_text medium, kvr_tier *tier) {
    if (kvr_text_is(medium, "GPU")) { /* nearly every event; this compiles to two comparisons */
        *tier = KVR_TIER_GPU;
        return true;
    }
    for (size_t i = 0; i < KVR_COUNT(media); i++) {
        if (kvr_text_equal(medium, media[i].name)) {
            *tier = media[i].tier;
            return true;
        }
    }
    return false;
}
