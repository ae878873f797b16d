/* load.h: an engine's load, read from its Prometheus text or from SGLang's /v1/loads. */
#ifndef KVR_PROBE_LOAD_H
#define KVR_PROBE_LOAD_H

#include "core/base/array.h"
#include "kvroute.h"

/* NaN means unknown. */
typedef struct {
    uint32_t dp_rank;
    double running;
    double waiting;
    double kv_usage;
    double capacity_tokens;
} kvr_rank_load;

/* Zeroed, it is ready. Free it with `free(load.ranks.items)`. */
typedef struct {
    KVR_ARRAY(kvr_rank_load) ranks;
    double started_s; /* when the engine's process began, or NaN */
    bool asleep;
} kvr_engine_load;

/* Replaces the content of `load`. Lines that it cannot read are skipped. */
void kvr_engine_load_read(kvr_engine_load *load, kvr_text metrics);

/* Likewise for /v1/loads. It keeps what comes before a mistake. */
void kvr_engine_load_read_json(kvr_engine_load *load, kvr_text reply);

#endif
