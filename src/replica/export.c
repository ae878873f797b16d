#include "replica/export.h"

#include <stdio.h>

#include "base/clock.h"
#include "base/text.h"

static kvr_http_reply snapshot_reply(kvr_text body) {
    return (kvr_http_reply){.status = 200,
                            .content_type = "application/octet-stream",
                            .headers = kvr_text_of("Cache-Control: no-store\r\n"),
                            .body = body};
}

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

static bool write_in_child(void *context, int out_fd) {
    const kvr_export *export = context;
    return kvr_host_capture(export->all->host, true, kvr_write_to_fd, &out_fd);
}

static void on_piece(void *context, kvr_text piece) {
    kvr_export *export = context;
    if (!kvr_http_send(export->call, piece)) {
        kvr_child_pause(export->child, true);
    }
}

static void on_writable(void *context) {
    kvr_export *export = context;
    kvr_child_pause(export->child, false);
}

static void on_gone(void *context) {
    kvr_export *export = context;
    export->call = NULL;
    kvr_child_cancel(export->child);
}

static void on_written(void *context, bool ok) {
    kvr_export *export = context;
    export->child = NULL;
    if (!export->call) {
        count_failure(export->all, "the client left, or stopped reading");
    } else if (!ok) {
        count_failure(export->all, "its writer died; check for a lack of memory");
        kvr_http_abort(export->call);
    } else {
        export->all->sent++;
        kvr_http_end(export->call, (kvr_text){0});
    }
}

static void stream(kvr_exports *exports, kvr_export *export, kvr_http_call *call) {
    kvr_child_task task = {write_in_child, on_piece, on_written, .context = export};
    kvr_error error;
    *export = (kvr_export){.all = exports, .call = call};
    export->child = kvr_child_start(exports->host->base, &task, &error);
    if (!export->child) {
        kvr_exports_refuse(exports, call, error.message);
        return;
    }
    kvr_http_reply reply = snapshot_reply((kvr_text){0});
    kvr_http_watch(call, (kvr_http_watcher){on_gone, on_writable, export});
    kvr_child_pause(export->child, !kvr_http_begin(call, &reply));
}

static void send_registrations(kvr_exports *exports, kvr_http_call *call) {
    kvr_buf body = {0};
    if (kvr_host_capture(exports->host, false, kvr_write_to_buf, &body)) {
        kvr_http_reply reply = snapshot_reply(kvr_buf_text(&body));
        kvr_http_respond(call, &reply);
    } else {
        kvr_exports_refuse(exports, call, "out of memory");
    }
    kvr_buf_free(&body);
}

void kvr_exports_serve(kvr_exports *exports, kvr_http_call *call, const kvr_http_request *request) {
    if (kvr_text_is(request->query, "ranks=false")) {
        send_registrations(exports, call);
        return;
    }
    for (size_t i = 0; i < KVR_MAX_EXPORTS; i++) {
        if (!exports->running[i].child) {
            stream(exports, &exports->running[i], call);
            return;
        }
    }
    kvr_exports_refuse(exports, call, "too many snapshots are being sent; try again later");
}

void kvr_exports_close(kvr_exports *exports) {
    for (size_t i = 0; i < KVR_MAX_EXPORTS; i++) {
        kvr_child_free(exports->running[i].child);
        exports->running[i].child = NULL;
    }
}

void kvr_exports_write_metrics(const kvr_exports *exports, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_snapshot_exports_total", KVR_COUNTER,
                    "Snapshots asked of this replica, by result.");
    kvr_prom_sample(prom, KVR_LABELS("result", "ok"), (double)exports->sent);
    kvr_prom_sample(prom, KVR_LABELS("result", "error"), (double)exports->failed);
}
