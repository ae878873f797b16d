/* trace.h: the requests to replay, with block hashes in place of text. */
#ifndef KVR_SIM_WORKLOAD_TRACE_H
#define KVR_SIM_WORKLOAD_TRACE_H

#include "core/base/arena.h"
#include "core/base/array.h"
#include "kvroute.h"

enum {
    KVR_MAX_TRACE_REQUESTS = 1 << 24,
    KVR_MAX_TRACE_BLOCKS = 1 << 28, /* different ones */
    KVR_MAX_TRACE_LINE_BYTES = 64 << 20,
    KVR_MAX_OUTPUT_TOKENS = 1 << 24
};

/* Prompts form a tree. A branch has its parent's blocks up to `first_block`, and its own from there
 * on without end. Branches and requests are numbered from 1, and 0 is none. */
typedef struct {
    uint32_t parent;
    uint32_t first_block;
} kvr_trace_branch;

/* What only policies read. */
typedef struct {
    kvr_text model;
    kvr_text adapter;
    kvr_text cache_salt;
    kvr_text tenant;
    kvr_text path;
    kvr_text body; /* a JSON object */
    const kvr_pair *headers;
    uint32_t header_count;
    uint32_t max_tokens;
    double priority;
    bool stream;
} kvr_trace_details;

/* What a real fleet made of a request. NaN is unknown. Times count from its arrival. */
typedef struct {
    double queue_s;
    double ttft_s;
    double latency_s;
    double cached_tokens;
    double prompt_tokens;
    double capacity_tokens;
    uint32_t worker; /* from 1 */
} kvr_observed_times;

typedef struct {
    double time_s;  /* its arrival, unless it follows another request */
    double think_s; /* from the end of the request that it follows */
    uint32_t follows;
    uint32_t prompt_tokens;
    uint32_t output_tokens;
    uint32_t branch;
    uint32_t session;
    bool output_returns;              /* the output's blocks are the branch's too */
    bool for_agents;                  /* it starts when an agent is free, and not at its time */
    const kvr_trace_details *details; /* either may be NULL */
    const kvr_observed_times *observed;

    /* Set by kvr_trace_finish. */
    uint32_t first_follower;
    uint32_t next_follower; /* of the same request */
} kvr_trace_request;

typedef KVR_ARRAY(uint32_t) kvr_trace_numbers;

/* Zeroed, it is empty. */
typedef struct {
    uint32_t block_size;
    const char *form; /* whose, such as "Bailian"; NULL for Mooncake's, or if generated */
    KVR_ARRAY(kvr_trace_request) requests;
    KVR_ARRAY(kvr_trace_branch) branches;
    uint32_t session_count;
    uint32_t observed_workers;
    kvr_arena arena;

    /* Set by kvr_trace_finish: the requests that follow none, each list in order of time. */
    kvr_trace_numbers arrivals;
    kvr_trace_numbers agent_sessions;
} kvr_trace;

static inline kvr_trace_request *kvr_trace_at(const kvr_trace *trace, uint32_t number) {
    return &trace->requests.items[number - 1];
}

/* Returns the new branch, or 0 if memory ran out. */
uint32_t kvr_trace_add_branch(kvr_trace *trace, uint32_t parent, uint32_t first_block);

/* The request's number is then the count of requests. It may follow only an earlier one. */
kvr_status kvr_trace_add(kvr_trace *trace, const kvr_trace_request *request, kvr_error *error);

/* Call once, after the last request. It makes the first time 0. A session's request that was seen
 * to arrive after the previous answer comes to follow it. With `for_agents` all sessions become
 * such chains, and agents run them. False if memory ran out. */
bool kvr_trace_finish(kvr_trace *trace, bool for_agents);

/* Writes a hash for each whole block of the prompt and the output together. Requests with different
 * `seed`s share no block. `serial` names an output that no later prompt has. */
void kvr_trace_hashes(const kvr_trace *trace, const kvr_trace_request *request, uint64_t seed,
                      uint64_t serial, uint64_t *hashes);

/* NaN if no request has an observed latency. */
double kvr_trace_observed_latency_s(const kvr_trace *trace);

void kvr_trace_free(kvr_trace *trace);

#endif
