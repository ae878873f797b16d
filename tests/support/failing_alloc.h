/* failing_alloc.h: makes one of the project's allocations fail.
 * It works in programs named *allocation_test, which are linked with malloc wrapped. */
#ifndef KVR_SUPPORT_FAILING_ALLOC_H
#define KVR_SUPPORT_FAILING_ALLOC_H

#include <stdbool.h>
#include <stddef.h>

/* Runs `scenario` again and again, failing its first allocation, then its second, and so on.
 * The last run has no failure. Returns the number of runs. */
size_t fail_each_allocation(void (*scenario)(void));

/* Whether this run's failure has happened yet. */
bool allocation_failed(void);

#endif
