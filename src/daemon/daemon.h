/* daemon.h: `kvroute serve`. */
#ifndef KVR_DAEMON_DAEMON_H
#define KVR_DAEMON_DAEMON_H

#include "daemon/config/config.h"

/* Serves until SIGTERM or SIGINT. `config` is what `origin` gave when its file had the stamp
 * `config_stamp`, from kvr_watcher_stamp. False, after a log line, if it could not start or could
 * not save its state. */
bool kvr_daemon_run(const kvr_config *config, const kvr_config_origin *origin,
                    uint64_t config_stamp);

#endif
