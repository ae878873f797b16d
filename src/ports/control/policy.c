/* GET /policy and POST /reload: what is loaded, and what has gone wrong with it. */
#include <stdlib.h>

#include "core/base/clock.h"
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
    kvr_hook_info hook;
    for (uint32_t i = 0; kvr_policy_get_hook(policy, i, &hook); i++) {
        kvr_json_open(kvr_json_key(out, hook.name), '{');
        kvr_json_put_bool(kvr_json_key(out, "defined"), hook.defined);
        kvr_json_put_bool(kvr_json_key(out, "set_aside"), hook.set_aside);
        kvr_json_put_u64(kvr_json_key(out, "errors"), hook.errors);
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

static void write_shadow(kvr_control *control, double now_s, kvr_buf *out) {
    if (!control->reloads[KVR_RELOAD_SHADOW].path) {
        kvr_json_put_null(out);
        return;
    }
    kvr_json_open(out, '{');
    write_policy(out, kvr_router_shadow(control->router), control->reloads[KVR_RELOAD_SHADOW].path);
    write_reloads(out, &control->reloads[KVR_RELOAD_SHADOW], now_s);
    kvr_router_stats now;
    kvr_router_get_stats(control->router, &now);
    const kvr_router_stats *then = &control->trial_start;
    kvr_json_put_u64(kvr_json_key(out, "decisions"), now.shadow_decisions - then->shadow_decisions);
    kvr_json_put_u64(kvr_json_key(out, "disagreements"),
                     now.shadow_disagreements - then->shadow_disagreements);
    kvr_json_put_u64(kvr_json_key(out, "cached_tokens"),
                     now.shadow_cached_tokens - then->shadow_cached_tokens);
    kvr_json_put_u64(kvr_json_key(out, "live_cached_tokens"),
                     now.shadow_live_cached_tokens - then->shadow_live_cached_tokens);
    kvr_json_close(out, '}');
}

static void write_file(const kvr_control *control, kvr_reload_target target, double now_s,
                       kvr_buf *out) {
    const kvr_reloads *reloads = &control->reloads[target];
    if (!reloads->path) {
        kvr_json_put_null(out);
        return;
    }
    kvr_json_open(out, '{');
    kvr_json_put_string(kvr_json_key(out, "path"), reloads->path);
    if (target == KVR_RELOAD_CONFIG) {
        kvr_json_put_string(kvr_json_key(out, "needs_restart"), control->needs_restart);
    }
    write_reloads(out, reloads, now_s);
    kvr_json_close(out, '}');
}

static void write_state(kvr_control *control, double now_s, kvr_buf *out) {
    write_policy(out, kvr_router_policy(control->router), control->reloads[KVR_RELOAD_POLICY].path);
    write_reloads(out, &control->reloads[KVR_RELOAD_POLICY], now_s);
    write_shadow(control, now_s, kvr_json_key(out, "shadow"));
    write_file(control, KVR_RELOAD_CONFIG, now_s, kvr_json_key(out, "config"));
    write_file(control, KVR_RELOAD_KEYS, now_s, kvr_json_key(out, "keys"));
}

int kvr_serve_policy(kvr_control_call *call) {
    kvr_json_open(call->out, '{');
    write_state(call->control, call->now_s, call->out);
    kvr_json_close(call->out, '}');
    return 200;
}

/* A POST /reload that waits for its result. */
typedef struct {
    kvr_link link;
    kvr_control_call call;
    uint64_t serial;
} caller;

static int write_result(kvr_control_call *call) {
    const char *error = "";
    for (kvr_reload_target target = 0; !*error && target < KVR_RELOAD_TARGET_COUNT; target++) {
        error = call->control->reloads[target].error.message;
    }
    kvr_buf_clear(call->out);
    kvr_json_open(call->out, '{');
    kvr_json_put_string(kvr_json_key(call->out, *error ? "error" : "status"),
                        *error ? error : "ok");
    write_state(call->control, kvr_now_s(), call->out);
    kvr_json_close(call->out, '}');
    return *error ? 422 : 200;
}

static void forget_caller(void *context) {
    caller *waiting = context;
    kvr_list_remove(&waiting->call.control->reload_callers, &waiting->link);
    free(waiting);
}

void kvr_control_reloaded(kvr_control *control, uint64_t serial) {
    for (kvr_link *link = control->reload_callers.first, *next; link; link = next) {
        caller *waiting = KVR_OWNER(link, caller, link);
        next = link->next;
        if (waiting->serial <= serial) {
            kvr_control_call_finish(&waiting->call, write_result(&waiting->call));
            forget_caller(waiting);
        }
    }
}

int kvr_serve_reload(kvr_control_call *call) {
    kvr_control *control = call->control;
    uint64_t serial = control->reload(control->owner);
    if (serial == 0) {
        return write_result(call);
    }
    caller *waiting = malloc(sizeof *waiting);
    if (!waiting) {
        return kvr_refuse(call, 503, "out of memory");
    }
    *waiting = (caller){.call = *call, .serial = serial};
    kvr_list_append(&control->reload_callers, &waiting->link);
    kvr_http_watch(call->call, (kvr_http_watcher){.on_gone = forget_caller, .context = waiting});
    return KVR_ANSWERED;
}
