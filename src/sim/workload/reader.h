/* reader.h: what the readers of the trace forms share. */
#ifndef KVR_SIM_WORKLOAD_READER_H
#define KVR_SIM_WORKLOAD_READER_H

#include "core/base/table.h"
#include "io/json/reader.h"
#include "sim/workload/trace.h"

/* The latest request of a session in AIPerf's form. */
typedef struct {
    uint32_t request;
    bool has_ids;
    uint64_t first_id;
} kvr_trace_session;

typedef struct {
    kvr_trace *trace;
    kvr_hashes ids; /* of the request at hand */
    kvr_buf storage;
    kvr_table branches; /* from a hash of a prefix's ids to the branch of its last block */
    kvr_table session_numbers;
    kvr_table chat_sessions; /* from Bailian's chat_id to its session */
    kvr_table worker_numbers;
    KVR_ARRAY(kvr_trace_session) sessions;
} kvr_trace_reader;

/* A whole number in a range. Tools that keep numbers as floating point write one as 512.0. */
uint32_t kvr_trace_read_count(kvr_json *json, uint32_t least, uint32_t most);

/* A length of time, in whatever unit. */
double kvr_trace_read_duration(kvr_json *json);

/* Checks the block size, and that `ids` has one for each block of the prompt. Then gives the
 * request its branch. Ids of different `scope`s are different blocks. */
kvr_status kvr_trace_place(kvr_trace_reader *from, kvr_trace_request *request, uint32_t block_size,
                           uint64_t scope, kvr_error *error);

/* Adds one line in Mooncake's, AIPerf's or Bailian's form, or a whole session in WEKA's. */
kvr_status kvr_trace_add_line(kvr_trace_reader *from, kvr_text text, kvr_error *error);
kvr_status kvr_trace_add_weka(kvr_trace_reader *from, kvr_text text, kvr_error *error);

#endif
