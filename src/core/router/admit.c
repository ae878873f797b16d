/* admit.c: deciding which events reach the index. C refuses what it cannot understand, before any
 * hook and any state; the policy's gate judges the rest. */
#include <inttypes.h>

#include "core/base/text.h"
#include "core/learn/learn.h"
#include "core/router/roster.h"
#include "core/router/worker.h"

enum { LOGGED_BYTES = 64 }; /* of a name that came from an engine */

static bool find_tier(const kvr_router *router, kvr_change *change) {
    kvr_text medium = change->event->medium;
    if (kvr_medium_tier(medium, &change->tier)) {
        return true;
    }
    for (size_t i = 0; i < router->media.count; i++) {
        if (kvr_text_equal(medium, router->media.items[i].name)) {
            change->tier = router->media.items[i].tier;
            change->mapped = true;
            return true;
        }
    }
    return false;
}

/* Sets the change's action, and returns NULL or the reason to refuse it. */
static const char *screen(const kvr_router *router, kvr_change *change) {
    const kvr_event *event = change->event;
    bool is_store = event->type == KVR_EVENT_STORED;
    if (event->type == KVR_EVENT_CLEARED) {
        change->action = KVR_DO_CLEAR;
        return NULL;
    }
    if (!is_store && event->type != KVR_EVENT_REMOVED) {
        return "unknown_event";
    }
    if (!find_tier(router, change)) {
        return "unknown_medium";
    }
    if (kvr_event_error(event)) {
        change->action = is_store ? KVR_DO_NOTHING : KVR_DO_EMPTY;
        return is_store ? "malformed_store" : "malformed_removal";
    }
    change->action = is_store ? KVR_DO_STORE : KVR_DO_REMOVE;
    return NULL;
}

static void warn(kvr_worker *worker, kvr_limiter *limiter, const kvr_change *change, bool gated,
                 const char *reason) {
    const kvr_event *event = change->event;
    const char *error = kvr_event_error(event);
    const char *advice = "the policy's gate decided so; edit gate.lua if it should count";
    kvr_text detail = {0};
    if (!gated && strcmp(reason, "unknown_medium") == 0) {
        detail = (kvr_text){event->medium.data, KVR_MIN(event->medium.size, LOGGED_BYTES)};
        advice = "if the engine can reuse blocks from there, map the medium to a tier in the "
                 "configuration";
    } else if (!gated) {
        detail = kvr_text_of(error);
        advice = change->action == KVR_DO_EMPTY
                     ? "the rank was emptied, as any block may have gone; 'kvroute tap' shows what "
                       "the engine sends"
                     : "'kvroute tap' shows what the engine sends";
    }
    kvr_log_limited(limiter, kvr_router_now(worker->router), KVR_LOG_WARN,
                    "worker %" PRIu64 " rank %u: refused an event (%s%s%.*s); %s",
                    worker->view.instance_id, worker->view.dp_rank, reason,
                    detail.size > 0 ? ": " : "", KVR_TEXT_ARG(detail), advice);
}

/* Counts and logs a refusal, and returns the router's own copy of its reason. */
static const char *refuse(kvr_worker *worker, const kvr_change *change, bool gated,
                          const char *reason) {
    kvr_router *router = worker->router;
    worker->events_filtered++;
    router->totals.events_filtered++;
    kvr_tally_add(&worker->refusals, reason);
    const kvr_refusal *row = kvr_tally_add(&router->refusals, reason);
    if (!row) {
        return "other";
    }
    warn(worker, &router->refusal_warnings[row - router->refusals.items], change, gated, reason);
    return row->reason;
}

