#include "ha/snapshot/saver.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/timer.h"
#include "ha/snapshot/registrations.h"
#include "ha/snapshot/save_job.h"

static const double DEFAULT_INTERVAL_S = 30;
static const double CHECK_S = 1; /* how soon a changed registration is saved */

struct kvr_saver {
    const kvr_snapshot_context *host;
    kvr_state_file file;
    double interval_s;
    struct event *timer;
    kvr_buf bytes;         /* of the file, until the start */
    kvr_snapshot snapshot; /* likewise */
    bool started;
    double due_s;
    uint64_t registrations; /* their digest, at the last attempt */
    kvr_save_job *job;
    kvr_limiter limiter;
    uint64_t saves;
    uint64_t failures;
    uint64_t set_aside;
    double began_s;
    double saved_s; /* when the last good save began */
    double duration_s;
};

static void on_save_ended(void *context, const char *failure) {
    kvr_saver *saver = context;
    double now_s = kvr_now_s();
    saver->job = NULL;
    if (failure) {
        saver->failures++;
        kvr_log_limited(&saver->limiter, now_s, KVR_LOG_ERROR,
                        "the state was not saved, so a restart would find an older one: %s",
                        failure);
    } else {
        saver->saves++;
        saver->saved_s = saver->began_s;
        saver->duration_s = now_s - saver->began_s;
    }
}

static void begin_save(kvr_saver *saver) {
    saver->began_s = kvr_now_s();
    saver->due_s = saver->began_s + saver->interval_s;
    saver->job = kvr_save_job_start(saver->host, &saver->file, on_save_ended, saver);
    if (!saver->job) {
        on_save_ended(saver, "out of memory, descriptors or threads");
    }
}

/* Replay brings back the events since the last save, but nothing brings back a registration. */
static void on_timer(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_saver *saver = context;
    if (!saver->job) {
        uint64_t registrations = kvr_registrations_digest(saver->host->fleet);
        bool is_due = kvr_now_s() >= saver->due_s || registrations != saver->registrations;
        if (is_due && kvr_state_file_try_lock(&saver->file)) { /* a predecessor may have it */
            saver->registrations = registrations;
            begin_save(saver);
        }
    }
    double left_s = saver->due_s - kvr_now_s();
    kvr_timer_set(saver->timer, fmin(CHECK_S, left_s > 0 ? left_s : saver->interval_s));
}

bool kvr_saver_save_now(kvr_saver *saver) {
    if (!saver->started) {
        return true;
    }
    kvr_save_job_cancel(saver->job);
    saver->job = NULL;
    kvr_error error;
    if (kvr_state_file_lock(&saver->file, &error) != KVR_OK ||
        kvr_save_now(saver->host, &saver->file, &error) != KVR_OK) {
        kvr_log(KVR_LOG_ERROR, "the state was not saved: %s", error.message);
        return false;
    }
    kvr_log(KVR_LOG_INFO, "saved the state to %s", saver->file.path);
    return true;
}

static kvr_status set_aside(kvr_saver *saver, const char *fault, kvr_error *error) {
    kvr_buf new_path = {0};
    kvr_status status = kvr_state_file_set_aside(&saver->file, &new_path, error);
    if (status == KVR_OK) {
        saver->set_aside++;
        kvr_log(KVR_LOG_ERROR, "the state file %s %s. It is set aside as %s; starting without it",
                saver->file.path, fault, kvr_buf_string(&new_path));
    }
    kvr_buf_free(&new_path);
    return status;
}

static kvr_status load(kvr_saver *saver, kvr_error *error) {
    const char *path = saver->file.path;
    kvr_status status = kvr_buf_read_file(&saver->bytes, path, KVR_MAX_SNAPSHOT_BYTES, error);
    if (status == KVR_ENOTFOUND) {
        kvr_log(KVR_LOG_INFO, "the state file %s does not exist yet", path);
        return KVR_OK;
    }
    if (status != KVR_OK) {
        return kvr_fail(error, status, "cannot read the state file %s", error->message);
    }
    kvr_error fault;
    status = kvr_snapshot_read(&saver->snapshot, kvr_buf_text(&saver->bytes), &fault);
    if (status == KVR_EINVAL) {
        return set_aside(saver, fault.message, error);
    }
    if (status != KVR_OK) {
        return kvr_fail(error, status, "the state file %s %s", path, fault.message);
    }
    kvr_log(KVR_LOG_INFO, "loaded the state from %s (registrations: %zu, ranks: %zu)", path,
            saver->snapshot.registrations.count, saver->snapshot.ranks.count);
    return KVR_OK;
}

kvr_saver *kvr_saver_new(const kvr_snapshot_context *host, const char *path, double interval_s,
                         bool has_predecessor, kvr_error *error) {
    kvr_saver *saver = malloc(sizeof *saver);
    struct event *timer = saver ? evtimer_new(host->base, on_timer, saver) : NULL;
    if (!timer) {
        kvr_error_set(error, "out of memory");
        free(saver);
        return NULL;
    }
    *saver = (kvr_saver){.host = host, .timer = timer, .saved_s = NAN, .duration_s = NAN};
    saver->interval_s = interval_s > 0 ? interval_s : DEFAULT_INTERVAL_S;
    if (kvr_state_file_open(&saver->file, path, error) != KVR_OK ||
        (!has_predecessor && kvr_state_file_lock(&saver->file, error) != KVR_OK) ||
        load(saver, error) != KVR_OK) {
        kvr_saver_free(saver);
        return NULL;
    }
    return saver;
}

void kvr_saver_start(kvr_saver *saver) {
    const kvr_snapshot_context *host = saver->host;
    kvr_registrations_restore(host->fleet, &saver->snapshot, false);
    kvr_waiting_adopt(host->waiting, &saver->snapshot, &saver->bytes, -INFINITY);
    saver->registrations = kvr_registrations_digest(host->fleet);
    saver->due_s = kvr_now_s() + saver->interval_s;
    saver->started = true;
    kvr_timer_set(saver->timer, fmin(CHECK_S, saver->interval_s));
}

void kvr_saver_stop(kvr_saver *saver) {
    kvr_save_job_cancel(saver->job);
    saver->job = NULL;
    saver->started = false;
    event_del(saver->timer);
    kvr_state_file_close(&saver->file);
}

void kvr_saver_free(kvr_saver *saver) {
    if (saver) {
        kvr_saver_stop(saver);
        event_free(saver->timer);
        kvr_snapshot_free(&saver->snapshot);
        kvr_buf_free(&saver->bytes);
        free(saver);
    }
}

void kvr_saver_write_metrics(const kvr_saver *saver, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_snapshot_saves_total", KVR_COUNTER,
                    "Saves of the state file, by result.");
    kvr_prom_sample(prom, KVR_LABELS("result", "ok"), (double)saver->saves);
    kvr_prom_sample(prom, KVR_LABELS("result", "error"), (double)saver->failures);
    kvr_prom_single(prom, "kvroute_snapshot_set_aside_total", KVR_COUNTER,
                    "State files that could not be read, and were set aside.",
                    (double)saver->set_aside);
    kvr_prom_single(prom, "kvroute_snapshot_age_seconds", KVR_GAUGE,
                    "The age of the last state that this process saved.",
                    kvr_now_s() - saver->saved_s);
    kvr_prom_single(prom, "kvroute_snapshot_duration_seconds", KVR_GAUGE,
                    "How long the last save took, in the background.", saver->duration_s);
}
