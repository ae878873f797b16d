/* relay.c: `kvroute relay`, the library's relay between sockets. */
#include <event2/event.h>
#include <inttypes.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/streams.h"
#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "fleet/events/publisher.h"
#include "fleet/events/source.h"

enum { MAX_INPUTS = 64, MAX_LOGGED_REASONS = 16, LINGER_MS = 1000 };

static const char REPLAY_OPTION[] = ",replay=";
static const double TICK_S = 0.25;
static const double PATIENCE_S = 1;
static const double PATIENCE_WITH_REPLAY_S = 10;

typedef struct relay_run relay_run;

typedef struct {
    relay_run *run;
    uint32_t index;
    char *endpoint;
    const char *replay_endpoint; /* in the same allocation, or NULL */
    kvr_source *source;
    bool may_hold; /* any block */
    kvr_limiter log;
} input;

struct relay_run {
    kvr_streams streams;
    kvr_decoder *decoder;
    kvr_relay *relay;
    kvr_encoder *encoder;
    kvr_publisher *publisher;
    struct event *ticker;
    input inputs[MAX_INPUTS];
    uint32_t input_count;
    struct {
        uint64_t count;
        kvr_limiter log;
    } drops[MAX_LOGGED_REASONS];
    kvr_limiter memory_log;
};

/* ---- Relaying ------------------------------------------------------------------------------ */

/* A batch that cannot be sent still takes a number, so that consumers know of the loss. */
static void publish(relay_run *run, kvr_status status, const kvr_batch *out) {
    kvr_text payload;
    if (out->event_count == 0) {
        return;
    }
    if (kvr_encoder_encode(run->encoder, out, &payload) != KVR_OK) {
        kvr_publisher_skip(run->publisher);
    } else if (kvr_publisher_send(run->publisher, payload) == KVR_OK && status == KVR_OK) {
        return;
    }
    kvr_log_limited(&run->memory_log, kvr_now_s(), KVR_LOG_ERROR,
                    "out of memory: consumers will see a clear or a gap. Lower --buffer");
}

static void on_lost(void *context) {
    input *from = context;
    from->may_hold = false;
    kvr_batch out;
    kvr_status status = kvr_relay_empty(from->run->relay, from->index, &out);
    publish(from->run, status, &out);
}

/* A stream has no way to say "perhaps", and what is removed is never announced again. So an input
 * gets a while to come back, and longer if a replay can then prove that it is the same process. */
static void on_tick(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    relay_run *run = context;
    for (input *from = run->inputs; from < run->inputs + run->input_count; from++) {
        kvr_source_status status;
        kvr_source_get_status(from->source, &status);
        double patience_s = from->replay_endpoint ? PATIENCE_WITH_REPLAY_S : PATIENCE_S;
        if (from->may_hold && !status.connected && status.link_age_s >= patience_s) {
            kvr_log(KVR_LOG_WARN, "%s: removing its blocks, as it has gone", from->endpoint);
            on_lost(from);
        }
    }
    kvr_timer_set(run->ticker, TICK_S);
}

static void log_drops(relay_run *run) {
    kvr_relay_stats stats;
    kvr_relay_get_stats(run->relay, &stats);
    for (uint32_t i = 0; i < KVR_MIN(stats.refusal_count, (uint32_t)MAX_LOGGED_REASONS); i++) {
        const kvr_refusal *row = &stats.refusals[i];
        if (row->count > run->drops[i].count) {
            run->drops[i].count = row->count;
            kvr_log_limited(&run->drops[i].log, kvr_now_s(), KVR_LOG_WARN,
                            "dropping events as %s, %" PRIu64 " so far. Only one engine's own GPU "
                            "events are relayed; 'kvroute tap' shows what an input sends",
                            row->reason, row->count);
        }
    }
}

static void on_batch(void *context, uint64_t seq, kvr_text payload) {
    input *from = context;
    relay_run *run = from->run;
    kvr_batch batch;
    kvr_error error;
    if (kvr_decoder_decode(run->decoder, payload.data, payload.size, &batch, &error) != KVR_OK) {
        kvr_log_limited(&from->log, kvr_now_s(), KVR_LOG_WARN,
                        "%s: removing its blocks, as batch %" PRIu64 " may have held a removal: %s",
                        from->endpoint, seq, error.message);
        on_lost(from);
        return;
    }
    from->may_hold = true;
    kvr_batch out;
    kvr_status status = kvr_relay_apply(run->relay, from->index, &batch, NULL, &out);
    publish(run, status, &out);
    log_drops(run);
}

static void log_totals(const relay_run *run) {
    kvr_relay_stats stats;
    kvr_relay_get_stats(run->relay, &stats);
    kvr_buf reasons = {0};
    for (uint32_t i = 0; i < stats.refusal_count; i++) {
        kvr_buf_printf(&reasons, "; %s %" PRIu64, stats.refusals[i].reason,
                       stats.refusals[i].count);
    }
    kvr_log(KVR_LOG_INFO, "admitted %" PRIu64 " events and dropped %" PRIu64 "%s",
            stats.events_admitted, stats.events_dropped, kvr_buf_string(&reasons));
    kvr_buf_free(&reasons);
}

/* ---- Setting up ---------------------------------------------------------------------------- */

