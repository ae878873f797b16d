#include "ports/control/status/history.h"

#include "io/json/writer.h"

void kvr_history_add(kvr_history *history, kvr_sample sample) {
    history->samples[history->added++ % KVR_HISTORY_SAMPLES] = sample;
}

static void write_totals(const kvr_request_totals *all, kvr_buf *out) {
    kvr_json_put_u64(kvr_json_key(out, "ended"), all->ended);
    kvr_json_put_u64(kvr_json_key(out, "failed"), all->failed);
    kvr_json_put_u64(kvr_json_key(out, "refused"), all->refused);
    kvr_json_put_u64(kvr_json_key(out, "streams"), all->streams);
    kvr_json_put_u64(kvr_json_key(out, "route_prompt_tokens"), all->route_prompt_tokens);
    kvr_json_put_u64(kvr_json_key(out, "route_best_tokens"), all->route_best_tokens);
    kvr_json_put_u64(kvr_json_key(out, "route_predicted_tokens"), all->route_predicted_tokens);
    kvr_json_put_rounded(kvr_json_key(out, "ttft_s"), all->ttft_s, 6);
}

void kvr_history_write(const kvr_history *history, double now_s, kvr_buf *out) {
    uint64_t first =
        history->added > KVR_HISTORY_SAMPLES ? history->added - KVR_HISTORY_SAMPLES : 0;
    kvr_json_open(out, '[');
    for (uint64_t i = first; i < history->added; i++) {
        const kvr_sample *sample = &history->samples[i % KVR_HISTORY_SAMPLES];
        kvr_json_open(out, '{');
        kvr_json_put_rounded(kvr_json_key(out, "age_s"), now_s - sample->time_s, 1);
        kvr_json_put_u64(kvr_json_key(out, "requests"), sample->requests);
        kvr_json_put_u64(kvr_json_key(out, "prompt_tokens"), sample->prompt_tokens);
        kvr_json_put_u64(kvr_json_key(out, "best_tokens"), sample->best_tokens);
        kvr_json_put_u64(kvr_json_key(out, "predicted_tokens"), sample->predicted_tokens);
        kvr_json_put_u64(kvr_json_key(out, "reported_tokens"), sample->reported_tokens);
        write_totals(&sample->all, out);
        kvr_json_close(out, '}');
    }
    kvr_json_close(out, ']');
}
