/* logging.h: the daemon's log lines, with their time, as text or as JSON. */
#ifndef KVR_DAEMON_LOGGING_H
#define KVR_DAEMON_LOGGING_H

#include "io/loop/line_writer.h"

/* Redirects the process's log, and libevent's, to `writer`, or with NULL to standard error. Any
 * thread may log. */
void kvr_logging_start(bool json, kvr_line_writer *writer);

#endif
