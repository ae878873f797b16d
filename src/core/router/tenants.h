/* tenants.h: what each tenant has in flight and was served lately. Zeroed, the set is empty. */
#ifndef KVR_CORE_ROUTER_TENANTS_H
#define KVR_CORE_ROUTER_TENANTS_H

#include <math.h>

#include "core/base/list.h"
#include "core/base/table.h"
#include "core/policy/arguments.h"

enum { KVR_TENANT_HALF_LIFE_S = 30 };

typedef struct {
    kvr_tenant_load load;
    double aged_s; /* the time that `load.tokens` is right for */
    uint64_t key;
    uint64_t jobs;
    kvr_link idle; /* while it has no job */
} kvr_tenant;

typedef struct {
    kvr_table by_name;
    kvr_list idle; /* longest idle first */
    size_t idle_count;
    kvr_tenant unnamed; /* of all requests that have no tenant */
} kvr_tenants;

/* NULL if the tenant is not remembered. */
kvr_tenant *kvr_tenants_find(kvr_tenants *all, kvr_text name);

/* Keeps the tenant for one job. NULL if memory ran out. */
kvr_tenant *kvr_tenants_acquire(kvr_tenants *all, kvr_text name, double now_s);
void kvr_tenants_release(kvr_tenants *all, kvr_tenant *tenant, double now_s);

/* Decays `load.tokens` up to now. Call it before they are read or added to. */
static inline void kvr_tenant_age(kvr_tenant *tenant, double now_s) {
    if (now_s > tenant->aged_s) {
        tenant->load.tokens *= exp2((tenant->aged_s - now_s) / KVR_TENANT_HALF_LIFE_S);
        tenant->aged_s = now_s;
    }
}

/* Every tenant must have been released. */
void kvr_tenants_free(kvr_tenants *all);

#endif
