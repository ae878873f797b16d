/* The trace reader: whatever it accepts must be safe to replay. */
#include <math.h>
#include <stdlib.h>

#include "sim/workload/read.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

enum { MOST_BLOCKS = 4096 };

/* Every request must be reached from an arrival, once. */
static bool is_sound(kvr_trace *trace) {
    static uint64_t hashes[MOST_BLOCKS];
    if (!kvr_trace_finish(trace, false)) {
        return true;
    }
    size_t reached = trace->arrivals.count;
    for (size_t i = 0; i < trace->requests.count; i++) {
        const kvr_trace_request *request = &trace->requests.items[i];
        if (!isfinite(request->time_s + request->think_s) || request->think_s < 0 ||
            request->prompt_tokens == 0 || request->output_tokens == 0) {
            return false;
        }
        for (uint32_t next = request->first_follower; next != 0; reached++) {
            next = kvr_trace_at(trace, next)->next_follower;
        }
        if ((request->prompt_tokens + request->output_tokens) / trace->block_size <= MOST_BLOCKS) {
            kvr_trace_hashes(trace, request, 0, i, hashes);
        }
    }
    return trace->arrivals.count > 0 && reached == trace->requests.count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    FILE *file = fmemopen((void *)data, size, "r");
    if (!file) {
        return 0;
    }
    kvr_trace trace = {0};
    kvr_error error = {0};
    bool read = kvr_trace_read(&trace, file, "trace", &error) == KVR_OK;
    if (read ? !is_sound(&trace) : error.message[0] == '\0') {
        abort();
    }
    kvr_trace_free(&trace);
    fclose(file);
    return 0;
}
