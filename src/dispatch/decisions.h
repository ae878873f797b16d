/* decisions.h: the records of the requests in flight, and of those that ended last.
 *
 *   kvr_record *record = kvr_decisions_begin(log, path, client_id, now_s);
 *   kvr_record_set(record, KVR_RECORD_MODEL, model);
 *   size_t index = kvr_decisions_add_try(log, record, NULL, &request, &decision, now_s);
 *   kvr_record_end_try(record, index, "ok", 200, now_s);
 *   record->status = 200;
 *   kvr_decisions_end(log, record, "ok", now_s);
 *
 * There is room for 32 candidates a record, so in a larger fleet the older tries keep only the
 * chosen one. */
#ifndef KVR_DISPATCH_DECISIONS_H
#define KVR_DISPATCH_DECISIONS_H

#include "dispatch/trace.h"
#include "io/loop/line_writer.h"

typedef struct kvr_decisions kvr_decisions;

/* Keeps `count` ended records; 0 is 1,024. Ids count up from `first_id`. Make it random, so that
 * replicas and restarts share none. */
kvr_decisions *kvr_decisions_new(uint64_t first_id, size_t count);
void kvr_decisions_free(kvr_decisions *log);

/* Opens a request's record, which stays where it is until kvr_decisions_end. `via` is static, and
 * `client_id` may be absent. NULL if memory ran out. */
kvr_record *kvr_decisions_begin(kvr_decisions *log, const char *via, kvr_text client_id,
                                double now_s);

/* Records the router's choice of a worker, or the policy's refusal of them all. `phase` is static
 * or NULL. Returns the try's index, for kvr_record_end_try. */
size_t kvr_decisions_add_try(kvr_decisions *log, kvr_record *record, const char *phase,
                             const kvr_request *request, const kvr_decision *decision,
                             double now_s);

/* Closes the record, and writes it to the outputs. `result` is static: "ok", "client_error",
 * "engine_error", "cancelled" or "refused". The record lasts until the next kvr_decisions_end. */
void kvr_decisions_end(kvr_decisions *log, kvr_record *record, const char *result, double now_s);

/* Where ended records go. Each may be NULL, and must outlive the last kvr_decisions_end. */
typedef struct {
    struct kvr_request_metrics *metrics;
    kvr_line_writer *access_log;
    kvr_line_writer *trace;
    kvr_trace_options trace_options;
    void (*ended)(void *context, const kvr_record *record);
    void *context;
} kvr_record_outputs;

void kvr_decisions_set_outputs(kvr_decisions *log, kvr_record_outputs outputs);

/* Each returns NULL if the record has been dropped. Of several with one client id, the newest. */
kvr_record *kvr_decisions_find(kvr_decisions *log, uint64_t id);
kvr_record *kvr_decisions_find_client(kvr_decisions *log, kvr_text client_id);

/* A walk over the records, newest first. Zeroed, it is at the start. */
typedef struct {
    const kvr_link *last_open;
    size_t ended_count;
} kvr_decisions_walk;

/* NULL after the last. The log must not change during a walk. */
kvr_record *kvr_decisions_next(kvr_decisions *log, kvr_decisions_walk *walk);

/* The records of the requests in flight, oldest first, by their `link`. */
const kvr_list *kvr_decisions_open(const kvr_decisions *log);

/* NULL past the try's last candidate, or once newer tries have taken their room. */
const kvr_candidate *kvr_decisions_candidate(const kvr_decisions *log,
                                             const kvr_record_try *attempt, size_t index);

#endif
