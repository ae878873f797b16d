#include "support/failing_alloc.h"

/* The linker chooses these names. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);
void *__wrap_malloc(size_t size);
void *__wrap_calloc(size_t count, size_t size);
void *__wrap_realloc(void *memory, size_t size);

static size_t countdown;
static bool failed;

static bool must_fail(void) {
    bool now = countdown > 0 && --countdown == 0;
    failed |= now;
    return now;
}

void *__wrap_malloc(size_t size) {
    return must_fail() ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
    return must_fail() ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *memory, size_t size) {
    return must_fail() ? NULL : __real_realloc(memory, size);
}
/* NOLINTEND(bugprone-reserved-identifier) */

bool allocation_failed(void) {
    return failed;
}

size_t fail_each_allocation(void (*scenario)(void)) {
    size_t runs = 0;
    do {
        failed = false;
        countdown = ++runs;
        scenario();
    } while (failed);
    countdown = 0;
    return runs;
}
