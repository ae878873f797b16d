#include "sim/workload/trace.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/status.h"

uint32_t kvr_trace_add_branch(kvr_trace *trace, uint32_t parent, uint32_t first_block) {
    bool added = KVR_PUSH(trace->branches, (kvr_trace_branch){parent, first_block});
    return added ? (uint32_t)trace->branches.count : 0;
}

kvr_status kvr_trace_add(kvr_trace *trace, const kvr_trace_request *request, kvr_error *error) {
    if (trace->requests.count == KVR_MAX_TRACE_REQUESTS) {
        return kvr_fail(error, KVR_ELIMIT, "past the limit of %d requests in a workload",
                        KVR_MAX_TRACE_REQUESTS);
    }
    bool added = request->branch != 0 && KVR_PUSH(trace->requests, *request);
    return added ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory");
}

static int by_time(const void *left, const void *right, void *trace) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    double a_s = kvr_trace_at(trace, a)->time_s, b_s = kvr_trace_at(trace, b)->time_s;
    return a_s != b_s ? (a_s > b_s) - (a_s < b_s) : (a > b) - (a < b);
}

static void follow_if_due(kvr_trace *trace, kvr_trace_request *request, uint32_t previous,
                          bool always) {
    const kvr_trace_request *before = kvr_trace_at(trace, previous);
    double latency_s = before->observed ? before->observed->latency_s : NAN;
    double gap_s = request->time_s - before->time_s;
    if (always || gap_s >= latency_s) {
        request->follows = previous;
        request->think_s = fmax(0, isnan(latency_s) ? gap_s : gap_s - latency_s);
    }
}

/* Leaves in `arrivals` the requests that start at their time. */
static bool sort_out(kvr_trace *trace, bool for_agents) {
    uint32_t *latest = calloc(trace->session_count + 1, sizeof *latest);
    bool done = latest != NULL;
    size_t kept = 0;
    for (size_t i = 0; done && i < trace->arrivals.count; i++) {
        uint32_t number = trace->arrivals.items[i];
        kvr_trace_request *request = kvr_trace_at(trace, number);
        if (request->session != 0 && latest[request->session] != 0) {
            follow_if_due(trace, request, latest[request->session], for_agents);
        }
        latest[request->session] = number;
        if (request->follows == 0 && (for_agents || request->for_agents)) {
            done = KVR_PUSH(trace->agent_sessions, number);
        } else if (request->follows == 0) {
            trace->arrivals.items[kept++] = number;
        }
    }
    trace->arrivals.count = kept;
    free(latest);
    return done;
}

bool kvr_trace_finish(kvr_trace *trace, bool for_agents) {
    kvr_trace_numbers *arrivals = &trace->arrivals;
    for (uint32_t number = 1; number <= trace->requests.count; number++) {
        if (kvr_trace_at(trace, number)->follows == 0 && !KVR_PUSH(*arrivals, number)) {
            return false;
        }
    }
    qsort_r(arrivals->items, arrivals->count, sizeof *arrivals->items, by_time, trace);
    double first_s = kvr_trace_at(trace, arrivals->items[0])->time_s;
    bool done = sort_out(trace, for_agents);
    for (uint32_t number = (uint32_t)trace->requests.count; number > 0; number--) {
        kvr_trace_request *request = kvr_trace_at(trace, number);
        request->time_s -= first_s;
        if (request->follows != 0) {
            request->next_follower = kvr_trace_at(trace, request->follows)->first_follower;
            kvr_trace_at(trace, request->follows)->first_follower = number;
        }
    }
    return done;
}

static void fill(uint64_t *hashes, uint32_t first, uint32_t end, uint64_t key) {
    for (uint32_t block = first; block < end; block++) {
        hashes[block] = kvr_mix(key + block);
    }
}

void kvr_trace_hashes(const kvr_trace *trace, const kvr_trace_request *request, uint64_t seed,
                      uint64_t serial, uint64_t *hashes) {
    uint32_t all = (request->prompt_tokens + request->output_tokens) / trace->block_size;
    uint32_t end = request->output_returns ? all : request->prompt_tokens / trace->block_size;
    fill(hashes, end, all, kvr_hash_pair(~seed, serial));
    for (uint32_t number = request->branch; end > 0;) {
        const kvr_trace_branch *branch = &trace->branches.items[number - 1];
        fill(hashes, branch->first_block, end, kvr_hash_pair(seed, number));
        end = KVR_MIN(end, branch->first_block);
        number = branch->parent;
    }
}

double kvr_trace_observed_latency_s(const kvr_trace *trace) {
    double sum_s = 0, count = 0;
    for (size_t i = 0; i < trace->requests.count; i++) {
        const kvr_observed_times *observed = trace->requests.items[i].observed;
        if (observed && !isnan(observed->latency_s)) {
            sum_s += observed->latency_s;
            count++;
        }
    }
    return count > 0 ? sum_s / count : NAN;
}

void kvr_trace_free(kvr_trace *trace) {
    free(trace->requests.items);
    free(trace->branches.items);
    free(trace->arrivals.items);
    free(trace->agent_sessions.items);
    kvr_arena_reset(&trace->arena, 0);
    *trace = (kvr_trace){0};
}
