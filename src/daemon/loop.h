/* loop.h: the daemon's timers and signals. */
#ifndef KVR_DAEMON_LOOP_H
#define KVR_DAEMON_LOOP_H

#include "daemon/state.h"

/* Nothing runs before the loop does, so the other parts may start later. */
kvr_status kvr_loop_start(kvr_daemon *daemon, kvr_error *error);

/* Returns after SIGTERM or SIGINT; or false if libevent failed. */
bool kvr_loop_run(kvr_daemon *daemon);

void kvr_loop_free(kvr_daemon *daemon);

/* With --takeover, takes the ports of a process that serves them, once this one is ready. Call it
 * before any port is opened. */
kvr_status kvr_loop_meet_predecessor(kvr_daemon *daemon, kvr_error *error);

#endif
