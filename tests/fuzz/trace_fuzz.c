/* The trace reader: whatever it accepts must be safe to replay. */
#include <math.h>
#include <stdlib.h>

#include "sim/workload/trace.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static bool is_sound(const kvr_trace *trace) {
    double last_s = 0;
    for (size_t i = 0; i < trace->requests.count; i++) {
        const kvr_trace_request *request = &trace->requests.items[i];
        size_t end = request->first_block + request->prompt_tokens / trace->block_size;
        if (!isfinite(request->time_s) || request->time_s < last_s || request->prompt_tokens == 0 ||
            request->output_tokens == 0 || end > trace->blocks.count) {
            return false;
        }
        last_s = request->time_s;
    }
    return trace->requests.count > 0;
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
