#include "ports/control/control.h"

#include <stdlib.h>

#include "core/base/clock.h"
#include "ports/control/handlers.h"

/* Scratch memory beyond this goes back each second, so that one huge request does not keep it. */
enum { KEPT_SCRATCH_BYTES = 4 << 20 };

static void trim_scratch(kvr_scratch *scratch, size_t kept_bytes) {
    if (scratch->reply.capacity > kept_bytes) {
        kvr_buf_free(&scratch->reply);
    }
    for (size_t i = 0; i < KVR_COUNT(scratch->texts); i++) {
        if (scratch->texts[i].capacity > kept_bytes) {
            kvr_buf_free(&scratch->texts[i]);
        }
    }
    if (scratch->tokens.capacity * sizeof(uint32_t) > kept_bytes) {
        free(scratch->tokens.items);
        scratch->tokens = (kvr_tokens){0};
    }
    if (scratch->hashes.capacity * sizeof(uint64_t) > kept_bytes) {
        free(scratch->hashes.items);
        scratch->hashes = (kvr_hashes){0};
    }
}

static void record_history(kvr_control *control, double now_s) {
    kvr_hit_totals hits = kvr_dispatch_get_hits(control->dispatch);
    kvr_history_add(&control->history, (kvr_sample){.time_s = now_s,
                                                    .all = control->summary.totals,
                                                    .requests = hits.requests,
                                                    .prompt_tokens = hits.prompt_tokens,
                                                    .best_tokens = hits.best_tokens,
                                                    .predicted_tokens = hits.predicted_tokens,
                                                    .reported_tokens = hits.reported_tokens});
}

void kvr_control_tick(kvr_control *control, double now_s) {
    record_history(control, now_s);
    trim_scratch(&control->scratch, KEPT_SCRATCH_BYTES);
}

void kvr_control_count_request(void *control, const kvr_record *record) {
    kvr_summary_add(&((kvr_control *)control)->summary, record);
}

kvr_status kvr_control_open(kvr_control *control, kvr_http_server_options options,
                            const char *token_file, bool no_auth, kvr_error *error) {
    control->started_s = kvr_now_s();
    control->no_auth = no_auth;
    kvr_status status = kvr_access_start(control, &options.address, token_file, error);
    if (status != KVR_OK) {
        return status;
    }
    options.handler = kvr_control_handle;
    options.on_head = kvr_control_check_head;
    options.context = control;
    options.descriptors = KVR_FOR_CONTROL;
    control->server = kvr_http_server_new(control->base, &options, error);
    return control->server ? KVR_OK : KVR_EIO;
}

void kvr_control_close(kvr_control *control) {
    kvr_http_server_free(control->server);
}

void kvr_control_free(kvr_control *control) {
    trim_scratch(&control->scratch, 0);
    kvr_summary_free(&control->summary);
    free(control->token);
}
