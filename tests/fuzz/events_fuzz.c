/* Event batches, against msgpack-c's plain decoder; tuned paths against plain ones. */
#include <stdio.h>
#include <stdlib.h>

#include "support/wire_oracle.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text bytes = {(const char *)data, size};
    const char *mismatch = check_payload(bytes);
    mismatch = mismatch ? mismatch : check_integers(bytes);
    if (mismatch) {
        fprintf(stderr, "%s\n", mismatch);
        abort();
    }
    return 0;
}
