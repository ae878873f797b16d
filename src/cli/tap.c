/* tap.c: `kvroute tap`. Its verdicts come from a real router, so they are what `serve` would say.
 */
#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/streams.h"
#include "cli/tap_print.h"
#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/events/source.h"
#include "io/loop/task.h"

static const double TICK_S = 0.25;
static const double PATIENCE_S = 3;

typedef struct {
    const char *endpoint;
    const char *replay_endpoint;
    const char *topic;
    const char *policies;
    const char *record;
    uint64_t count;
    bool bind;
    kvr_tap_style style;
} tap_options;

typedef struct tap_run tap_run;

typedef struct {
    tap_run *run;
    uint64_t number; /* from 1 */
    char *topic;     /* if the tap binds */
    kvr_worker *worker;
    kvr_source *source;
} sender;

struct tap_run {
    const tap_options *options;
    kvr_streams streams;
    kvr_router *router;
    kvr_decoder *decoder;
    kvr_listener *listener;
    KVR_ARRAY(sender *) senders;
    KVR_ARRAY(kvr_verdict) verdicts;
    kvr_task ticker;
    FILE *recording;
    kvr_buf lines;
    uint64_t printed;
    bool warned;
    bool ended;
    kvr_status status;
    kvr_error error;
};

/* ---- Printing ------------------------------------------------------------------------------ */

static void end(tap_run *run, kvr_status status) {
    run->status = run->ended ? run->status : status;
    run->ended = true;
    event_base_loopbreak(run->streams.base);
}

/* A reader that has had enough, such as `head`, is no failure. */
static void flush_lines(tap_run *run, FILE *to, const char *name) {
    kvr_text lines = kvr_buf_text(&run->lines);
    if (run->lines.failed) {
        end(run, kvr_fail(&run->error, KVR_ENOMEM, "out of memory"));
    } else if (fwrite(lines.data, 1, lines.size, to) != lines.size || fflush(to) != 0) {
        bool is_failure = errno != EPIPE || to != stdout;
        kvr_error_set(&run->error, "cannot write %s: %s", name, strerror(errno));
        end(run, is_failure ? KVR_EIO : KVR_OK);
    }
    kvr_buf_clear(&run->lines);
}

static kvr_tap_style style_of(const sender *from) {
    kvr_tap_style style = from->run->options->style;
    style.topic = from->topic;
    return style;
}

static void note(sender *from, const char *what, const char *detail) {
    kvr_tap_style style = style_of(from);
    if (!from->run->ended) {
        kvr_tap_print_note(&from->run->lines, &style, what, detail);
        flush_lines(from->run, stdout, "the output");
    }
}

static void print_batch(sender *from, uint64_t seq, const kvr_batch *batch) {
    tap_run *run = from->run;
    kvr_tap_style style = style_of(from);
    kvr_router_set_time(run->router, kvr_now_s());
    if (!KVR_RESERVE(run->verdicts, batch->event_count) ||
        kvr_worker_apply(from->worker, batch, run->verdicts.items) != KVR_OK) {
        note(from, "unapplied", "the router could not apply a batch");
        return;
    }
    bool is_last = false;
    for (uint32_t i = 0; i < batch->event_count && !is_last; i++) {
        kvr_tap_print_event(&run->lines, &style, seq, batch, &batch->events[i],
                            &run->verdicts.items[i]);
        is_last = ++run->printed == run->options->count;
    }
    flush_lines(run, stdout, "the output");
    if (is_last) {
        end(run, KVR_OK);
    }
}

static void on_batch(void *context, uint64_t seq, kvr_text payload) {
    sender *from = context;
    tap_run *run = from->run;
    if (run->recording && !run->ended) {
        kvr_tap_record_batch(&run->lines, from->number, from->topic, seq, payload);
        flush_lines(run, run->recording, run->options->record);
    }
    kvr_batch batch;
    kvr_error error;
    if (kvr_decoder_decode(run->decoder, payload.data, payload.size, &batch, &error) != KVR_OK) {
        kvr_worker_empty(from->worker);
        note(from, "undecodable", error.message);
    } else if (!run->ended) {
        print_batch(from, seq, &batch);
    }
}

static void on_lost(void *context) {
    sender *from = context;
    kvr_worker_empty(from->worker);
    note(from, "lost", NULL);
}

static void on_restart(void *context) {
    sender *from = context;
    kvr_worker_restart(from->worker);
    note(from, "restart", NULL);
}

/* ---- Setting up ---------------------------------------------------------------------------- */

