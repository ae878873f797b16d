/* hook_list.h: every hook, and the file that defines it. The sandbox is handed this list too. */
#ifndef KVR_CORE_POLICY_HOOK_LIST_H
#define KVR_CORE_POLICY_HOOK_LIST_H

#include "kvroute.h"

/* A kvr_hook, which release 0.1.0 froze, or one of the later hooks below. */
typedef uint32_t kvr_hook_id;

enum {
    KVR_HOOK_START = KVR_HOOK_COUNT,
    KVR_HOOK_SPLIT,
    KVR_HOOK_ACCEPT,
    KVR_HOOK_DONE,
    KVR_HOOK_HOLD,
    KVR_HOOK_ORDER,
    KVR_ALL_HOOKS
};

typedef struct {
    const char *name;
    const char *file;
} kvr_hook_spec;

/* The files run in this order. */
extern const kvr_hook_spec kvr_hook_list[KVR_ALL_HOOKS];

/* Whether no earlier hook has the same file. */
bool kvr_hook_opens_file(kvr_hook_id hook);

#endif