/* `word` is ENDPOINT or ENDPOINT,replay=ENDPOINT. */
static kvr_status add_input(relay_run *run, const char *word, const char *to, kvr_error *error) {
    if (run->input_count == MAX_INPUTS) {
        return kvr_fail(error, KVR_EINVAL, "--from takes at most %d endpoints", MAX_INPUTS);
    }
    input *added = &run->inputs[run->input_count];
    *added = (input){.run = run, .index = run->input_count};
    added->endpoint = kvr_text_dup(kvr_text_of(word));
    if (!added->endpoint) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    run->input_count++;
    char *option = strstr(added->endpoint, REPLAY_OPTION);
    if (option) {
        *option = '\0';
        added->replay_endpoint = option + strlen(REPLAY_OPTION);
    }
    if (strcmp(added->endpoint, to) == 0) {
        return kvr_fail(error, KVR_EINVAL, "%s is both --from and --to", to);
    }
    for (const input *other = run->inputs; other < added; other++) {
        if (strcmp(other->endpoint, added->endpoint) == 0) {
            return kvr_fail(error, KVR_EINVAL, "--from %s is given twice", added->endpoint);
        }
    }
    kvr_source_config config = {.endpoint = added->endpoint,
                                .replay_endpoint = added->replay_endpoint,
                                .handler = {on_batch, on_lost, on_lost, NULL},
                                .context = added};
    return kvr_source_open(run->streams.sockets, &config, &added->source, error);
}

static kvr_status start(relay_run *run, const kvr_words *from, const kvr_publisher_config *to,
                        kvr_encoding encoding, kvr_error *error) {
    run->decoder = kvr_decoder_new();
    run->encoder = kvr_encoder_new(encoding);
    run->relay = kvr_relay_new((uint32_t)from->count);
    if (!run->decoder || !run->encoder || !run->relay) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    kvr_status status = kvr_streams_open(&run->streams, error);
    for (size_t i = 0; status == KVR_OK && i < from->count; i++) {
        status = add_input(run, from->items[i], to->endpoint, error);
    }
    if (status == KVR_OK && !(run->ticker = evtimer_new(run->streams.base, on_tick, run))) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    return status != KVR_OK ? status
                            : kvr_publisher_open(run->streams.sockets, to, &run->publisher, error);
}

static void stop(relay_run *run) {
    for (uint32_t i = 0; i < run->input_count; i++) {
        kvr_source_close(run->inputs[i].source);
        free(run->inputs[i].endpoint);
    }
    kvr_publisher_close(run->publisher);
    kvr_event_free(run->ticker);
    kvr_streams_close(&run->streams);
    kvr_relay_free(run->relay);
    kvr_encoder_free(run->encoder);
    kvr_decoder_free(run->decoder);
}

static int relay(const kvr_words *from, const kvr_publisher_config *to, kvr_encoding encoding) {
    relay_run run = {0};
    kvr_error error;
    kvr_status status = start(&run, from, to, encoding, &error);
    if (status == KVR_OK) {
        kvr_publisher_status bound;
        kvr_publisher_get_status(run.publisher, &bound);
        kvr_log(KVR_LOG_INFO, "publishing at %s %s%s", bound.endpoint,
                bound.replay_endpoint ? "with replay at " : "with no replay; --replay offers one",
                bound.replay_endpoint ? bound.replay_endpoint : "");
        kvr_timer_set(run.ticker, TICK_S);
        event_base_dispatch(run.streams.base);
        /* The next relay will not know these blocks, and so would never remove them. */
        for (uint32_t i = 0; i < run.input_count; i++) {
            on_lost(&run.inputs[i]);
        }
        log_totals(&run);
    }
    stop(&run);
    return kvr_streams_exit("relay", status, &error);
}

int kvr_command_relay(int argc, char **argv) {
    kvr_words from = {0};
    kvr_publisher_config to = {.linger_ms = LINGER_MS};
    const char *encoding = "map";
    uint64_t buffer = 10000;
    const kvr_flag flags[] = {
        {"from", "ENDPOINT...", "Connect here. Add ,replay=ENDPOINT to fill its gaps",
         .words = &from},
        {"to", "ENDPOINT", "Bind this, and publish there", .string = &to.endpoint},
        {"replay", "ENDPOINT", "Bind this, and serve recent batches there",
         .string = &to.replay_endpoint},
        {"buffer", "N", "How many batches to keep for that (10000)", .integer = &buffer},
        {"encoding", "map|array", "As vLLM from 0.26 (map), or to 0.20", .string = &encoding},
        {"topic", "TEXT", "The topic to publish with (empty)", .string = &to.topic},
    };
    const kvr_usage usage = {
        .synopsis = "relay --from ENDPOINT... --to ENDPOINT [options]",
        .about = "Merges one engine's event streams into one that has GPU events alone: a store\n"
                 "when a block's first copy appears, and a removal when its last copy goes.",
        .flags = flags,
        .flag_count = KVR_COUNT(flags)};
    int exit_status;
    if (!kvr_flags_parse(&usage, argc, argv, &exit_status)) {
        free(from.items);
        return exit_status;
    }
    bool as_arrays = strcmp(encoding, "array") == 0;
    if (from.count == 0 || !to.endpoint) {
        exit_status = kvr_usage_error(argv[0], "--%s is missing", from.count == 0 ? "from" : "to");
    } else if (!as_arrays && strcmp(encoding, "map") != 0) {
        exit_status = kvr_usage_error(argv[0], "--encoding is map or array, not '%s'", encoding);
    } else if (buffer == 0 || buffer > UINT32_MAX) {
        exit_status = kvr_usage_error(argv[0], "--buffer is from 1 to %" PRIu32, UINT32_MAX);
    } else {
        to.buffer_batches = (uint32_t)buffer;
        to.replay_without_topic = as_arrays; /* what consumers of those releases expect */
        exit_status = relay(&from, &to, as_arrays ? KVR_ENCODING_ARRAY : KVR_ENCODING_MAP);
    }
    free(from.items);
    return exit_status;
}
