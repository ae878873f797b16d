/* GET /policy: what is loaded, and what has gone wrong with it. */
#include "core/base/text.h"
#include "ports/control/handlers.h"

static void write_reloads(kvr_buf *out, const kvr_reloads *reloads, double now_s) {
    const char *error = reloads->error.message;
    kvr_json_put_rounded(kvr_json_key(out, "age_s"), now_s - reloads->loaded_s, 3);
    kvr_json_put_string(kvr_json_key(out, "reload_error"), *error ? error : NULL);
    kvr_json_open(kvr_json_key(out, "reloads"), '{');
    kvr_json_put_u64(kvr_json_key(out, "ok"), reloads->successes);
    kvr_json_put_u64(kvr_json_key(out, "error"), reloads->failures);
    kvr_json_close(out, '}');
}

static void write_policy(kvr_buf *out, kvr_policy *policy, const char *directory) {
    kvr_policy_info info;
    kvr_policy_get_info(policy, &info);
    kvr_json_put_string(kvr_json_key(out, "directory"), directory);
    kvr_json_put_string(kvr_json_key(out, "version"), info.version);
    kvr_json_put_string(kvr_json_key(out, "last_error"), info.last_error);
    kvr_json_put_u64(kvr_json_key(out, "memory_bytes"), info.memory_bytes);
    kvr_json_open(kvr_json_key(out, "hooks"), '{');
    for (kvr_hook hook = 0; hook < KVR_HOOK_COUNT; hook++) {
        kvr_json_open(kvr_json_key(out, kvr_hook_name(hook)), '{');
        kvr_json_put_bool(kvr_json_key(out, "defined"), info.defined[hook]);
        kvr_json_put_bool(kvr_json_key(out, "set_aside"), info.set_aside[hook]);
        kvr_json_put_u64(kvr_json_key(out, "errors"), info.errors[hook]);
        kvr_json_close(out, '}');
    }
    kvr_json_close(out, '}');
    kvr_json_open(kvr_json_key(out, "counters"), '{');
    for (uint32_t i = 0; i < info.counter_count; i++) {
        kvr_json_put_double(kvr_json_text_key(out, kvr_text_of(info.counters[i].name)),
                            info.counters[i].value);
    }
    kvr_json_close(out, '}');
}

static void write_shadow(kvr_daemon *daemon, double now_s, kvr_buf *out) {
    if (!daemon->config->shadow) {
        kvr_json_put_null(out);
        return;
    }
    kvr_json_open(out, '{');
    write_policy(out, kvr_router_shadow(daemon->router), daemon->config->shadow);
    write_reloads(out, &daemon->reloads[KVR_WATCH_SHADOW], now_s);
    kvr_router_stats now;
    kvr_router_get_stats(daemon->router, &now);
    const kvr_router_stats *then = &daemon->trial_start;
    kvr_json_put_u64(kvr_json_key(out, "decisions"), now.shadow_decisions - then->shadow_decisions);
    kvr_json_put_u64(kvr_json_key(out, "disagreements"),
                     now.shadow_disagreements - then->shadow_disagreements);
    kvr_json_put_u64(kvr_json_key(out, "cached_tokens"),
                     now.shadow_cached_tokens - then->shadow_cached_tokens);
    kvr_json_put_u64(kvr_json_key(out, "live_cached_tokens"),
                     now.shadow_live_cached_tokens - then->shadow_live_cached_tokens);
    kvr_json_close(out, '}');
}

static void write_config(const kvr_daemon *daemon, double now_s, kvr_buf *out) {
    if (!daemon->origin->path) {
        kvr_json_put_null(out);
        return;
    }
    kvr_json_open(out, '{');
    kvr_json_put_string(kvr_json_key(out, "path"), daemon->origin->path);
    kvr_json_put_string(kvr_json_key(out, "needs_restart"), daemon->needs_restart);
    write_reloads(out, &daemon->reloads[KVR_WATCH_CONFIG], now_s);
    kvr_json_close(out, '}');
}

void kvr_write_policy_state(kvr_daemon *daemon, double now_s, kvr_buf *out) {
    write_policy(out, kvr_router_policy(daemon->router), daemon->config->policies);
    write_reloads(out, &daemon->reloads[KVR_WATCH_POLICY], now_s);
    write_shadow(daemon, now_s, kvr_json_key(out, "shadow"));
    write_config(daemon, now_s, kvr_json_key(out, "config"));
}

int kvr_serve_policy(kvr_exchange *exchange) {
    kvr_json_open(exchange->out, '{');
    kvr_write_policy_state(exchange->daemon, exchange->now_s, exchange->out);
    kvr_json_close(exchange->out, '}');
    return 200;
}
