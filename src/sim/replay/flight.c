/* One request's way through the router's hooks and queue, and to its engine or its pair.
 * The policy is told nothing of the output's length. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/cut.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "io/http/status.h"
#include "sim/replay/state.h"

static void read_field(void *context, kvr_text path, kvr_scalar *value) {
    const kvr_sim_flight *flight = context;
    kvr_json json;
    kvr_json_start(&json, flight->details->body);
    for (bool more = true; more;) {
        kvr_text wanted = kvr_text_cut(&path, '.'), name;
        kvr_json_object(&json);
        while ((more = kvr_json_member(&json, &name)) && !kvr_text_equal(name, wanted)) {
            kvr_json_skip(&json);
        }
        if (!more) {
            return;
        }
        more = path.data != NULL;
    }
    kvr_json_type type = kvr_json_peek(&json);
    if (type == KVR_JSON_STRING) {
        *value = (kvr_scalar){KVR_SCALAR_STRING, 0, kvr_json_text(&json, &flight->run->field)};
    } else if (type == KVR_JSON_NUMBER) {
        *value = (kvr_scalar){KVR_SCALAR_NUMBER, .number = kvr_json_double(&json)};
    } else if (type == KVR_JSON_BOOL) {
        *value = (kvr_scalar){KVR_SCALAR_BOOLEAN, .number = kvr_json_bool(&json)};
    }
}

static bool serves(const kvr_sim_worker *worker, kvr_text model) {
    return worker->group->model.size == 0 || kvr_text_equal(worker->group->model, model);
}

static bool has_adapter(const kvr_sim_worker *worker, kvr_text adapter) {
    bool found = false;
    for (size_t i = 0; adapter.size > 0 && i < KVR_SIM_LOADED_ADAPTERS; i++) {
        found |= kvr_text_equal(worker->adapters[i], adapter);
    }
    return found;
}

static uint32_t list_targets(void *context, kvr_phase phase, const kvr_target **targets) {
    const kvr_sim_flight *flight = context;
    kvr_sim_run *run = flight->run;
    uint64_t tokens = flight->request->prompt_tokens + flight->request->output_tokens;
    uint32_t count = 0;
    for (kvr_sim_worker *at = run->workers; at < run->workers + run->worker_count; at++) {
        if ((at->group->role == KVR_ROLE_PREFILL) == (phase == KVR_PHASE_PREFILL) &&
            serves(at, flight->model) && kvr_scheduler_fits(&at->scheduler, tokens)) {
            run->targets[count++] =
                (kvr_target){at->worker, has_adapter(at, flight->details->adapter)};
        }
    }
    *targets = run->targets;
    return count;
}

static void refuse(kvr_sim_flight *flight, const kvr_job_refusal *refusal, kvr_result result) {
    char reason[80];
    snprintf(reason, sizeof reason, "%s", refusal->reason ? refusal->reason : "policy");
    double retry_after_s = refusal->retry_after_s;
    kvr_job_end(flight->job, &(kvr_job_outcome){sizeof(kvr_job_outcome), result,
                                                refusal->http_status, NAN, NAN});
    kvr_sim_answer(flight, reason, retry_after_s);
}

/* ---- The legs ---- */

static kvr_sim_leg *leg_of(kvr_sequence *sequence) {
    return KVR_OWNER(sequence, kvr_sim_leg, sequence);
}

static void on_received(kvr_sim_run *run, kvr_sim_timer *timer) {
    kvr_sim_flight *flight = KVR_OWNER(timer, kvr_sim_flight, timer);
    bool prefills = flight->prefill.worker && flight->prefill.sequence.generated_tokens == 0;
    kvr_sim_leg *leg = prefills ? &flight->prefill : &flight->decode;
    kvr_scheduler_submit(&leg->worker->scheduler, &leg->sequence, run->now_s);
    kvr_sim_wake(leg->worker);
}

