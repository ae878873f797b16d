#include "daemon/config/config.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "daemon/config/script.h"
#include "dispatch/port.h"
#include "fleet/discovery/discovery.h"
#include "ha/replica.h"
#include "io/net/address.h"
#include "io/zmq/sockets.h"

enum { DEFAULT_SHUTDOWN_S = 25, MOST_MB = 1 << 24, MOST_DECISIONS = 1 << 20, MOST_IO_THREADS = 64 };

static kvr_status check_address(const char *value, kvr_error *error) {
    kvr_address address;
    return kvr_address_parse(kvr_text_of(value), &address, error);
}

static kvr_status check_path(const char *value, kvr_error *error) {
    return *value ? KVR_OK : kvr_fail(error, KVR_EINVAL, "the path is empty");
}

static kvr_status check_bound_endpoint(const char *value, kvr_error *error) {
    return kvr_endpoint_check(value, true, error);
}

static kvr_status check_load_store(const char *value, kvr_error *error) {
    return kvr_replica_check(&(kvr_replica_options){.load_store = value}, error);
}

/* The position of `word` among `names`, or else `count`. */
static size_t position_of(kvr_text word, const char *const *names, size_t count) {
    size_t at = 0;
    while (at < count && !kvr_text_is(word, names[at])) {
        at++;
    }
    return at;
}

static const char *const token_modes[] = {
    [KVR_TOKENS_LEARN] = "learn", [KVR_TOKENS_ASK] = "ask", [KVR_TOKENS_NEVER] = "never"};

static size_t token_mode(const char *word) {
    return position_of(kvr_text_of(word), token_modes, KVR_COUNT(token_modes));
}

static kvr_status check_token_mode(const char *word, kvr_error *error) {
    return token_mode(word) < KVR_COUNT(token_modes)
               ? KVR_OK
               : kvr_fail(error, KVR_EINVAL, "expected learn, ask or never");
}

static kvr_status check_peer(const char *url, kvr_error *error) {
    return kvr_replica_check(&(kvr_replica_options){.peers = &url, .peer_count = 1}, error);
}

