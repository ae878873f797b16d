/* kube_watch.h: a copy of one collection of the Kubernetes API, kept current by list and watch.
 * While the API server is away the copy stays as it is. */
#ifndef KVR_FLEET_DISCOVERY_KUBE_WATCH_H
#define KVR_FLEET_DISCOVERY_KUBE_WATCH_H

#include "fleet/discovery/context.h"
#include "fleet/discovery/kube_object.h"

typedef struct kvr_kube_watch kvr_kube_watch;
typedef KVR_ARRAY(kvr_kube_object *) kvr_kube_objects;

typedef struct {
    kvr_discovery_context *context;
    const char *api; /* such as "/api/v1" */
    const char *namespace_name;
    const char *resource;
    const char *filter; /* NULL, "labelSelector" or "fieldSelector" */
    const char *selector;
    bool is_optional; /* the resource may be missing or forbidden, which is said only once */
    /* The objects or the state have changed. It must not free the watch. */
    void (*on_change)(void *owner);
    void *owner;
} kvr_kube_watch_options;

typedef enum {
    KVR_WATCH_STARTING,
    KVR_WATCH_FAILING, /* no list has succeeded yet */
    KVR_WATCH_LISTED
} kvr_kube_watch_state;

/* Reads the API server's address from the environment that a pod has. */
kvr_status kvr_kube_server(kvr_url *url, kvr_error *error);

/* Reads one of the service account's files, without its final white space. */
kvr_status kvr_kube_read_account(const kvr_discovery_context *context, const char *name,
                                 kvr_buf *content, kvr_error *error);

/* `api` and `resource` are static, and the other strings are copied. NULL if memory ran out. */
kvr_kube_watch *kvr_kube_watch_new(const kvr_kube_watch_options *options);

/* Accepts NULL. */
void kvr_kube_watch_free(kvr_kube_watch *watch);

kvr_kube_watch_state kvr_kube_watch_get_state(const kvr_kube_watch *watch);

/* Sorted by name. They last until the loop runs again. */
const kvr_kube_objects *kvr_kube_watch_objects(const kvr_kube_watch *watch);

/* NULL if there is none of that name. */
const kvr_kube_object *kvr_kube_watch_find(const kvr_kube_watch *watch, kvr_text name);

#endif
