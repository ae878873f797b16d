/* The clients of a replay: when each request is sent, and what is recorded of its answer. */
#include <math.h>
#include <stdlib.h>

#include "sim/replay/state.h"

static const double AGENT_RAMP_S = 600; /* at most; agents start evenly over this time */
static const double SESSION_GAP_S = 1;

static bool is_measuring(const kvr_sim_run *run) {
    return run->now_s >= run->options->warmup_s && run->now_s < run->options->duration_s;
}

static void on_arrival(kvr_sim_run *run, kvr_sim_timer *timer) {
    kvr_sim_flight *flight = KVR_OWNER(timer, kvr_sim_flight, timer);
    flight->sample.arrival_s = run->now_s;
    flight->measured = is_measuring(run);
    run->measured_open += flight->measured;
    run->arrived++;
    kvr_sim_route(flight);
}

void kvr_sim_send(kvr_sim_run *run, uint32_t request, kvr_sim_agent *agent, double time_s) {
    static const kvr_trace_details no_details;
    kvr_sim_flight *flight = calloc(1, sizeof *flight);
    if (!kvr_sim_allocated(run, flight != NULL)) {
        return;
    }
    flight->run = run;
    flight->request = kvr_trace_at(run->trace, request);
    flight->details = flight->request->details ? flight->request->details : &no_details;
    flight->agent = agent;
    if (agent) {
        agent->open++;
    }
    kvr_list_append(&run->flights, &flight->link);
    kvr_sim_at(run, time_s, &flight->timer, on_arrival);
}

/* Each agent has its own list of sessions, so every policy meets the same ones. */
static void start_session(kvr_sim_run *run, kvr_sim_timer *timer) {
    kvr_sim_agent *agent = KVR_OWNER(timer, kvr_sim_agent, timer);
    const kvr_trace_numbers *sessions = &run->trace->agent_sessions;
    agent->pass = agent->next_session / sessions->count;
    kvr_sim_send(run, sessions->items[agent->next_session % sessions->count], agent, run->now_s);
    agent->next_session += run->options->agents;
}

void kvr_sim_start_agents(kvr_sim_run *run) {
    uint32_t count = run->options->agents;
    double ramp_s = fmin(AGENT_RAMP_S, run->options->duration_s / 3);
    run->agents = calloc(count + 1, sizeof *run->agents);
    for (uint32_t i = 0; kvr_sim_allocated(run, run->agents != NULL) && i < count; i++) {
        run->agents[i].next_session = i;
        kvr_sim_at(run, ramp_s * i / count, &run->agents[i].timer, start_session);
    }
}

static void record(kvr_sim_flight *flight, const char *refusal) {
    kvr_sim_run *run = flight->run;
    kvr_sim_result *result = run->result;
    if (!refusal && is_measuring(run)) {
        result->finished++;
        result->duration_s = run->now_s - run->options->warmup_s;
    }
    if (flight->measured) {
        run->measured_open--;
        flight->sample.latency_s = refusal ? NAN : run->now_s - flight->sample.arrival_s;
        kvr_sim_allocated(run, KVR_PUSH(run->samples, flight->sample) &&
                                   (!refusal || kvr_tally_add(&result->refusals, refusal)));
    }
}

/* A client whose request was refused goes on with its next. */
void kvr_sim_answer(kvr_sim_flight *flight, const char *refusal, double retry_after_s) {
    kvr_sim_run *run = flight->run;
    const kvr_sim_options *options = run->options;
    record(flight, refusal);
    for (uint32_t next = flight->request->first_follower; next != 0;) {
        const kvr_trace_request *request = kvr_trace_at(run->trace, next);
        double think_s = fmin(request->think_s, options->max_think_s) / options->speedup;
        kvr_sim_send(run, next, flight->agent, run->now_s + fmax(think_s, retry_after_s));
        next = request->next_follower;
    }
    if (flight->agent && --flight->agent->open == 0) {
        kvr_sim_at(run, run->now_s + SESSION_GAP_S, &flight->agent->timer, start_session);
    }
    kvr_sim_flight_free(flight);
}

void kvr_sim_flight_free(kvr_sim_flight *flight) {
    kvr_list_remove(&flight->run->flights, &flight->link);
    free(flight->hashes);
    if (flight->tokens &&
        !KVR_PUSH(flight->run->spare_tokens[flight->token_size], flight->tokens)) {
        free(flight->tokens);
    }
    free(flight->prefill.sequence.blocks);
    free(flight->decode.sequence.blocks);
    free(flight);
}
