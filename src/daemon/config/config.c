#include "daemon/config/config.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "daemon/config/script.h"
#include "fleet/discovery/discovery.h"
#include "ha/replica.h"
#include "io/net/address.h"
#include "io/zmq/sockets.h"

enum { DEFAULT_SHUTDOWN_S = 25, MOST_MB = 1 << 24, MOST_DECISIONS = 1 << 20 };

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

static kvr_status put_peer(void *field, kvr_text key, kvr_value value, kvr_error *error) {
    (void)key;
    char *url = NULL;
    kvr_status status = kvr_value_to_string(value, &url, error);
    if (status == KVR_OK) {
        const char *peers[] = {url};
        status = kvr_replica_check(&(kvr_replica_options){.peers = peers, .peer_count = 1}, error);
    }
    if (status == KVR_OK && !KVR_PUSH(*(kvr_strings *)field, url)) {
        status = kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    if (status != KVR_OK) {
        free(url);
    }
    return status;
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
#define ROUTER(field, kind) .name = #field, .type = KVR_FIELD_##kind, .offset = AT(router.field)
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
    {KEY(accept_events, STRING), .check = check_bound_endpoint,
     .flag = {"accept-events", "ENDPOINT", "Register engines that connect with kv@POD@MODEL"}},
    {KEY(media, MAP), .put = put_medium,
     .flag = {"medium", "NAME=TIER", "Count an unknown medium as a tier; may repeat"}},
    {KEY(expiry_s, MAP), .put = kvr_put_by_tier,
     .flag = {"expiry", "TIER=S", "Forget a tier's blocks after S seconds; may repeat"}},
    {PATH(state), .flag = {"state", "FILE", "Keep a snapshot here, and start from it"}},
    {KEY(state_interval_s, NUMBER),
     .flag = {"state-interval", "S", "Seconds between snapshots (30)"}},
    {KEY(peers, LIST), .put = put_peer,
     .flag = {"peer", "URL", "Start from this replica's snapshot; may repeat"}},
    {KEY(load_store, STRING), .check = check_load_store,
     .flag = {"load-store", "URL", "Share load through redis://... (or $KVROUTE_LOAD_STORE)"}},
    {PATH(token_file),
     .flag = {"token-file", "FILE", "The control port's bearer token (or $KVROUTE_TOKEN)"}},
    {KEY(no_auth, BOOL),
     .flag = {"no-auth", NULL, "Allow a control port beyond loopback with no token"}},
    {.name = "log_format",
     .type = KVR_FIELD_CHOICE,
     .offset = AT(json_logs),
     .words = {"text", "json"},
     .flag = {"log-format", "text|json", "How to log (text)"}},
    {KEY(proxy_group, STRING),
     .flag = {"proxy-group", "NAME", "The routing group that the proxy uses (default)"}},
    {KEY(tokenize_s, NUMBER),
     .flag = {"tokenize-timeout", "S", "How long a proxied request waits for its tokens (1)"}},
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
    {KEY(max_body_mb, U64), .most = MOST_MB},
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

static uint64_t rank_key(const kvr_spec *spec, bool is_discovered) {
    return kvr_hash_pair(kvr_spec_instance_id(spec), (uint64_t)spec->dp_rank << 1 | is_discovered);
}

kvr_status kvr_config_add_spec(kvr_config *config, kvr_specs *list, kvr_spec *spec,
                               kvr_error *error) {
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

/* A path in the file starts from the file's own directory. False if memory ran out. */
static bool anchor(char **path, const char *file) {
    const char *slash = strrchr(file, '/');
    char *joined;
    if (!*path || **path == '/' || !slash || kvr_text_starts(kvr_text_of(*path), "library:")) {
        return true;
    }
    if (asprintf(&joined, "%.*s/%s", (int)(slash - file), file, *path) < 0) {
        return false;
    }
    free(*path);
    *path = joined;
    return true;
}

static bool anchor_paths(kvr_config *config, const char *file) {
    bool ok = true;
    for (size_t i = 0; ok && i < KVR_COUNT(fields); i++) {
        kvr_specs *list = kvr_config_specs(config, &fields[i]);
        for (size_t at = 0; ok && list && at < list->count; at++) {
            ok = anchor(&list->items[at].key_file, file);
        }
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
        status = kvr_script_read(config, path, kvr_buf_text(&source), error);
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
    for (size_t i = 0; i < config->peers.count; i++) {
        free(config->peers.items[i]);
    }
    free(config->peers.items);
    *config = (kvr_config){0};
}

kvr_policy_options kvr_config_policy_options(const kvr_config *config) {
    return (kvr_policy_options){.seed = config->seed,
                                .memory_bytes = config->policy_memory_mb << 20,
                                .time_limit_s = config->policy_time_limit_s};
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
    } else if (field->type != KVR_FIELD_LIST) {
        same = kvr_field_equal(field, a, b);
    }
    return same;
}

const char *kvr_config_needs_restart(const kvr_config *running, const kvr_config *fresh) {
    for (size_t i = 0; i < KVR_COUNT(fields); i++) {
        bool reloads =
            fields[i].offset == AT(discover_interval_s) || fields[i].offset == AT(resolver);
        if (!reloads && !same_setting(&fields[i], running, fresh)) {
            return fields[i].name;
        }
    }
    return NULL;
}
