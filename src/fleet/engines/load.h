/* load.h: an engine's own figures, and reading them from its Prometheus text. */
#ifndef KVR_FLEET_ENGINES_LOAD_H
#define KVR_FLEET_ENGINES_LOAD_H

#include "fleet/engines/facts.h"

enum { KVR_MAX_ENGINE_METRICS = 64, KVR_MAX_ACTIVE_ADAPTERS = 256 };

/* What a series means. */
typedef enum {
    KVR_FIGURE_RUNNING,
    KVR_FIGURE_WAITING,
    KVR_FIGURE_KV_USAGE,
    KVR_FIGURE_CAPACITY,
    KVR_FIGURE_CACHE_CONFIG, /* its labels give the capacity */
    KVR_FIGURE_SLEEP_STATE,
    KVR_FIGURE_ADAPTERS, /* its labels list adapters, and its value is when they were in use */
    KVR_FIGURE_STARTED
} kvr_load_figure;

typedef struct {
    const char *name;
    kvr_load_figure figure;
} kvr_series;

/* NaN means unknown. */
typedef struct {
    uint32_t dp_rank;
    double running;
    double waiting;
    double kv_usage;
    double capacity_tokens;
} kvr_rank_load;

typedef struct {
    uint64_t name_hash;
    double used_s;
} kvr_adapter_use;

/* Zeroed, it is ready. */
typedef struct {
    KVR_ARRAY(kvr_rank_load) ranks;
    kvr_engine_kind kind; /* whose series these were */
    double started_s;     /* when the engine's process began, or NaN */
    bool asleep;
    uint64_t adapter_slots;              /* how many fit on the GPU; 0 if it did not say */
    KVR_ARRAY(kvr_adapter_use) adapters; /* the most recently used */
} kvr_engine_load;

void kvr_engine_load_free(kvr_engine_load *load);
void kvr_engine_load_clear(kvr_engine_load *load);

/* Replaces the content of `load`. It knows every engine's series, and skips unreadable lines. */
void kvr_engine_load_read(kvr_engine_load *load, kvr_text metrics);

/* Records one of the first four figures. A NaN only adds the rank. */
void kvr_engine_load_note(kvr_engine_load *load, uint64_t dp_rank, kvr_load_figure figure,
                          double value);

/* NaN unless `text` starts with a finite number that is not negative. */
double kvr_figure_parse(kvr_text text);

/* Whether an adapter is among the `adapter_slots` that were used last, and so is on the GPU. */
bool kvr_engine_load_has_adapter(const kvr_engine_load *load, kvr_text name);

/* The series that policies see as `worker.metrics`. Each is NAME or NAME{LABEL="VALUE",...}. */
typedef KVR_ARRAY(char *) kvr_metric_selectors;

/* KVR_EINVAL if it has neither form. */
kvr_status kvr_metric_selector_check(const char *selector, kvr_error *error);

/* Takes each sample that a selector matches. `dp_rank` is NULL if the sample names no rank. */
typedef void (*kvr_selected_fn)(void *context, size_t selector, const uint64_t *dp_rank,
                                double value);

void kvr_metrics_select(kvr_text metrics, const kvr_metric_selectors *selectors,
                        kvr_selected_fn selected, void *context);

#endif
