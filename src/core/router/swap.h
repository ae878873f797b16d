/* swap.h: replacing a policy without waiting for the old one to be freed. */
#ifndef KVR_ROUTER_SWAP_H
#define KVR_ROUTER_SWAP_H

#include "kvroute.h"

/* As kvr_router_set_policy and _set_shadow, but they return the policy before, or NULL. Freeing a
 * large one takes milliseconds, which the caller can spend on another thread. */
kvr_policy *kvr_router_swap_policy(kvr_router *router, kvr_policy *policy);
kvr_policy *kvr_router_swap_shadow(kvr_router *router, kvr_policy *policy);

#endif