static void send_leg(kvr_sim_leg *leg) {
    kvr_sim_flight *flight = leg->flight;
    kvr_sim_run *run = flight->run;
    kvr_sim_worker *worker = leg->worker;
    kvr_sim_check(run, kvr_router_start(run->router, leg->reservation_id));
    if (flight->details->adapter.size > 0 && !has_adapter(worker, flight->details->adapter)) {
        worker->adapters[worker->adapter_loads++ % KVR_SIM_LOADED_ADAPTERS] =
            flight->details->adapter;
    }
    leg->sent_s = run->now_s;
    if (worker->scheduler.model.speed.request_s > 0) {
        kvr_sim_at(run, run->now_s + worker->scheduler.model.speed.request_s, &flight->timer,
                   on_received);
    } else {
        on_received(run, &flight->timer);
    }
}

static bool open_leg(kvr_sim_flight *flight, kvr_sim_leg *leg, const kvr_decision *decision,
                     uint32_t output_tokens) {
    uint32_t prompt_tokens = flight->request->prompt_tokens;
    size_t blocks = (prompt_tokens + output_tokens) / flight->run->trace->block_size;
    *leg = (kvr_sim_leg){.sequence = {.prompt_tokens = prompt_tokens,
                                      .output_tokens = output_tokens,
                                      .hashes = flight->hashes,
                                      .blocks = malloc((blocks + 1) * sizeof(uint32_t))},
                         .flight = flight,
                         .worker = kvr_worker_context(decision->chosen->worker),
                         .reservation_id = decision->reservation_id};
    return kvr_sim_allocated(flight->run, leg->sequence.blocks != NULL);
}

/* If no prefill worker takes the request, the decoder computes the prompt itself. */
static void find_prefill_worker(kvr_sim_flight *flight) {
    kvr_sim_run *run = flight->run;
    kvr_place_options options = {sizeof options, KVR_PHASE_PREFILL, .no_hold = true,
                                 .no_expiry = true};
    kvr_placement placement;
    if (kvr_job_place(flight->job, &options, &placement) == KVR_OK &&
        open_leg(flight, &flight->prefill, &placement.decision, 1)) {
        flight->prefill.sequence.lends = flight->decode.sequence.pulls = true;
        flight->sample.was_split = true;
        kvr_sim_check(
            run, kvr_router_set_remote_prefill(run->router, flight->decode.reservation_id, true));
    }
}

static void on_placement(kvr_sim_flight *flight, const kvr_placement *placement) {
    kvr_sim_run *run = flight->run;
    if (placement->status == KVR_EREFUSED) {
        refuse(flight, &placement->refusal, KVR_RESULT_REFUSED);
    } else if (kvr_sim_check(run, placement->status) &&
               open_leg(flight, &flight->decode, &placement->decision,
                        flight->request->output_tokens)) {
        if (run->result->prefill_workers > 0 &&
            kvr_job_split(flight->job, placement->decision.chosen)) {
            find_prefill_worker(flight);
        }
        send_leg(flight->prefill.worker ? &flight->prefill : &flight->decode);
    }
}

static void on_pulled(kvr_sim_run *run, kvr_sim_timer *timer) {
    kvr_sim_flight *flight = KVR_OWNER(timer, kvr_sim_flight, timer);
    kvr_sim_leg *prefill = &flight->prefill, *decode = &flight->decode;
    kvr_scheduler_release(&prefill->worker->scheduler, &prefill->sequence, run->now_s);
    kvr_scheduler_resume(&decode->worker->scheduler, &decode->sequence, run->now_s);
    kvr_sim_wake(prefill->worker);
    kvr_sim_wake(decode->worker);
}

void kvr_sim_pull(void *context, kvr_sequence *sequence, uint32_t tokens) {
    kvr_sim_worker *decoder = context;
    kvr_sim_run *run = decoder->run;
    decoder->link_free_s =
        fmax(decoder->link_free_s, run->now_s) + run->options->transfer_token_s * tokens;
    kvr_sim_at(run, decoder->link_free_s + run->options->transfer_s,
               &leg_of(sequence)->flight->timer, on_pulled);
}

void kvr_sim_first_token(void *context, kvr_sequence *sequence) {
    kvr_sim_run *run = ((kvr_sim_worker *)context)->run;
    kvr_sim_leg *leg = leg_of(sequence);
    leg->flight->sample.ttft_s = run->now_s - leg->flight->sample.arrival_s;
    kvr_sim_check(run, kvr_router_prefill_complete(run->router, leg->reservation_id));
}

