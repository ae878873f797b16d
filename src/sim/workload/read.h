/* read.h: reading traces in the forms of Mooncake, AIPerf, Bailian and WEKA. */
#ifndef KVR_SIM_WORKLOAD_READ_H
#define KVR_SIM_WORKLOAD_READ_H

#include <stdio.h>

#include "sim/workload/trace.h"

/* Each fills an empty trace with one request or more, for kvr_trace_finish. The error names the
 * file and the line. Whatever the result, free the trace. */
kvr_status kvr_trace_read(kvr_trace *trace, FILE *file, const char *name, kvr_error *error);

/* `path` is a file, or a directory whose *.json files are WEKA's sessions. */
kvr_status kvr_trace_open(kvr_trace *trace, const char *path, kvr_error *error);

#endif
