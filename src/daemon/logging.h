/* logging.h: the daemon's log on standard error, with the time of each line. */
#ifndef KVR_DAEMON_LOGGING_H
#define KVR_DAEMON_LOGGING_H

#include <stdbool.h>

/* Each line is text, or one JSON object with `time`, `level` and `message`. */
void kvr_logging_start(bool json);

#endif
