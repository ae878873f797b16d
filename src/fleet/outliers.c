#include "fleet/outliers.h"

#include <inttypes.h>
#include <math.h>

#include "core/base/text.h"
#include "core/base/timer.h"
#include "fleet/internal.h"

enum { HISTORY_TRIES = 32, MAX_LEVEL = 30 };

/* An engine that sheds load is working, and its queue is soon shorter. */
static const double OVERLOAD_REST_S = 1;

static const char *const cause_names[KVR_REST_CAUSE_COUNT] = {"failures", "overload", "hangs"};

const char *kvr_rest_cause_name(kvr_rest_cause cause) {
    return cause_names[cause];
}

void kvr_outlier_options_complete(kvr_outlier_options *options) {
    options->failures = options->failures ? options->failures : 5;
    options->failure_percent = options->failure_percent ? options->failure_percent : 50;
    options->max_percent = options->max_percent ? options->max_percent : 50;
    options->rest_s = options->rest_s > 0 ? options->rest_s : 5;
    options->max_rest_s =
        fmax(options->max_rest_s > 0 ? options->max_rest_s : 300, options->rest_s);
    options->hang_s = options->hang_s > 0 ? options->hang_s : 1;
}

static const kvr_outlier_options *options_of(const kvr_fleet_rank *rank) {
    return &rank->instance->fleet->options.outliers;
}

static bool serves_as_base(const kvr_instance *instance, const char *name) {
    const kvr_served_model *served =
        kvr_facts_find_model(kvr_instance_facts(instance), kvr_text_of(name));
    return kvr_same_string(instance->model, name) || (served && !served->parent);
}

/* Whether `b` could take requests that `a` does not. */
static bool are_peers(const kvr_instance *a, const kvr_instance *b) {
    if (!b->probe || (a->role == KVR_ROLE_PREFILL) != (b->role == KVR_ROLE_PREFILL) ||
        strcmp(a->routing_group, b->routing_group) != 0) {
        return false;
    }
    const kvr_facts *facts = kvr_instance_facts(a);
    bool shares = serves_as_base(b, a->model);
    for (size_t i = 0; !shares && i < facts->models.count; i++) {
        shares = !facts->models.items[i].parent && serves_as_base(b, facts->models.items[i].name);
    }
    return shares;
}

/* Ranks that are down or draining count on neither side. */
static bool has_room_to_rest(const kvr_fleet_rank *rank) {
    const kvr_fleet *fleet = rank->instance->fleet;
    uint64_t peers = 0;
    uint64_t out = 1;
    for (size_t i = 0; i < fleet->instances.count; i++) {
        const kvr_instance *other = fleet->instances.items[i];
        bool counts = other->health == KVR_HEALTH_UP && are_peers(rank->instance, other);
        for (size_t at = 0; counts && at < other->ranks.count; at++) {
            const kvr_fleet_rank *peer = other->ranks.items[at];
            if (kvr_fleet_rank_is_usable(peer)) {
                peers++;
                out += peer != rank && peer->outlier.resting;
            }
        }
    }
    return 100 * out <= options_of(rank)->max_percent * peers;
}

static void on_rested(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_fleet_rank *rank = context;
    rank->outlier.resting = false;
    kvr_fleet_rank_show_state(rank);
}

/* False if memory ran out. */
static bool keep_out(kvr_fleet_rank *rank, double rest_s, double now_s) {
    kvr_outlier *outlier = &rank->outlier;
    if (!outlier->timer) {
        outlier->timer = evtimer_new(rank->instance->fleet->options.base, on_rested, rank);
    }
    if (outlier->timer) {
        outlier->resting = outlier->probing = true;
        outlier->until_s = now_s + rest_s;
        kvr_timer_set(outlier->timer, rest_s);
    }
    return outlier->timer;
}

static double rest_length_s(const kvr_fleet_rank *rank, kvr_rest_cause cause, uint32_t level) {
    const kvr_outlier_options *options = options_of(rank);
    return cause == KVR_REST_OVERLOAD
               ? fmin(ldexp(OVERLOAD_REST_S, (int)level), options->rest_s)
               : fmin(ldexp(options->rest_s, (int)level), options->max_rest_s);
}

/* Each doubling is forgotten after the rank has worked for as long as that rest had lasted. */
static void forgive(kvr_fleet_rank *rank, double now_s) {
    kvr_outlier *outlier = &rank->outlier;
    double worked_s = outlier->probing ? 0 : now_s - outlier->until_s;
    for (; outlier->level > 0; outlier->level--) {
        worked_s -= rest_length_s(rank, KVR_REST_FAILURES, outlier->level);
        if (worked_s < 0) {
            return;
        }
    }
}

static void end_rest(kvr_outlier *outlier, double now_s) {
    outlier->resting = outlier->probing = false;
    outlier->until_s = now_s;
    if (outlier->timer) {
        evtimer_del(outlier->timer);
    }
}

