/* fuzzing.h: what fuzz targets share. */
#ifndef KVR_SUPPORT_FUZZING_H
#define KVR_SUPPORT_FUZZING_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition) require(condition, #condition, __LINE__)

static inline void require(int holds, const char *condition, int line) {
    if (!holds) {
        fprintf(stderr, "line %d: not true: %s\n", line, condition);
        abort();
    }
}

/* A size for the pieces into which to cut an input, which varies with it. */
static inline size_t piece_size(size_t input_size) {
    static const size_t sizes[] = {1, 2, 3, 7, 16, 61, 200};
    return sizes[input_size % (sizeof sizes / sizeof *sizes)];
}

#endif