/* The hit that counts is the one of the worker that computed the prompt. */
static void count_leg(const kvr_sim_leg *leg) {
    kvr_sim_run *run = leg->flight->run;
    kvr_worker_result *counts = &run->result->workers[leg->worker - run->workers];
    if (leg->flight->measured) {
        counts->requests++;
        counts->latency_s += run->now_s - leg->sent_s;
        counts->prompt_tokens += leg->sequence.pulls ? 0 : leg->sequence.prompt_tokens;
        counts->cached_tokens += leg->sequence.pulls ? 0 : leg->sequence.cached_tokens;
    }
}

void kvr_sim_finished(void *context, kvr_sequence *sequence) {
    kvr_sim_run *run = ((kvr_sim_worker *)context)->run;
    kvr_sim_leg *leg = leg_of(sequence);
    kvr_sim_flight *flight = leg->flight;
    const kvr_sequence *computer = sequence->pulls ? &flight->prefill.sequence : sequence;
    kvr_job_outcome outcome = {sizeof outcome, KVR_RESULT_OK, KVR_HTTP_OK, computer->cached_tokens,
                               sequence->output_tokens};
    count_leg(leg);
    if (leg == &flight->prefill) {
        kvr_sim_check(run, kvr_router_finish_try(run->router, leg->reservation_id, &outcome));
        send_leg(&flight->decode);
    } else {
        flight->sample.output_tokens = sequence->output_tokens;
        kvr_job_end(flight->job, &outcome);
        kvr_sim_answer(flight, NULL, NAN);
    }
}

/* ---- Deciding ---- */

/* Agents that repeat a trace's sessions give them new names and new text. */
static uint64_t pass_of(const kvr_sim_flight *flight) {
    return flight->agent ? flight->agent->pass : 0;
}

static kvr_status begin_job(kvr_sim_flight *flight, kvr_job_refusal *refusal) {
    kvr_sim_run *run = flight->run;
    const kvr_trace_details *details = flight->details;
    const kvr_sim_group *first = run->workers[0].group;
    kvr_text usual_model = first->model.size > 0 ? first->model : run->any_model;
    uint64_t session = flight->request->session + pass_of(flight) * run->trace->session_count;
    snprintf(flight->id, sizeof flight->id, "%" PRIu64, run->arrived);
    snprintf(flight->session, sizeof flight->session, "%" PRIu64, session);
    kvr_job_config config = {
        .size = sizeof config,
        .context = flight,
        .field = details->body.size > 0 ? read_field : NULL,
        .targets = list_targets,
        .id = kvr_text_of(flight->id),
        .path = details->path.size > 0 ? details->path : kvr_text_of("/v1/chat/completions"),
        .model = details->model.size > 0 ? details->model : usual_model,
        .cache_salt = details->cache_salt,
        .session = kvr_text_of(flight->request->session > 0 ? flight->session : NULL),
        .tenant = details->tenant,
        .priority = details->priority,
        .headers = details->headers,
        .header_count = details->header_count,
        .max_tokens = details->max_tokens,
        .stream = details->stream};
    return kvr_job_begin(run->router, &config, &flight->job, refusal);
}

/* Reusing an ended flight's room saves zeroing it. A partial block is spelled with two tokens. */
static bool take_tokens(kvr_sim_flight *flight) {
    while (UINT32_C(1) << flight->token_size < flight->request->prompt_tokens + 2) {
        flight->token_size++;
    }
    kvr_sim_run *run = flight->run;
    size_t *spares = &run->spare_tokens[flight->token_size].count;
    flight->tokens = *spares > 0 ? run->spare_tokens[flight->token_size].items[--*spares]
                                 : calloc((size_t)1 << flight->token_size, sizeof *flight->tokens);
    return flight->tokens != NULL;
}

