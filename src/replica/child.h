/* child.h: runs a function in a forked copy of the process. The copy sees the index as it was at
 * one instant, and may take its time over it while the loop goes on. */
#ifndef KVR_REPLICA_CHILD_H
#define KVR_REPLICA_CHILD_H

#include "kvroute.h"

struct event_base;
typedef struct kvr_child kvr_child;

enum { KVR_CHILD_DEADLINE_S = 600 };

typedef struct {
    /* Runs in the child, which has no other thread and none of the parent's sockets. So it must not
     * use libzmq, libevent, Lua or the log. What it writes to `out_fd` reaches `on_output`. */
    bool (*work)(void *context, int out_fd);
    void (*on_output)(void *context, kvr_text piece);
    /* `ok` if `work` returned true. The child has been freed. */
    void (*on_exit)(void *context, bool ok);
    void *context;
    int kept_fd; /* one more descriptor that stays open in the child, or 0 */
} kvr_child_task;

/* The child dies with its parent, or at the deadline. NULL on failure. */
kvr_child *kvr_child_start(struct event_base *base, const kvr_child_task *task, kvr_error *error);

/* Stops or resumes `on_output`. */
void kvr_child_pause(kvr_child *child, bool paused);

/* Kills it without waiting. `on_exit` follows, but no more output. */
void kvr_child_cancel(kvr_child *child);

/* Kills it and waits until it has gone. No callback follows. Accepts NULL. */
void kvr_child_free(kvr_child *child);

/* A blocking kvr_write_fn whose context points to a descriptor. A failure sets errno. */
bool kvr_write_to_fd(void *fd, const void *data, size_t size);

#endif
