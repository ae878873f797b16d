/* config.h: the daemon's settings, from a Lua file and from flags. docs/operating.md lists them. */
#ifndef KVR_CONFIG_CONFIG_H
#define KVR_CONFIG_CONFIG_H

#include "core/base/table.h"
#include "fleet/spec.h"

typedef KVR_ARRAY(char *) kvr_strings;

typedef struct {
    char *name;
    kvr_tier tier;
} kvr_medium;

typedef KVR_ARRAY(kvr_medium) kvr_media;

/* Zeroed, it holds every default. It owns all that it points to. */
typedef struct {
    char *listen;
    char *proxy;
    char *proxy_group;
    double tokenize_s;
    char *policies;
    char *shadow;
    kvr_specs workers;
    kvr_specs discover;
    kvr_table listed; /* a digest of each rank in those two */
    double discover_interval_s;
    char *resolver;
    char *accept_events;
    kvr_media media;
    double expiry_s[KVR_TIER_COUNT];

    char *state;
    double state_interval_s;
    kvr_strings peers;
    char *load_store;

    char *token_file;
    bool no_auth;
    bool json_logs;
    char *trace_out;
    double shutdown_s;

    uint64_t index_mb;
    uint64_t guess_mb;
    uint64_t policy_memory_mb;
    double policy_time_limit_s;
    uint64_t seed;
    uint32_t kept_decisions;
    kvr_router_options router; /* its sizes come from the fields above */

    uint64_t max_body_mb;
    uint32_t max_connections;
    double idle_s;
    double slow_s;
} kvr_config;

extern const kvr_fields kvr_config_fields;

/* One flag, as it was given. */
typedef struct {
    const kvr_field *field;
    const char *value;
} kvr_override;

/* Where the settings come from. Flags win over the file, and add to its lists. */
typedef struct {
    const char *path; /* NULL if there is no file */
    const kvr_override *flags;
    size_t flag_count;
} kvr_config_origin;

/* Fills a zeroed `config`, which the caller frees whatever happens. The error gives the file, the
 * line if it can be told, and the key; or else the flag. It opens no socket. */
kvr_status kvr_config_load(kvr_config *config, const kvr_config_origin *origin, kvr_error *error);

void kvr_config_free(kvr_config *config);

/* For `kvroute check`: loads a file, and also the policies that it names. It logs a warning for
 * each setting that needs something more before the daemon can start. */
kvr_status kvr_config_check(const char *path, kvr_error *error);

/* The control port's address: as given, or the default. */
const char *kvr_config_listen(const kvr_config *config);

kvr_policy_options kvr_config_policy_options(const kvr_config *config);

/* The first setting that differs and that only a restart applies, or NULL. */
const char *kvr_config_needs_restart(const kvr_config *running, const kvr_config *fresh);

#endif
