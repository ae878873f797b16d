/* The JSON cursor and writer against jansson, and every kernel against the plain cursor. */
#include <stdio.h>
#include <stdlib.h>

#include "support/json_oracle.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text input = {(const char *)data, size};
    size_t limit = size % 4 == 0 ? size / 4 : SIZE_MAX;
    const char *fault = json_check_document(input);
    fault = fault ? fault : json_check_arrays(input, limit);
    fault = fault ? fault : json_check_string(input);
    if (fault) {
        fprintf(stderr, "disagreement: %s\n", fault);
        abort();
    }
    return 0;
}
