/* paths.h: the routes that the proxy forwards. An engine's other routes, which can reset its cache
 * or load weights, are out of a client's reach. */
#ifndef KVR_DISPATCH_PATHS_H
#define KVR_DISPATCH_PATHS_H

#include "kvroute.h"

typedef enum {
    KVR_API_CHAT,
    KVR_API_COMPLETIONS,
    KVR_API_RESPONSES,
    KVR_API_MESSAGES,
    KVR_API_GENERATE, /* the engines' own routes for a bare text or token ids */
    KVR_API_BY_LOAD,  /* this and what follows have no prompt that a cache would hold */
    KVR_API_STORED    /* about a response that one engine has stored */
} kvr_api;

typedef struct {
    const char *name;
    kvr_api api;
    const char *render; /* the route that gives its tokens, or NULL */
} kvr_path;

/* NULL if the path is not forwarded. For KVR_API_STORED it also sets `response_id`. */
const kvr_path *kvr_path_find(kvr_text path, kvr_text *response_id);

bool kvr_path_allows(const kvr_path *path, const char *method);

#endif
