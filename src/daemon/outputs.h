/* outputs.h: the log, the access log and the trace. Each is written by a thread of its own, which
 * drops lines rather than let a stalled reader block the loop. */
#ifndef KVR_DAEMON_OUTPUTS_H
#define KVR_DAEMON_OUTPUTS_H

#include "core/base/log.h"
#include "core/base/prom.h"
#include "daemon/config/config.h"
#include "io/loop/line_writer.h"

typedef enum {
    KVR_OUTPUT_LOG,
    KVR_OUTPUT_ACCESS_LOG,
    KVR_OUTPUT_TRACE,
    KVR_OUTPUT_COUNT
} kvr_output_kind;

/* Zeroed, none is open. */
typedef struct {
    kvr_line_writer *writers[KVR_OUTPUT_COUNT]; /* NULL for one that is not in use */
    uint64_t reported_drops[KVR_OUTPUT_COUNT];
    kvr_limiter limiters[KVR_OUTPUT_COUNT];
} kvr_outputs;

/* Also redirects the process's log. Call kvr_outputs_close whatever it returns. */
kvr_status kvr_outputs_open(kvr_outputs *outputs, const kvr_config *config, kvr_error *error);

/* Waits briefly for the last lines. No other thread may be logging. */
void kvr_outputs_close(kvr_outputs *outputs);

/* For log rotation. */
void kvr_outputs_reopen(kvr_outputs *outputs);

/* Logs a warning for each that cannot be written, or has dropped lines since the last call. */
void kvr_outputs_check(kvr_outputs *outputs, double now_s);

void kvr_outputs_write_metrics(const kvr_outputs *outputs, kvr_prom *prom);

#endif