static bool set_prompt(kvr_sim_flight *flight, kvr_text model) {
    kvr_sim_run *run = flight->run;
    const kvr_trace_request *request = flight->request;
    uint32_t size = run->trace->block_size, whole = request->prompt_tokens / size;
    size_t blocks = (request->prompt_tokens + request->output_tokens) / size;
    flight->hashes = malloc((blocks + 1) * sizeof *flight->hashes);
    if (!kvr_sim_allocated(run, flight->hashes && take_tokens(flight))) {
        return false;
    }
    uint64_t seed =
        kvr_text_hash(flight->cache_salt, kvr_text_hash(flight->details->adapter, pass_of(flight)));
    uint64_t own = kvr_mix(run->arrived); /* a partial block is the request's own */
    uint32_t *tokens = flight->tokens;
    kvr_trace_hashes(run->trace, request, seed, run->arrived, flight->hashes);
    kvr_sim_spell(flight->hashes, whole, size, tokens);
    kvr_sim_spell(&own, 1, size, tokens + (size_t)whole * size);
    kvr_job_prompt prompt = {.size = sizeof prompt,
                             .model = model,
                             .prompt = {.tokens = tokens,
                                        .token_count = request->prompt_tokens,
                                        .lora_name = flight->details->adapter,
                                        .cache_salt = flight->cache_salt}};
    return kvr_sim_check(run, kvr_job_set_prompt(flight->job, &prompt));
}

static void place(kvr_sim_flight *flight) {
    kvr_sim_run *run = flight->run;
    kvr_place_options options = {.size = sizeof options,
                                 .phase = run->result->prefill_workers > 0 ? KVR_PHASE_DECODE
                                                                           : KVR_PHASE_WHOLE,
                                 .held_bytes = flight->request->prompt_tokens * sizeof(uint32_t),
                                 .no_expiry = true};
    kvr_placement placement;
    if (run->options->poll_s == 0) {
        kvr_sim_report_load(run);
    }
    if (kvr_job_place(flight->job, &options, &placement) == KVR_OK && placement.held) {
        run->held++;
    } else {
        on_placement(flight, &placement);
    }
}

static bool is_served(const kvr_sim_flight *flight) {
    bool served = false;
    for (uint32_t i = 0; i < flight->run->worker_count; i++) {
        served |= serves(&flight->run->workers[i], flight->model);
    }
    return served;
}

void kvr_sim_route(kvr_sim_flight *flight) {
    kvr_sim_run *run = flight->run;
    kvr_job_refusal refusal;
    kvr_job_info info = {.tenant = flight->details->tenant};
    kvr_status status = begin_job(flight, &refusal);
    if (status == KVR_OK) {
        kvr_job_get_info(flight->job, &info);
    }
    flight->model = info.model;
    flight->cache_salt = info.cache_salt;
    kvr_sim_allocated(run,
                      kvr_result_find_tenant(run->result, info.tenant, &flight->sample.tenant));
    const kvr_target *targets = NULL;
    if (status == KVR_EREFUSED) {
        flight->job = NULL;
        refuse(flight, &refusal, KVR_RESULT_REFUSED);
    } else if (!kvr_sim_check(run, status)) {
        return;
    } else if (list_targets(flight, KVR_PHASE_WHOLE, &targets) == 0) {
        run->result->unservable += flight->measured;
        refusal = is_served(flight) ? (kvr_job_refusal){"too_long", KVR_HTTP_BAD_REQUEST, NAN}
                                    : (kvr_job_refusal){"unknown_model", KVR_HTTP_NOT_FOUND, NAN};
        refuse(flight, &refusal, KVR_RESULT_CLIENT_ERROR);
    } else {
        const kvr_sim_worker *any = kvr_worker_context(targets[0].worker);
        if (set_prompt(flight, any->group->model.size > 0 ? any->group->model : run->any_model)) {
            place(flight);
        }
    }
}

void kvr_sim_release_held(kvr_sim_run *run) {
    for (bool stale = run->options->poll_s == 0;
         run->held > 0 && run->status == KVR_OK && kvr_router_release_due(run->router);) {
        if (stale) {
            kvr_sim_report_load(run);
            stale = false;
        }
        kvr_placement placement;
        kvr_job *job = kvr_router_release(run->router, &placement);
        if (job) {
            kvr_job_info info;
            kvr_job_get_info(job, &info);
            kvr_sim_flight *flight = info.context;
            flight->sample.held_s = info.waited_s;
            run->held--;
            on_placement(flight, &placement);
        }
    }
}
