/* ports.h: opening, draining and closing the control port, the proxy, the picker and the hook. */
#ifndef KVR_DAEMON_PORTS_H
#define KVR_DAEMON_PORTS_H

#include "daemon/state.h"

/* Call kvr_ports_close whatever it returns. */
kvr_status kvr_ports_open(kvr_daemon *daemon, kvr_error *error);

/* Logs their addresses. The control port's comes last, so a script can wait for that line. */
void kvr_ports_announce(const kvr_daemon *daemon);

/* Writes the control port's URL to an empty buffer, and returns it. */
const char *kvr_ports_control_url(const kvr_daemon *daemon, kvr_buf *url);

/* Has them finish their requests, and then ends the loop. False if there is nothing to wait for. */
bool kvr_ports_drain(kvr_daemon *daemon);

/* Connections and streams that a drain still waits for. */
uint32_t kvr_ports_busy(const kvr_daemon *daemon);

/* Cuts what is still running. Call it before freeing dispatch. */
void kvr_ports_close(kvr_daemon *daemon);

void kvr_ports_write_metrics(const kvr_daemon *daemon, kvr_prom *prom);

#endif
