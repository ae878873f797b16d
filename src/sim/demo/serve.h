/* serve.h: `kvroute serve` as the demo's child process. */
#ifndef KVR_SIM_DEMO_SERVE_H
#define KVR_SIM_DEMO_SERVE_H

#include <sys/types.h>

#include "core/base/buf.h"

struct event_base;

/* Zeroed, it is not running. */
typedef struct {
    pid_t pid;
    struct event *reader;
    kvr_buf log; /* what it wrote while `echo` was off */
    bool echo;   /* pass its log on to standard error */
    bool ended;
} kvr_served;

/* Runs this executable with `argv`. The child gets SIGTERM if this process dies first. */
kvr_status kvr_served_start(kvr_served *served, struct event_base *base, const char *const *argv,
                            kvr_error *error);

/* The first line of its log that holds `words`, from those words on; or an absent text. */
kvr_text kvr_served_find(kvr_served *served, const char *words);

/* Stops it and waits. Returns false unless it exited with 0, or never ran. Free `log` after. */
bool kvr_served_stop(kvr_served *served);

#endif
