/* config.h: the daemon's settings, from a Lua file and from flags. docs/operating.md lists them. */
#ifndef KVR_DAEMON_CONFIG_CONFIG_H
#define KVR_DAEMON_CONFIG_CONFIG_H

#include "core/base/table.h"
#include "dispatch/tokens/options.h"
#include "fleet/fleet.h"

typedef KVR_ARRAY(char *) kvr_strings;

typedef struct {
    char *name;
    kvr_tier tier;
} kvr_medium;

typedef KVR_ARRAY(kvr_medium) kvr_media;

typedef enum {
    KVR_TLS_PROXY,
    KVR_TLS_CONTROL,
    KVR_TLS_PICKER,
    KVR_TLS_HOOK,
    KVR_TLS_COUNT
} kvr_tls_port;

/* Zeroed, it holds every default. It owns all that it points to. */
typedef struct { /* NOLINT(clang-analyzer-optin.performance.Padding): there is only one */
    char *listen;
    char *proxy;
    char *proxy_group;
    char *tokens;
    uint64_t learned_mb;
    kvr_token_options token_options; /* its mode and size come from the two above */
    double first_output_s;
    double preamble_s;
    bool strip_transfer_fields;
    uint32_t io_threads;
    char *picker;
    char *picker_health;
    uint32_t picker_endpoints;
    char *hook;
    bool tls[KVR_TLS_COUNT];
    char *tls_cert;
    char *tls_key;
    char *takeover;

    char *policies;
    char *shadow;
    kvr_specs workers;
    kvr_specs discover;
    kvr_table listed; /* a digest of each rank in those two */
    double discover_interval_s;
    char *resolver;
    char *kubernetes_account;
    char *accept_events;
    kvr_media media;
    double expiry_s[KVR_TIER_COUNT];
    kvr_outlier_options outliers;
    kvr_strings engine_metrics;

    char *state;
    double state_interval_s;
    kvr_strings peers;
    char *peer_ca_file;
    char *load_store;

    char *token_file;
    bool no_auth;
    char *keys;
    bool json_logs;
    char *access_log;
    char *trace_out;
    double shutdown_s;

    uint64_t index_mb;
    uint64_t guess_mb;
    uint64_t policy_memory_mb;
    double policy_time_limit_s;
    uint64_t seed;
    uint32_t kept_decisions;
    kvr_router_options router; /* its sizes come from the fields above */

    uint64_t queue_mb;
    kvr_queue_limits queue; /* likewise */

    uint64_t max_body_mb;
    uint64_t max_buffered_mb;
    uint32_t max_connections;
    double idle_s;
    double slow_s;

    const char *reading; /* the file's path, borrowed while it is read */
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

/* NULL, or static text that names a setting which lacks another. The daemon cannot start then. */
const char *kvr_config_conflict(const kvr_config *config);

/* The control port's address: as given, or the default. */
const char *kvr_config_listen(const kvr_config *config);

kvr_policy_options kvr_config_policy_options(const kvr_config *config);

/* The first setting that differs and that only a restart applies, or NULL. */
const char *kvr_config_needs_restart(const kvr_config *running, const kvr_config *fresh);

#endif