/* Gives each event its verdict and its change. Returns true if one of them is a clear. */
static bool admit(kvr_worker *worker, const kvr_worker *target, const kvr_batch *batch,
                  kvr_verdict *verdicts) {
    kvr_router *router = worker->router;
    kvr_change *changes = router->changes.items;
    kvr_gate_result *gate_results = router->judgements.items;
    for (uint32_t i = 0; i < batch->event_count; i++) {
        changes[i] = (kvr_change){.event = &batch->events[i]};
        const char *reason = screen(router, &changes[i]);
        gate_results[i] = (kvr_gate_result){.ask = !reason && changes[i].action != KVR_DO_CLEAR,
                                            .tier = changes[i].tier,
                                            .reason = reason};
    }
    kvr_candidate view;
    kvr_worker_view(target, router, &view);
    kvr_policy_judge(router->policy, &view, batch->events, gate_results, batch->event_count);

    bool cleared = false;
    for (uint32_t i = 0; i < batch->event_count; i++) {
        kvr_change *change = &changes[i];
        const char *reason = gate_results[i].reason;
        bool gated = gate_results[i].ask && reason;
        kvr_verdict verdict = {.tier = change->tier};
        if (reason) {
            verdict.reason = refuse(worker, change, gated, reason);
        } else {
            verdict.id = worker->events_applied++;
            router->totals.events_applied++;
        }
        /* A refused removal still applies, or an edited gate would strand the blocks. */
        if (gated && change->action == KVR_DO_STORE) {
            change->action = KVR_DO_NOTHING;
        }
        change->rule = gate_results[i].rule;
        cleared |= change->action == KVR_DO_CLEAR;
        if (verdicts) {
            verdicts[i] = verdict;
        }
    }
    return cleared;
}

static kvr_status lose_message(kvr_worker *worker, kvr_status status, const char *cause) {
    worker->bad_messages++;
    worker->router->totals.bad_messages++;
    kvr_worker_empty(worker);
    kvr_log_limited(&worker->stream_warning, kvr_router_now(worker->router), KVR_LOG_WARN,
                    "worker %" PRIu64 " rank %u: lost a message (%s); it may have held a removal, "
                    "so the rank was emptied. Check that the endpoint is an engine's KV event "
                    "stream",
                    worker->view.instance_id, worker->view.dp_rank, cause);
    return status;
}

kvr_status kvr_worker_apply(kvr_worker *worker, const kvr_batch *batch, kvr_verdict *verdicts) {
    kvr_router *router = worker->router;
    uint32_t count = batch->event_count;
    if (count == 0) {
        return KVR_OK;
    }
    worker->last_event_s = kvr_router_now(router);
    kvr_worker *target = batch->has_rank ? kvr_roster_feed(worker, batch->dp_rank) : worker;
    if (!target || count > KVR_MAX_BATCH_EVENTS || !KVR_RESERVE(router->changes, count) ||
        !KVR_RESERVE(router->judgements, count)) {
        for (uint32_t i = 0; verdicts && i < count; i++) {
            verdicts[i] = (kvr_verdict){.reason = "no_room"};
        }
        return lose_message(worker, count > KVR_MAX_BATCH_EVENTS ? KVR_ELIMIT : KVR_ENOMEM,
                            target ? "no room for its events" : "no room for the rank it names");
    }
    if (admit(worker, target, batch, verdicts)) {
        kvr_worker_void_guesses(target);
    }
    uint64_t orphans_before = target->rank->orphan_stores;
    kvr_rank_apply(target->rank, router->changes.items, count);
    router->totals.orphan_stores += target->rank->orphan_stores - orphans_before;
    kvr_worker_sync_blindness(target);
    kvr_learn_batch(target, router->changes.items, count);
    return KVR_OK;
}

kvr_status kvr_worker_ingest(kvr_worker *worker, const void *payload, size_t size) {
    kvr_batch batch;
    kvr_error error;
    kvr_status status = kvr_decoder_decode(worker->router->decoder, payload, size, &batch, &error);
    return status == KVR_OK ? kvr_worker_apply(worker, &batch, NULL)
                            : lose_message(worker, status, error.message);
}
