/* host.h: what a policy can ask of the router: its log, counters, buckets, headers and hashes. */
#ifndef KVR_CORE_POLICY_HOST_H
#define KVR_CORE_POLICY_HOST_H

#include "core/base/log.h"
#include "core/base/tally.h"
#include "core/policy/buckets.h"
#include "core/policy/frame.h"

enum {
    KVR_MAX_POLICY_COUNTERS = 64, /* further names are counted as "other" */
    KVR_COUNTER_NAME_BYTES = 64,
    KVR_POLICY_LOG_LINES = 10, /* in ten seconds */
    KVR_PREFIX_HASHES = 4      /* kept for one request, since `score` asks once per candidate */
};

/* It outlives the VMs, so a restart loses no counter. It must not move. */
typedef struct {
    kvr_frame frame;
    kvr_tally reasons; /* only to keep the gate's reasons alive */
    bool muted;        /* lines are still formatted, so that an error in a format shows */
    kvr_limiter lines[KVR_POLICY_LOG_LINES];
    uint64_t dropped_lines;
    kvr_policy_counter counters[KVR_MAX_POLICY_COUNTERS + 1];
    char counter_names[KVR_MAX_POLICY_COUNTERS + 1][KVR_COUNTER_NAME_BYTES + 1];
    uint32_t counter_count;
    char worker_name[sizeof "18446744073709551615/4294967295"];
    struct {
        uint32_t tokens;
        double hash;
    } prefixes[KVR_PREFIX_HASHES];
    const kvr_request_view *prefix_view; /* whose prefixes they are. Set it to NULL for each call */
    uint32_t prefix_count;
    kvr_scalar field;
    kvr_token_buckets *buckets;
    bool peeks;           /* it takes nothing from them */
    double sample_wait_s; /* what kvroute.take answers while there are no buckets */
} kvr_policy_host;

void kvr_policy_host_init(kvr_policy_host *host);
void kvr_policy_host_free(kvr_policy_host *host);

#endif
