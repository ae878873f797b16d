#include "io/net/descriptors.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <sys/resource.h>

#include "core/base/status.h"

static _Atomic uint64_t booked;

uint64_t kvr_descriptors_limit(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : UINT32_MAX;
}

/* How many descriptors lie above the range of `use`. */
static uint64_t kept_from(kvr_descriptor_use use, uint64_t limit) {
    uint64_t each = 8 + limit / 32;
    return use == KVR_FOR_CONTROL ? each : 2 * each;
}

void kvr_descriptors_raise_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < limit.rlim_max) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

bool kvr_descriptor_is_allowed(int fd, kvr_descriptor_use use) {
    uint64_t limit = kvr_descriptors_limit();
    return (uint64_t)fd + kept_from(use, limit) < limit;
}

kvr_status kvr_descriptors_book(uint32_t count, kvr_error *error) {
    enum { OPENED_AT_START = 16 }; /* the loop, the log, the listeners and libzmq's threads */
    uint64_t limit = kvr_descriptors_limit();
    booked += count; /* read apart, for the reason in kvr_http_server_charge */
    uint64_t all = booked;
    if (OPENED_AT_START + all + kept_from(KVR_FOR_TRAFFIC, limit) > limit) {
        kvr_descriptors_release(count);
        return kvr_fail(error, KVR_ELIMIT,
                        "another source would leave too few of the %" PRIu64
                        " descriptors. It takes %u; raise ulimit -n",
                        limit, count);
    }
    return KVR_OK;
}

void kvr_descriptors_release(uint32_t count) {
    atomic_fetch_sub(&booked, count);
}