static kvr_status add_sender(tap_run *run, const char *topic, uint32_t dp_rank, kvr_error *error) {
    const tap_options *options = run->options;
    sender *added = calloc(1, sizeof *added);
    if (!added || !KVR_PUSH(run->senders, added)) {
        free(added);
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    *added = (sender){.run = run, .number = run->senders.count};
    if (options->bind && !(added->topic = kvr_text_dup(kvr_text_of(topic)))) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    kvr_worker_config worker = {
        .instance_id = added->number, .dp_rank = dp_rank, .model = kvr_text_of("tap")};
    kvr_source_config source = {.name = added->topic,
                                .endpoint = options->endpoint,
                                .replay_endpoint = options->replay_endpoint,
                                .bind = options->bind,
                                .topic = topic,
                                .dp_rank = dp_rank,
                                .handler = {on_batch, on_lost, on_restart, NULL},
                                .context = added};
    kvr_status status = kvr_router_add_worker(run->router, &worker, &added->worker, error);
    return status != KVR_OK ? status
                            : kvr_source_open(run->streams.sockets, &source, &added->source, error);
}

static void on_sender(void *context, const char *topic, uint32_t dp_rank) {
    tap_run *run = context;
    const char *wanted = run->options->topic;
    if (!run->ended && (!wanted || kvr_text_starts(kvr_text_of(topic), wanted))) {
        kvr_status status = add_sender(run, topic, dp_rank, &run->error);
        if (status != KVR_OK) {
            end(run, status);
        }
    }
}

/* Silence has two causes, and they need different fixes. */
static void explain_silence(tap_run *run) {
    kvr_source_status status;
    kvr_source_get_status(run->senders.items[0]->source, &status);
    if (!status.has_seq && status.link_age_s >= PATIENCE_S) {
        run->warned = true;
        kvr_log(KVR_LOG_WARN, "%s: %s", status.endpoint,
                status.connected ? "connected, but no event yet. Send the engine a request"
                                 : "nothing listens there. If the engine's endpoint has no *, it "
                                   "connects out: use --bind");
    }
}

static bool on_tick(void *context, double now_s) {
    tap_run *run = context;
    kvr_task_wake_in(&run->ticker, TICK_S);
    if (!run->warned && !run->options->bind) {
        explain_silence(run);
    }
    return kvr_router_tick(run->router, now_s);
}

/* It will hold prompts' tokens and salts, so only its owner may read it. */
static kvr_status open_recording(tap_run *run, const char *path) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    struct stat file;
    bool opened =
        fd >= 0 && fstat(fd, &file) == 0 && (!S_ISREG(file.st_mode) || fchmod(fd, 0600) == 0);
    run->recording = opened ? fdopen(fd, "w") : NULL;
    if (!run->recording) {
        kvr_error_set(&run->error, "cannot write %s: %s", path, strerror(errno));
        if (fd >= 0) {
            close(fd);
        }
        return KVR_EIO;
    }
    kvr_tap_record_header(&run->lines, run->options->endpoint);
    flush_lines(run, run->recording, path);
    return run->status;
}

static kvr_status make_router(tap_run *run) {
    kvr_watchdog_arm();
    run->router = kvr_router_new(NULL);
    run->decoder = kvr_decoder_new();
    run->ticker = (kvr_task){.base = run->streams.base, .work = on_tick, .context = run};
    if (!run->router || !run->decoder) {
        return kvr_fail(&run->error, KVR_ENOMEM, "out of memory");
    }
    if (run->options->policies) {
        kvr_policy *policy = kvr_policy_load(run->options->policies, NULL, &run->error);
        if (!policy) {
            return KVR_EIO;
        }
        kvr_router_set_policy(run->router, policy);
    }
    return KVR_OK;
}

static kvr_status start(tap_run *run) {
    const tap_options *options = run->options;
    kvr_status status = kvr_streams_open(&run->streams, &run->error);
    status = status != KVR_OK ? status : make_router(run);
    if (status != KVR_OK) {
        return status;
    }
    status = options->bind ? kvr_listener_open(run->streams.sockets, options->endpoint, on_sender,
                                               run, &run->listener, &run->error)
                           : add_sender(run, options->topic, 0, &run->error);
    return status == KVR_OK && options->record ? open_recording(run, options->record) : status;
}

static void stop(tap_run *run) {
    for (size_t i = 0; i < run->senders.count; i++) {
        kvr_source_close(run->senders.items[i]->source);
        free(run->senders.items[i]->topic);
        free(run->senders.items[i]);
    }
    if (run->recording) {
        fclose(run->recording); /* each line was flushed, and checked */
    }
    kvr_listener_close(run->listener);
    kvr_task_cancel(&run->ticker);
    kvr_streams_close(&run->streams);
    kvr_router_free(run->router);
    kvr_decoder_free(run->decoder);
    kvr_buf_free(&run->lines);
    free(run->senders.items);
    free(run->verdicts.items);
}

static int tap(const tap_options *options) {
    tap_run run = {.options = options};
    run.status = start(&run);
    if (run.status == KVR_OK) {
        kvr_log(KVR_LOG_INFO, "%s %s", run.listener ? "listening at" : "following",
                run.listener ? kvr_listener_endpoint(run.listener) : options->endpoint);
        kvr_task_wake(&run.ticker);
        event_base_dispatch(run.streams.base);
    }
    stop(&run);
    return kvr_streams_exit("tap", run.status, &run.error);
}

int kvr_command_tap(int argc, char **argv) {
    tap_options options = {0};
    const kvr_flag flags[] = {
        {"replay", "ENDPOINT", "Fetch earlier and lost batches from here",
         .string = &options.replay_endpoint},
        {"bind", NULL, "Bind ENDPOINT, for engines that connect out", .on = &options.bind},
        {"topic", "TEXT", "Only topics that begin with this", .string = &options.topic},
        {"policies", "DIR", "Judge with this policy's gate", .string = &options.policies},
        {"count", "N", "Exit after this many events", .integer = &options.count},
        {"json", NULL, "Print JSON lines, with every hash", .on = &options.style.json},
        {"show-salts", NULL, "Print cache salts, which are secrets", .on = &options.style.salts},
        {"record", "FILE", "Also save each message, salts and tokens included",
         .string = &options.record},
    };
    const kvr_usage usage = {
        .synopsis = "tap ENDPOINT [options]",
        .about = "Prints an engine's events as they come, each with the router's verdict and id.",
        .flags = flags,
        .flag_count = KVR_COUNT(flags),
        .operand_name = "ENDPOINT",
        .operand = &options.endpoint};
    int exit_status;
    if (!kvr_flags_parse(&usage, argc, argv, &exit_status)) {
        return exit_status;
    }
    if (options.bind && options.replay_endpoint && !options.topic) {
        return kvr_usage_error(argv[0], "with --bind, --replay needs its engine's --topic");
    }
    return tap(&options);
}
