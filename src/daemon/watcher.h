/* watcher.h: a thread that notices edits and loads the edited files, so that the event loop never
 * waits for a disk or for a policy's trial run.
 *
 * It compares what stat(2) says, ten times a second. Unlike inotify, that sees a write, a rename
 * and a swapped symbolic link alike, at any level of the path and on any file system. */
#ifndef KVR_DAEMON_WATCHER_H
#define KVR_DAEMON_WATCHER_H

#include "daemon/config/config.h"
#include "dispatch/keys.h"
#include "ports/control/control.h"

struct event_base;
typedef struct kvr_watcher kvr_watcher;

/* The thread frees whatever the callback leaves here. So the callback can swap `policy` for the old
 * one, which takes milliseconds to free if it has much state. */
typedef struct {
    bool tried;
    bool ok;
    const char *path;   /* NULL for the built-in policy, or for no shadow */
    kvr_policy *policy; /* NULL if the shadow was taken away */
    kvr_config config;
    kvr_keys *keys;
    kvr_error error;
} kvr_loaded;

typedef struct {
    kvr_loaded targets[KVR_RELOAD_TARGET_COUNT];
    uint64_t serial; /* the last of kvr_watcher_ask's that this answers */
} kvr_reload;

/* What it points to outlives the watcher. */
typedef struct {
    struct event_base *base;
    const char *paths[KVR_RELOAD_TARGET_COUNT]; /* or NULL; a reloaded configuration can change the
                                                   policies' */
    uint64_t stamps[KVR_RELOAD_TARGET_COUNT];   /* from before each was first loaded */
    kvr_policy_options policy;
    const kvr_config_origin *origin;
    /* Runs on the loop, and again on its next turn for as long as it returns true. */
    bool (*on_reload)(void *context, kvr_reload *reload);
    void *context;
} kvr_watcher_options;

/* A digest of the metadata of a file, or of the Lua files under a directory. */
uint64_t kvr_watcher_stamp(const char *path);

kvr_watcher *kvr_watcher_new(const kvr_watcher_options *options, kvr_error *error);

/* Waits for a load that has begun. Accepts NULL. */
void kvr_watcher_free(kvr_watcher *watcher);

/* Loads every target again, edited or not. Serial numbers count up from 1. */
uint64_t kvr_watcher_ask(kvr_watcher *watcher);

#endif
