#include "ha/snapshot/export.h"

#include <stdio.h>

#include "core/base/clock.h"
#include "core/base/text.h"

static const double DEADLINE_S = 600;

static void count_failure(kvr_exports *exports, const char *reason) {
    exports->failed++;
    kvr_log_limited(&exports->limiter, kvr_now_s(), KVR_LOG_WARN,
                    "a request for a snapshot failed: %s", reason);
}

void kvr_exports_refuse(kvr_exports *exports, kvr_http_call *call, const char *reason) {
    char body[sizeof(kvr_error) + sizeof "{\"error\":\"\"}"];
    snprintf(body, sizeof body, "{\"error\":\"%s\"}", reason);
    count_failure(exports, reason);
    kvr_http_respond(call, &(kvr_http_reply){503, "application/json", .body = kvr_text_of(body)});
}

static void release(kvr_export *export) {
    kvr_capture_free(export->capture);
    kvr_task_cancel(&export->task);
    *export = (kvr_export){0};
}

static void on_gone(void *context) {
    kvr_export *export = context;
    count_failure(export->all, "the client left, or stopped reading");
    release(export);
}

static void on_writable(void *context) {
    kvr_task_wake(&((kvr_export *)context)->task);
}

static void give_up(kvr_export *export, const char *reason) {
    count_failure(export->all, reason);
    kvr_http_abort(export->call);
    release(export);
}

static bool send_piece(void *context, double now_s) {
    kvr_export *export = context;
    double left_s = export->deadline_s - now_s;
    if (left_s <= 0) {
        give_up(export, "the client read too slowly");
        return false;
    }
    kvr_text piece;
    kvr_capture_result result = kvr_capture_step(export->capture, &piece);
    if (result == KVR_CAPTURE_NO_MEMORY) {
        give_up(export, "out of memory");
    } else if (result == KVR_CAPTURE_LAST) {
        export->all->sent += export->with_ranks;
        kvr_http_end(export->call, piece);
        release(export);
    } else if (piece.size == 0 || kvr_http_send(export->call, piece)) {
        return true;
    } else {
        kvr_task_wake_in(&export->task, left_s);
    }
    return false;
}

static void stream(kvr_exports *exports, kvr_export *export, kvr_http_call *call, bool with_ranks) {
    *export = (kvr_export){.all = exports,
                           .call = call,
                           .capture = kvr_capture_new(exports->host, with_ranks),
                           .task = {exports->host->base, send_piece, .context = export},
                           .deadline_s = kvr_now_s() + DEADLINE_S,
                           .with_ranks = with_ranks};
    if (!export->capture) {
        release(export);
        kvr_exports_refuse(exports, call, "out of memory");
        return;
    }
    kvr_http_watch(call, (kvr_http_watcher){on_gone, on_writable, export});
    kvr_http_begin(call, &(kvr_http_reply){200, "application/octet-stream",
                                           .headers = kvr_text_of("Cache-Control: no-store\r\n")});
    kvr_task_wake(&export->task);
}

void kvr_exports_serve(kvr_exports *exports, kvr_http_call *call, const kvr_http_request *request) {
    for (size_t i = 0; i < KVR_MAX_EXPORTS; i++) {
        if (!exports->running[i].call) {
            stream(exports, &exports->running[i], call,
                   !kvr_text_is(request->query, "ranks=false"));
            return;
        }
    }
    kvr_exports_refuse(exports, call, "too many snapshots are being sent; try again later");
}

void kvr_exports_write_metrics(const kvr_exports *exports, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_snapshot_exports_total", KVR_COUNTER,
                    "Snapshots asked of this replica, by result.");
    kvr_prom_sample(prom, KVR_LABELS("result", "ok"), (double)exports->sent);
    kvr_prom_sample(prom, KVR_LABELS("result", "error"), (double)exports->failed);
}
