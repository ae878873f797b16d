#include "dispatch/access_log.h"

#include <math.h>

#include "core/base/clock.h"
#include "io/json/writer.h"

enum { DECIMALS = 6 };

void kvr_put_utc(kvr_buf *out, double time_s) {
    struct timeval time = kvr_timeval(time_s);
    struct tm utc;
    char text[32];
    kvr_buf_add(out, text, strftime(text, sizeof text, "%FT%T", gmtime_r(&time.tv_sec, &utc)));
    kvr_buf_printf(out, ".%03dZ", (int)(time.tv_usec / 1000));
}

static void put_string(kvr_buf *line, const char *name, const char *value) {
    kvr_json_put_string(kvr_json_key(line, name), value);
}

static void put_number(kvr_buf *line, const char *name, double value) {
    kvr_json_put_rounded(kvr_json_key(line, name), value, DECIMALS);
}

static void write_request(const kvr_record *record, kvr_buf *line) {
    char id[KVR_DECISION_ID_BYTES];
    kvr_decision_id_format(record->id, id);
    kvr_buf_puts(kvr_json_key(line, "time"), "\"");
    kvr_put_utc(line, kvr_clock_s(CLOCK_REALTIME) - record->latency_s);
    kvr_buf_puts(line, "\"");
    put_string(line, "id", id);
    put_string(line, "client_id", kvr_record_get(record, KVR_RECORD_CLIENT_ID));
    put_string(line, "tenant", kvr_record_get(record, KVR_RECORD_TENANT));
    put_string(line, "model", kvr_record_get(record, KVR_RECORD_MODEL));
    put_string(line, "path", kvr_record_is_route(record) ? "/route" : record->via);
}

static void write_outcome(const kvr_record *record, kvr_buf *line) {
    const kvr_record_try *served = kvr_record_last_try(record, false);
    put_number(line, "status", record->status != 0 ? (double)record->status : NAN);
    put_string(line, "result", record->result);
    put_string(line, "reason", kvr_record_reason(record));
    put_string(line, "worker", kvr_record_worker(record, served));
    put_number(line, "dp_rank", served ? (double)served->chosen.dp_rank : NAN);
    put_string(line, "prefill_worker",
               kvr_record_worker(record, kvr_record_last_try(record, true)));
    kvr_json_put_u64(kvr_json_key(line, "tries"), kvr_record_sent_tries(record));
    put_string(line, "token_source", record->token_source);
}

void kvr_access_log_format(const kvr_record *record, kvr_buf *line) {
    kvr_json_open(line, '{');
    write_request(record, line);
    write_outcome(record, line);
    put_number(line, "tokenize_s", record->tokenize_s);
    put_number(line, "queue_s", record->queue_s);
    put_number(line, "ttft_s", record->ttft_s);
    put_number(line, "latency_s", record->latency_s);
    put_number(line, "prompt_tokens", kvr_record_prompt_tokens(record));
    put_number(line, "cached_tokens", record->delivered_tokens);
    put_number(line, "output_tokens", record->output_tokens);
    kvr_buf_puts(line, "}\n");
}