static kvr_status push_string(kvr_strings *list, kvr_value value,
                              kvr_status (*check)(const char *, kvr_error *), kvr_error *error) {
    char *string = NULL;
    kvr_status status = kvr_value_to_string(value, &string, error);
    status = status == KVR_OK ? check(string, error) : status;
    if (status == KVR_OK && !KVR_PUSH(*list, string)) {
        status = kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    if (status != KVR_OK) {
        free(string);
    }
    return status;
}

static void free_strings(kvr_strings *list) {
    for (size_t i = 0; i < list->count; i++) {
        free(list->items[i]);
    }
    free(list->items);
}

static kvr_status put_peer(void *field, kvr_text key, kvr_value value, kvr_error *error) {
    (void)key;
    return push_string(field, value, check_peer, error);
}

static kvr_status put_engine_metric(void *field, kvr_text key, kvr_value value, kvr_error *error) {
    (void)key;
    if (((kvr_strings *)field)->count == KVR_MAX_ENGINE_METRICS) {
        return kvr_fail(error, KVR_ELIMIT, "more than %d series", KVR_MAX_ENGINE_METRICS);
    }
    return push_string(field, value, kvr_metric_selector_check, error);
}

static kvr_status put_tls_port(void *field, kvr_text key, kvr_value value, kvr_error *error) {
    (void)key;
    static const char *const names[KVR_TLS_COUNT] = {"proxy", "control", "picker", "hook"};
    size_t port = position_of(value.text, names, KVR_TLS_COUNT);
    if (port == KVR_TLS_COUNT) {
        return kvr_fail(error, KVR_EINVAL, "expected proxy, control, picker or hook");
    }
    ((bool *)field)[port] = true;
    return KVR_OK;
}

static kvr_status put_medium(void *field, kvr_text key, kvr_value value, kvr_error *error) {
    kvr_media *media = field;
    kvr_medium medium = {0};
    if (kvr_medium_tier(key, &medium.tier)) {
        return kvr_fail(error, KVR_EINVAL, "this medium is built in, as %s, and cannot be moved",
                        kvr_tier_name(medium.tier));
    }
    if (media->count == KVR_MAX_MAPPED_MEDIA) {
        return kvr_fail(error, KVR_ELIMIT, "more than %d media", KVR_MAX_MAPPED_MEDIA);
    }
    kvr_status status = kvr_tier_parse(value.text, &medium.tier, error);
    if (status == KVR_OK) {
        status = kvr_value_to_string((kvr_value){KVR_VALUE_STRING, key}, &medium.name, error);
    }
    if (status == KVR_OK && !KVR_PUSH(*media, medium)) {
        free(medium.name);
        status = kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    return status;
}

#define AT(field) offsetof(kvr_config, field)
#define KEY(field, kind) .name = #field, .type = KVR_FIELD_##kind, .offset = AT(field)
#define NAMED(key, field, kind) .name = #key, .type = KVR_FIELD_##kind, .offset = AT(field)
#define ROUTER(field, kind) NAMED(field, router.field, kind)
#define PATH(field) KEY(field, STRING), .check = check_path

static const kvr_field fields[] = {
    {KEY(listen, STRING), .check = check_address,
     .flag = {"listen", "HOST:PORT", "The control port (127.0.0.1:8090)"}},
    {KEY(proxy, STRING), .check = check_address,
     .flag = {"proxy", "HOST:PORT", "Open the OpenAI-compatible port"}},
    {KEY(workers, LIST),
     .flag = {"worker", "SPEC", "An engine: URL[,events=ENDPOINT][,model=NAME]...; may repeat"}},
    {PATH(policies), .flag = {"policies", "DIR", "The policy directory, reloaded when it changes"}},
    {PATH(shadow), .flag = {"shadow", "DIR", "A policy that scores requests but decides nothing"}},
    {KEY(discover, LIST),
     .flag = {"discover", "SPEC", "A worker for each address of the URL's host; may repeat"}},
    {KEY(discover_interval_s, NUMBER),
     .flag = {"discover-interval", "S", "Seconds between lookups (5)"}},
    {KEY(resolver, STRING), .check = kvr_discovery_check_resolver,
     .flag = {"resolver", "IP[:PORT]", "The DNS server for --discover (/etc/resolv.conf's)"}},
    {PATH(kubernetes_account),
     .flag = {"kubernetes-account", "DIR",
              "A service account's token, ca.crt and namespace (the pod's)"}},
    {KEY(accept_events, STRING), .check = check_bound_endpoint,
     .flag = {"accept-events", "ENDPOINT", "Register engines that connect with kv@POD@MODEL"}},
    {KEY(media, MAP), .put = put_medium,
     .flag = {"medium", "NAME=TIER", "Count an unknown medium as a tier; may repeat"}},
    {KEY(expiry_s, MAP), .put = kvr_put_by_tier,
     .flag = {"expiry", "TIER=S", "Forget a tier's blocks after S seconds; may repeat"}},
    {KEY(engine_metrics, LIST), .put = put_engine_metric,
     .flag = {"engine-metric", "SERIES", "Give policies this series of each engine's; may repeat"}},
    {NAMED(no_outliers, outliers.disabled, BOOL),
     .flag = {"no-outliers", NULL, "Never rest a worker whose requests keep failing"}},
    {KEY(picker, STRING), .check = check_address,
     .flag = {"picker", "HOST:PORT", "Be a gateway's endpoint picker (ext_proc)"}},
    {KEY(picker_health, STRING), .check = check_address,
     .flag = {"picker-health", "HOST:PORT", "The picker's gRPC health in plaintext, for probes"}},
    {KEY(picker_endpoints, U32), .most = KVR_MAX_FALLBACKS + 1,
     .flag = {"picker-endpoints", "N", "Endpoints in each of its answers, best first (1)"}},
    {KEY(hook, STRING), .check = check_address,
     .flag = {"hook", "HOST:PORT", "Pick over plain HTTP, for nginx, HAProxy and ext_authz"}},
    {KEY(tls, LIST), .put = put_tls_port,
     .flag = {"tls", "PORT", "Serve TLS on the proxy, control, picker or hook; may repeat"}},
    {PATH(tls_cert),
     .flag = {"tls-cert", "FILE", "The PEM certificate chain, reloaded when it changes"}},
    {PATH(tls_key), .flag = {"tls-key", "FILE", "Its private key"}},
    {KEY(io_threads, U32), .most = MOST_IO_THREADS,
     .flag = {"io-threads", "N", "Threads that carry the proxy's connections (by the CPUs)"}},
    {PATH(takeover),
     .flag = {"takeover", "PATH", "A Unix socket at which a restart takes over the ports"}},
    {PATH(state), .flag = {"state", "FILE", "Keep a snapshot here, and start from it"}},
    {KEY(state_interval_s, NUMBER),
     .flag = {"state-interval", "S", "Seconds between snapshots (30)"}},
    {KEY(peers, LIST), .put = put_peer,
     .flag = {"peer", "URL", "Start from this replica's snapshot; may repeat"}},
    {PATH(peer_ca_file),
     .flag = {"peer-ca-file", "FILE", "The authorities for https:// peers (the system's)"}},
    {KEY(load_store, STRING), .check = check_load_store,
     .flag = {"load-store", "URL", "Share load through redis://... (or $KVROUTE_LOAD_STORE)"}},
    {PATH(token_file),
     .flag = {"token-file", "FILE", "The control port's bearer token (or $KVROUTE_TOKEN)"}},
    {KEY(no_auth, BOOL),
     .flag = {"no-auth", NULL, "Allow a control port beyond loopback with no token"}},
    {PATH(keys), .flag = {"keys", "FILE", "Clients' API keys: a key and a tenant on each line"}},
    {PATH(access_log),
     .flag = {"access-log", "FILE", "A JSON line for each request; - is standard output"}},
    {.name = "log_format",
     .type = KVR_FIELD_CHOICE,
     .offset = AT(json_logs),
     .words = {"text", "json"},
     .flag = {"log-format", "text|json", "How to log (text)"}},
    {KEY(proxy_group, STRING),
     .flag = {"proxy-group", "NAME", "The routing group that the proxy uses (default)"}},
    {KEY(tokens, STRING), .check = check_token_mode,
     .flag = {"tokens", "learn|ask|never",
              "Learn prompts from events, or ask a tokenizer (learn)"}},
    {KEY(learned_mb, U64), .most = MOST_MB},
    {NAMED(tokenize_s, token_options.tokenize_s, NUMBER),
     .flag = {"tokenize-timeout", "S", "How long a proxied request waits for its tokens (1)"}},
    {KEY(first_output_s, NUMBER),
     .flag = {"first-output-timeout", "S",
              "Move a request that has had no output by then (never)"}},
    {KEY(strip_transfer_fields, BOOL),
     .flag = {"strip-transfer-fields", NULL,
              "Drop clients' KV transfer fields even with no roles"}},
    {KEY(preamble_s, NUMBER)},
    {PATH(trace_out),
     .flag = {"trace-out", "FILE", "Record proxied traffic, with no text, for kvroute sim"}},
    {KEY(shutdown_s, NUMBER),
     .flag = {"shutdown-timeout", "S", "How long SIGTERM waits for streams (25)"}},
    {KEY(index_mb, U64), .most = MOST_MB,
     .flag = {"index-mb", "N", "The index's memory limit, in MiB (8192)"}},
    {KEY(guess_mb, U64), .most = MOST_MB},
    {KEY(policy_memory_mb, U64), .most = MOST_MB},
    {KEY(policy_time_limit_s, NUMBER)},
    {KEY(seed, U64)},
    {KEY(kept_decisions, U32), .most = MOST_DECISIONS},
    {ROUTER(reservation_s, NUMBER)},
    {ROUTER(max_reservations, U32)},
    {ROUTER(guess_s, NUMBER)},
    {ROUTER(confirm_s, NUMBER)},
    {ROUTER(engine_report_s, NUMBER)},
    {NAMED(outlier_failures, outliers.failures, U32)},
    {NAMED(outlier_failure_percent, outliers.failure_percent, U32), .most = 100},
    {NAMED(outlier_max_percent, outliers.max_percent, U32), .most = 100},
    {NAMED(outlier_rest_s, outliers.rest_s, NUMBER)},
    {NAMED(outlier_max_rest_s, outliers.max_rest_s, NUMBER)},
    {NAMED(outlier_hang_s, outliers.hang_s, NUMBER)},
    {NAMED(queue_requests, queue.max_requests, U64)},
    {KEY(queue_mb, U64), .most = MOST_MB},
    {NAMED(queue_wait_s, queue.max_wait_s, NUMBER)},
    {KEY(max_body_mb, U64), .most = MOST_MB},
    {KEY(max_buffered_mb, U64), .most = MOST_MB},
    {KEY(max_connections, U32)},
    {KEY(idle_s, NUMBER)},
    {KEY(slow_s, NUMBER)},
};

const kvr_fields kvr_config_fields = {fields, KVR_COUNT(fields)};

kvr_specs *kvr_config_specs(kvr_config *config, const kvr_field *field) {
    return field->offset == AT(workers)    ? &config->workers
           : field->offset == AT(discover) ? &config->discover
                                           : NULL;
}

/* A path in the file starts from the file's own directory. False if memory ran out. */
static bool anchor(char **path, const char *file) {
    const char *slash = strrchr(file, '/');
    char *joined;
    if (!*path || **path == '/' || !slash || strcmp(*path, "-") == 0 ||
        kvr_text_starts(kvr_text_of(*path), "library:")) {
        return true;
    }
    if (asprintf(&joined, "%.*s/%s", (int)(slash - file), file, *path) < 0) {
        return false;
    }
    free(*path);
    *path = joined;
    return true;
}

static uint64_t rank_key(const kvr_spec *spec, bool is_discovered) {
    return kvr_hash_pair(kvr_spec_instance_id(spec), (uint64_t)spec->dp_rank << 1 | is_discovered);
}

kvr_status kvr_config_add_spec(kvr_config *config, kvr_specs *list, kvr_spec *spec,
                               kvr_error *error) {
    if (config->reading &&
        !(anchor(&spec->key_file, config->reading) && anchor(&spec->ca_file, config->reading))) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    kvr_status status = list == &config->discover ? kvr_discovery_check_spec(spec, error)
                                                  : kvr_spec_check(spec, error);
    if (status != KVR_OK) {
        return status;
    }
    uint64_t key = rank_key(spec, list == &config->discover);
    if (kvr_table_find(&config->listed, key)) {
        return kvr_fail(error, KVR_EEXIST, "it is listed twice; remove one, or set dp_rank");
    }
    if (list->count == KVR_MAX_WORKERS) {
        return kvr_fail(error, KVR_ELIMIT, "more than the limit of %d workers", KVR_MAX_WORKERS);
    }
    if (!kvr_table_insert(&config->listed, key, 0) || !KVR_PUSH(*list, *spec)) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    *spec = (kvr_spec){0};
    return KVR_OK;
}

static kvr_status apply_flag(kvr_config *config, kvr_override flag, kvr_error *error) {
    kvr_value value = {KVR_VALUE_WORD, kvr_text_of(flag.value)};
    kvr_specs *list = kvr_config_specs(config, flag.field);
    if (list) {
        kvr_spec spec = {.origin = KVR_ORIGIN_FLAG};
        kvr_status status = kvr_spec_parse(&spec, value.text, error);
        status = status == KVR_OK ? kvr_config_add_spec(config, list, &spec, error) : status;
        kvr_spec_free(&spec);
        return status;
    }
    kvr_text key = {0};
    if (flag.field->type == KVR_FIELD_MAP) {
        const char *mark = strchr(flag.value, '=');
        if (!mark) {
            return kvr_fail(error, KVR_EINVAL, "expected %s", flag.field->flag[1]);
        }
        key = (kvr_text){flag.value, (size_t)(mark - flag.value)};
        value.text = kvr_text_of(mark + 1);
    }
    return kvr_field_set(flag.field, config, key, value, error);
}

static bool anchor_paths(kvr_config *config, const char *file) {
    bool ok = true;
    for (size_t i = 0; ok && i < KVR_COUNT(fields); i++) {
        if (fields[i].check == check_path) {
            ok = anchor((void *)((char *)config + fields[i].offset), file);
        }
    }
    return ok;
}

static kvr_status read_file(kvr_config *config, const char *path, kvr_error *error) {
    kvr_buf source = {0};
    kvr_status status = kvr_buf_read_file(&source, path, KVR_MAX_CONFIG_BYTES, error);
    if (status == KVR_OK) {
        config->reading = path;
        status = kvr_script_read(config, path, kvr_buf_text(&source), error);
        config->reading = NULL;
    }
    if (status == KVR_OK && !anchor_paths(config, path)) {
        status = kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    kvr_buf_free(&source);
    return status;
}

kvr_status kvr_config_load(kvr_config *config, const kvr_config_origin *origin, kvr_error *error) {
    config->shutdown_s = DEFAULT_SHUTDOWN_S;
    kvr_status status = origin->path ? read_file(config, origin->path, error) : KVR_OK;
    for (size_t i = 0; status == KVR_OK && i < origin->flag_count; i++) {
        kvr_override flag = origin->flags[i];
        kvr_error cause;
        status = apply_flag(config, flag, &cause);
        if (status != KVR_OK) {
            /* Only a SPEC is repeated, to tell which it was. Another value may hold a password. */
            bool shown = kvr_config_specs(config, flag.field) && !strchr(flag.value, '@');
            kvr_error_set(error, "--%s%s%.120s: %s", flag.field->flag[0], shown ? " " : "",
                          shown ? flag.value : "", cause.message);
        }
    }
    config->router.index_bytes = config->index_mb << 20;
    config->router.guess_bytes = config->guess_mb << 20;
    config->token_options.learned_bytes = config->learned_mb << 20;
    if (status == KVR_OK && config->tokens) {
        config->token_options.mode = (kvr_token_mode)token_mode(config->tokens);
    }
    config->queue.size = sizeof config->queue;
    config->queue.max_bytes = config->queue_mb << 20;
    return status;
}

void kvr_config_free(kvr_config *config) {
    kvr_fields_free(kvr_config_fields, config);
    kvr_specs_free(&config->workers);
    kvr_specs_free(&config->discover);
    kvr_table_free(&config->listed);
    for (size_t i = 0; i < config->media.count; i++) {
        free(config->media.items[i].name);
    }
    free(config->media.items);
    free_strings(&config->peers);
    free_strings(&config->engine_metrics);
    *config = (kvr_config){0};
}

kvr_policy_options kvr_config_policy_options(const kvr_config *config) {
    return (kvr_policy_options){.seed = config->seed,
                                .memory_bytes = config->policy_memory_mb << 20,
                                .time_limit_s = config->policy_time_limit_s};
}

const char *kvr_config_conflict(const kvr_config *config) {
    const bool *tls = config->tls;
    bool needs_files = tls[KVR_TLS_PROXY] || tls[KVR_TLS_CONTROL] || tls[KVR_TLS_HOOK];
    bool carries_requests = config->proxy || config->picker || config->hook;
    const struct {
        bool holds;
        const char *message;
    } conflicts[] = {
        {!config->tls_cert != !config->tls_key, "--tls-cert and --tls-key need each other"},
        {needs_files && !config->tls_cert, "--tls needs --tls-cert and --tls-key"},
        {config->tls_cert && !needs_files && !tls[KVR_TLS_PICKER],
         "--tls-cert needs --tls, to say which ports use it"},
        {tls[KVR_TLS_PROXY] && !config->proxy, "--tls proxy needs --proxy"},
        {tls[KVR_TLS_PICKER] && !config->picker, "--tls picker needs --picker"},
        {tls[KVR_TLS_HOOK] && !config->hook, "--tls hook needs --hook"},
        {config->picker_health && !config->picker, "--picker-health needs --picker"},
        {config->trace_out && !config->proxy && !config->picker,
         "--trace-out needs --proxy or --picker"},
        {config->keys && !carries_requests,
         "--keys needs --proxy, --picker or --hook; the control port has --token-file"},
    };
    for (size_t i = 0; i < KVR_COUNT(conflicts); i++) {
        if (conflicts[i].holds) {
            return conflicts[i].message;
        }
    }
    return NULL;
}

const char *kvr_config_listen(const kvr_config *config) {
    return config->listen ? config->listen : "127.0.0.1:8090";
}

static bool has_medium(const kvr_media *media, kvr_medium wanted) {
    for (size_t i = 0; i < media->count; i++) {
        if (strcmp(media->items[i].name, wanted.name) == 0) {
            return media->items[i].tier == wanted.tier;
        }
    }
    return false;
}

/* `peers` matter only at the start, so a change to them needs nothing. */
static bool same_setting(const kvr_field *field, const kvr_config *a, const kvr_config *b) {
    bool same = true;
    if (field->offset == AT(media)) {
        same = a->media.count == b->media.count;
        for (size_t i = 0; same && i < a->media.count; i++) {
            same = has_medium(&b->media, a->media.items[i]);
        }
    } else if (field->offset == AT(expiry_s)) {
        for (size_t tier = 0; same && tier < KVR_TIER_COUNT; tier++) {
            same = a->expiry_s[tier] == b->expiry_s[tier];
        }
    } else if (field->offset == AT(tls)) {
        same = memcmp(a->tls, b->tls, sizeof a->tls) == 0;
    } else if (field->offset == AT(engine_metrics)) {
        same = a->engine_metrics.count == b->engine_metrics.count;
        for (size_t i = 0; same && i < a->engine_metrics.count; i++) {
            same = strcmp(a->engine_metrics.items[i], b->engine_metrics.items[i]) == 0;
        }
    } else if (field->type != KVR_FIELD_LIST) {
        same = kvr_field_equal(field, a, b);
    }
    return same;
}

const char *kvr_config_needs_restart(const kvr_config *running, const kvr_config *fresh) {
    for (size_t i = 0; i < KVR_COUNT(fields); i++) {
        size_t at = fields[i].offset;
        bool reloads = at == AT(discover_interval_s) || at == AT(resolver) || at == AT(policies) ||
                       at == AT(shadow);
        if (!reloads && !same_setting(&fields[i], running, fresh)) {
            return fields[i].name;
        }
    }
    return NULL;
}
