/* state.h: what the files of a replay share. replay.c runs the clock, clients.c sends requests,
 * flight.c takes each through the router, and workers.c joins the engines to the router. */
#ifndef KVR_SIM_REPLAY_STATE_H
#define KVR_SIM_REPLAY_STATE_H

#include "core/base/heap.h"
#include "io/json/reader.h"
#include "sim/replay/replay.h"

enum { KVR_SIM_LOADED_ADAPTERS = 4, KVR_SIM_TOKEN_SIZES = 32 };

typedef struct kvr_sim_run kvr_sim_run;

/* Something that is to happen. It lives inside what it happens to. */
typedef struct kvr_sim_timer {
    void (*fire)(kvr_sim_run *run, struct kvr_sim_timer *timer);
} kvr_sim_timer;

typedef struct {
    kvr_sim_run *run;
    const kvr_sim_group *group;
    kvr_scheduler scheduler;
    kvr_sim_timer timer;
    double timer_s;
    double link_free_s; /* when its latest pull ends */
    kvr_worker *worker;
    kvr_text adapters[KVR_SIM_LOADED_ADAPTERS]; /* the latest that it loaded */
    size_t adapter_loads;
} kvr_sim_worker;

typedef struct {
    kvr_sim_timer timer;
    uint64_t next_session; /* past the trace's last, they repeat with new text */
    uint64_t pass;         /* of the one under way: how often the sessions have repeated */
    uint32_t open;         /* its requests that are due or in flight */
} kvr_sim_agent;

/* A request's part on one worker. */
typedef struct {
    kvr_sequence sequence;
    struct kvr_sim_flight *flight;
    kvr_sim_worker *worker; /* NULL if unused */
    uint64_t reservation_id;
    double sent_s;
} kvr_sim_leg;

typedef struct kvr_sim_flight {
    kvr_link link;
    kvr_sim_timer timer;
    kvr_sim_run *run;
    const kvr_trace_request *request;
    const kvr_trace_details *details; /* never NULL */
    kvr_sim_agent *agent;             /* or NULL */
    kvr_job *job;
    char id[24];
    char session[24];
    kvr_text model;
    kvr_text cache_salt;
    uint64_t *hashes;
    uint32_t *tokens;    /* of its prompt, which the job borrows until it ends */
    uint32_t token_size; /* their room is 2 to this power */
    kvr_sim_leg prefill;
    kvr_sim_leg decode; /* also a request that is served whole */
    bool measured;
    kvr_sim_sample sample;
} kvr_sim_flight;

struct kvr_sim_run {
    const kvr_trace *trace;
    const kvr_sim_options *options;
    kvr_sim_result *result;
    kvr_router *router;
    kvr_status status; /* the first failure, which ends the run */
    double now_s;
    kvr_heap timers;
    kvr_list flights;
    kvr_list late_batches;
    kvr_sim_worker *workers;
    uint32_t worker_count;
    kvr_target *targets;
    kvr_text any_model; /* the name of the workers that serve any */
    kvr_sim_agent *agents;
    uint64_t arrived;
    uint64_t measured_open;
    uint64_t held;
    KVR_ARRAY(kvr_sim_sample) samples;
    KVR_ARRAY(uint32_t *) spare_tokens[KVR_SIM_TOKEN_SIZES]; /* of flights that have ended */
    kvr_tokens event_tokens;                                 /* scratch, as are the next two */
    kvr_encoder *encoder;
    kvr_buf field;
    double polled_s;
    double tick_s;
    kvr_sim_timer queue_timer;
    bool queue_timer_is_set;
};

/* Each returns whether all is well, and otherwise ends the run. */
bool kvr_sim_check(kvr_sim_run *run, kvr_status status);
static inline bool kvr_sim_allocated(kvr_sim_run *run, bool allocated) {
    kvr_sim_check(run, allocated ? KVR_OK : KVR_ENOMEM);
    return allocated;
}

void kvr_sim_at(kvr_sim_run *run, double time_s, kvr_sim_timer *timer,
                void (*fire)(kvr_sim_run *, kvr_sim_timer *));

/* clients.c */
void kvr_sim_start_agents(kvr_sim_run *run);
void kvr_sim_send(kvr_sim_run *run, uint32_t request, kvr_sim_agent *agent, double time_s);
/* Records the outcome, sends the requests that waited for it, and frees the flight. */
void kvr_sim_answer(kvr_sim_flight *flight, const char *refusal, double retry_after_s);
void kvr_sim_flight_free(kvr_sim_flight *flight);

/* flight.c */
void kvr_sim_route(kvr_sim_flight *flight);
void kvr_sim_release_held(kvr_sim_run *run);
void kvr_sim_pull(void *context, kvr_sequence *sequence, uint32_t tokens);
void kvr_sim_first_token(void *context, kvr_sequence *sequence);
void kvr_sim_finished(void *context, kvr_sequence *sequence);

/* workers.c */
void kvr_sim_add_workers(kvr_sim_run *run);
void kvr_sim_free_workers(kvr_sim_run *run);
void kvr_sim_report_load(kvr_sim_run *run);
/* Call after anything that may move the scheduler's `due_s`. */
void kvr_sim_wake(kvr_sim_worker *worker);
/* Spelling blocks as tokens needs room that is zero, but for what was spelled there before. */
void kvr_sim_spell(const uint64_t *hashes, uint32_t count, uint32_t block_size, uint32_t *tokens);

#endif
