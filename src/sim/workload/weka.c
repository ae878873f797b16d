/* One coding agent's session in WEKA's form: its requests in order, and its sub-agents' too. */
#include <math.h>

#include "core/base/bounds.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "sim/workload/reader.h"

enum { WEKA_BLOCK_SIZE = 64 };

typedef struct {
    kvr_trace_reader *from;
    uint32_t block_size;
    uint64_t scope;
    uint32_t first; /* the number of its first request */
} recording;

/* One agent's requests so far. */
typedef struct {
    uint32_t session;
    uint32_t latest;
    double latest_end_s;
} chain;

static void read_requests(recording *in, kvr_json *json, uint32_t after);

static void add_request(recording *in, kvr_json *json, kvr_trace_request *request, bool has_ids) {
    kvr_trace *trace = in->from->trace;
    kvr_error error;
    const char *missing = request->prompt_tokens == 0   ? "in"
                          : request->output_tokens == 0 ? "out"
                          : !has_ids                    ? "hash_ids"
                                                        : NULL;
    if (request->follows == 0 && trace->requests.count >= in->first) {
        request->follows = in->first; /* a session has one start, even if a sub-agent leads it */
    }
    if (missing) {
        kvr_json_reject(json, "%s is missing", missing);
    } else if (kvr_trace_place(in->from, request, in->block_size, in->scope, &error) != KVR_OK ||
               kvr_trace_add(trace, request, &error) != KVR_OK) {
        kvr_json_reject(json, "%s", error.message);
    }
}

/* An entry with requests of its own is a sub-agent. It starts when the request before it ends, and
 * its parent's next think time covers its work. The JSON's depth bounds the recursion. */
static void read_entry(recording *in, kvr_json *json,
                       chain *agent) { /* NOLINT(misc-no-recursion) */
    kvr_trace_request request = {.follows = agent->latest, .session = agent->session};
    double start_s = 0, api_s = 0, think_s = NAN;
    bool has_ids = false, is_agent = false;
    kvr_json_object(json);
    for (kvr_text name; kvr_json_given_member(json, &name);) {
        if (kvr_text_is(name, "t")) {
            start_s = kvr_trace_read_duration(json);
        } else if (kvr_text_is(name, "api_time")) {
            api_s = kvr_json_double(json);
        } else if (kvr_text_is(name, "think_time")) {
            think_s = kvr_json_double(json);
        } else if (kvr_text_is(name, "in")) {
            request.prompt_tokens = kvr_trace_read_count(json, 1, KVR_MAX_PROMPT_TOKENS);
        } else if (kvr_text_is(name, "out")) {
            uint32_t length = kvr_trace_read_count(json, 0, KVR_MAX_OUTPUT_TOKENS);
            request.output_tokens = KVR_MAX(length, 1);
        } else if (kvr_text_is(name, "hash_ids")) {
            has_ids = kvr_json_hashes(json, &in->from->ids, KVR_MAX_PROMPT_TOKENS);
        } else if (kvr_text_is(name, "requests")) {
            is_agent = true;
            read_requests(in, json, agent->latest);
        } else {
            kvr_json_skip(json);
        }
    }
    if (!is_agent && json->status == KVR_OK) {
        request.think_s = fmax(0, isnan(think_s) ? start_s - agent->latest_end_s : think_s);
        add_request(in, json, &request, has_ids);
        *agent =
            (chain){agent->session, (uint32_t)in->from->trace->requests.count, start_s + api_s};
    }
}

static void read_requests(recording *in, kvr_json *json,
                          uint32_t after) { /* NOLINT(misc-no-recursion) */
    chain agent = {.session = ++in->from->trace->session_count, .latest = after};
    kvr_json_array(json);
    while (kvr_json_element(json)) {
        read_entry(in, json, &agent);
    }
}

/* The settings may come after the requests, so those are read last. */
kvr_status kvr_trace_add_weka(kvr_trace_reader *from, kvr_text text, kvr_error *error) {
    uint32_t first = (uint32_t)from->trace->requests.count + 1;
    recording in = {from, WEKA_BLOCK_SIZE, .scope = first, .first = first};
    kvr_json json, requests;
    kvr_json_start(&json, text);
    requests = json;
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name);) {
        if (kvr_text_is(name, "block_size")) {
            in.block_size = kvr_trace_read_count(&json, 1, KVR_MAX_BLOCK_TOKENS);
        } else if (kvr_text_is(name, "hash_id_scope")) {
            in.scope = kvr_text_is(kvr_json_raw_text(&json), "global") ? 0 : first;
        } else {
            requests = kvr_text_is(name, "requests") ? json : requests;
            kvr_json_skip(&json);
        }
    }
    kvr_status status = kvr_json_finish(&json, error);
    if (status != KVR_OK) {
        return status;
    }
    from->trace->form = "WEKA";
    read_requests(&in, &requests, 0);
    return kvr_json_check(&requests, error);
}
