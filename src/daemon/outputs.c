#include "daemon/outputs.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/logging.h"

enum { LOG_BACKLOG_BYTES = 1 << 20, REQUEST_BACKLOG_BYTES = 16 << 20 };

static const double CLOSING_WAIT_S = 2;
static const char *const names[] = {"log", "access log", "trace"};
static const char *const labels[] = {"log", "access_log", "trace"};

/* Opens nothing for a NULL path. "-" is standard output. */
static bool open_file(kvr_line_writer **writer, const char *path, unsigned mode, kvr_error *error) {
    if (path) {
        kvr_line_writer_options options = {.path = strcmp(path, "-") == 0 ? NULL : path,
                                           .fd = STDOUT_FILENO,
                                           .mode = mode,
                                           .max_bytes = REQUEST_BACKLOG_BYTES};
        *writer = kvr_line_writer_open(&options, error);
    }
    return !path || *writer;
}

/* A file has no reader to wait for, and lines that go straight to it survive a crash. */
static bool open_log(kvr_line_writer **writer, kvr_error *error) {
    struct stat file;
    if (fstat(STDERR_FILENO, &file) == 0 && S_ISREG(file.st_mode)) {
        return true;
    }
    *writer = kvr_line_writer_open(
        &(kvr_line_writer_options){.fd = STDERR_FILENO, .max_bytes = LOG_BACKLOG_BYTES}, error);
    return *writer;
}

kvr_status kvr_outputs_open(kvr_outputs *outputs, const kvr_config *config, kvr_error *error) {
    kvr_line_writer **writers = outputs->writers;
    bool ok = open_log(&writers[KVR_OUTPUT_LOG], error);
    kvr_logging_start(config->json_logs, writers[KVR_OUTPUT_LOG]);
    ok = ok && open_file(&writers[KVR_OUTPUT_ACCESS_LOG], config->access_log, 0640, error) &&
         open_file(&writers[KVR_OUTPUT_TRACE], config->trace_out, 0644, error);
    return ok ? KVR_OK : KVR_EIO;
}

void kvr_outputs_close(kvr_outputs *outputs) {
    kvr_log_set_sink(NULL, NULL);
    for (kvr_output_kind kind = 0; kind < KVR_OUTPUT_COUNT; kind++) {
        kvr_line_writer_close(outputs->writers[kind], CLOSING_WAIT_S);
    }
}

void kvr_outputs_reopen(kvr_outputs *outputs) {
    for (kvr_output_kind kind = 0; kind < KVR_OUTPUT_COUNT; kind++) {
        if (outputs->writers[kind]) {
            kvr_line_writer_reopen(outputs->writers[kind]);
        }
    }
}

static void check(kvr_outputs *outputs, kvr_output_kind kind, double now_s) {
    kvr_line_writer_stats stats = kvr_line_writer_get_stats(outputs->writers[kind]);
    if (stats.error != 0) {
        kvr_log_limited(&outputs->limiters[kind], now_s, KVR_LOG_WARN,
                        "cannot write the %s: %s. Requests are served all the same", names[kind],
                        strerror(stats.error));
    } else if (stats.dropped > outputs->reported_drops[kind]) {
        kvr_log_limited(&outputs->limiters[kind], now_s, KVR_LOG_WARN,
                        "the %s has lost %" PRIu64 " lines so far; check its reader or its disk",
                        names[kind], stats.dropped);
    }
    outputs->reported_drops[kind] = stats.dropped;
}

void kvr_outputs_check(kvr_outputs *outputs, double now_s) {
    for (kvr_output_kind kind = 0; kind < KVR_OUTPUT_COUNT; kind++) {
        if (outputs->writers[kind]) {
            check(outputs, kind, now_s);
        }
    }
}

static double dropped(const kvr_outputs *outputs, kvr_output_kind kind) {
    kvr_line_writer *writer = outputs->writers[kind];
    return writer ? (double)kvr_line_writer_get_stats(writer).dropped : 0;
}

void kvr_outputs_write_metrics(const kvr_outputs *outputs, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_output_dropped_lines_total", KVR_COUNTER,
                    "Lines lost because their reader or disk fell behind, or failed.");
    for (kvr_output_kind kind = 0; kind < KVR_OUTPUT_COUNT; kind++) {
        kvr_prom_sample(prom, KVR_LABELS("output", labels[kind]), dropped(outputs, kind));
    }
    if (outputs->writers[KVR_OUTPUT_TRACE]) {
        kvr_prom_single(prom, "kvroute_proxy_trace_dropped_total", KVR_COUNTER,
                        "Requests left out of the trace, as its file fell behind.",
                        dropped(outputs, KVR_OUTPUT_TRACE));
    }
}