static void rest(kvr_fleet_rank *rank, kvr_rest_cause cause, double now_s) {
    kvr_fleet *fleet = rank->instance->fleet;
    kvr_outlier *outlier = &rank->outlier;
    if (!has_room_to_rest(rank)) {
        fleet->rests_refused++;
        if (outlier->probing) {
            end_rest(outlier, now_s);
        }
        kvr_log_limited(&fleet->refused_rest_log, now_s, KVR_LOG_WARN,
                        "worker %s rank %" PRIu32 " is not rested for its %s, as too few others "
                        "would be left; see the engines' logs",
                        rank->instance->name, rank->dp_rank, cause_names[cause]);
        return;
    }
    forgive(rank, now_s);
    double rest_s = rest_length_s(rank, cause, outlier->level);
    if (!keep_out(rank, rest_s, now_s)) {
        return;
    }
    outlier->level = KVR_MIN(outlier->level + 1, (uint32_t)MAX_LEVEL);
    outlier->history = 0;
    outlier->judged_s = now_s;
    outlier->cause = cause;
    outlier->rests++;
    fleet->rests[cause]++;
    kvr_log_limited(&fleet->rest_log, now_s, KVR_LOG_WARN,
                    "worker %s rank %" PRIu32 " rests for %g s after repeated %s; see its log",
                    rank->instance->name, rank->dp_rank, rest_s, cause_names[cause]);
}

static void note_success(kvr_fleet_rank *rank, double now_s) {
    kvr_outlier *outlier = &rank->outlier;
    outlier->failures = 0;
    outlier->history <<= 1;
    if (outlier->probing) {
        end_rest(outlier, now_s);
        kvr_log_limited(&rank->instance->fleet->recovery_log, now_s, KVR_LOG_INFO,
                        "worker %s rank %" PRIu32 " serves requests again", rank->instance->name,
                        rank->dp_rank);
    }
}

static void note_failure(kvr_fleet_rank *rank, kvr_rest_cause cause, double now_s) {
    const kvr_outlier_options *options = options_of(rank);
    kvr_outlier *outlier = &rank->outlier;
    outlier->failures += outlier->failures < UINT32_MAX;
    outlier->history = outlier->history << 1 | (cause != KVR_REST_OVERLOAD);
    uint32_t failed = (uint32_t)__builtin_popcount(outlier->history);
    if (!options->disabled && (outlier->probing || outlier->failures >= options->failures ||
                               100 * failed >= options->failure_percent * HISTORY_TRIES)) {
        rest(rank, cause, now_s);
    }
}

/* An impatient client proves nothing if the rank has meanwhile given output or published events. */
static bool hung(const kvr_fleet_rank *rank, double sent_s, double now_s) {
    kvr_source_status source = {.message_age_s = NAN};
    if (rank->source) {
        kvr_source_get_status(rank->source, &source);
    }
    double waited_s = now_s - sent_s;
    return waited_s >= options_of(rank)->hang_s && rank->outlier.output_s < sent_s &&
           !(source.message_age_s < waited_s);
}

/* A probe that is never reported holds the rank back for one more rest, and no longer. */
void kvr_outlier_begin(kvr_fleet_rank *rank, double now_s) {
    kvr_outlier *outlier = &rank->outlier;
    if (outlier->probing && !outlier->resting && has_room_to_rest(rank)) {
        outlier->probe_s = now_s;
        keep_out(rank, rest_length_s(rank, outlier->cause, outlier->level), now_s);
        kvr_fleet_rank_show_state(rank);
    }
}

void kvr_outlier_report(kvr_fleet_rank *rank, kvr_outlier_signal signal, double sent_s,
                        double now_s) {
    kvr_outlier *outlier = &rank->outlier;
    if (signal == KVR_OUTLIER_ABANDONED) {
        signal = hung(rank, sent_s, now_s) ? KVR_OUTLIER_HANG : KVR_OUTLIER_NEUTRAL;
    }
    if (signal == KVR_OUTLIER_SUCCESS) {
        outlier->output_s = now_s;
    }
    /* A try from before the last rest began has no say, nor has a failure while the health check
     * keeps the engine out anyway. During a rest, only the probe can lengthen it. */
    bool is_probe = outlier->probe_s > outlier->judged_s && sent_s >= outlier->probe_s;
    bool may_blame = rank->instance->health == KVR_HEALTH_UP && (!outlier->resting || is_probe);
    if (sent_s <= outlier->judged_s) {
        return;
    }
    if (signal == KVR_OUTLIER_SUCCESS) {
        note_success(rank, now_s);
    } else if (signal != KVR_OUTLIER_NEUTRAL && may_blame) {
        note_failure(rank,
                     signal == KVR_OUTLIER_OVERLOAD ? KVR_REST_OVERLOAD
                     : signal == KVR_OUTLIER_HANG   ? KVR_REST_HANGS
                                                    : KVR_REST_FAILURES,
                     now_s);
    } else if (is_probe) {
        outlier->resting = false; /* the probe showed nothing, so the next try is one too */
    }
    kvr_fleet_rank_show_state(rank);
}

void kvr_outlier_clear(kvr_outlier *outlier, double now_s) {
    kvr_event_free(outlier->timer);
    *outlier = (kvr_outlier){.judged_s = now_s, .rests = outlier->rests};
}
