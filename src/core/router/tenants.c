#include "core/router/tenants.h"

#include <stdlib.h>

#include "core/base/text.h"

enum { MAX_IDLE_TENANTS = 65536 };

static const double FORGET_S = 30 * KVR_TENANT_HALF_LIFE_S;

kvr_tenant *kvr_tenants_find(kvr_tenants *all, kvr_text name) {
    return name.size > 0 ? kvr_table_get(&all->by_name, kvr_text_hash(name, 0)) : &all->unnamed;
}

static void wake(kvr_tenants *all, kvr_tenant *tenant) {
    kvr_list_remove(&all->idle, &tenant->idle);
    all->idle_count--;
}

kvr_tenant *kvr_tenants_acquire(kvr_tenants *all, kvr_text name, double now_s) {
    kvr_tenant *tenant = kvr_tenants_find(all, name);
    if (!tenant) {
        uint64_t key = kvr_text_hash(name, 0);
        tenant = malloc(sizeof *tenant);
        if (!tenant || !kvr_table_put(&all->by_name, key, tenant)) {
            free(tenant);
            return NULL;
        }
        *tenant = (kvr_tenant){.key = key, .aged_s = now_s};
    } else if (tenant->jobs == 0 && tenant != &all->unnamed) {
        wake(all, tenant);
    }
    tenant->jobs++;
    return tenant;
}

static kvr_tenant *longest_idle(const kvr_tenants *all) {
    return all->idle.first ? KVR_OWNER(all->idle.first, kvr_tenant, idle) : NULL;
}

static void forget(kvr_tenants *all, kvr_tenant *tenant) {
    wake(all, tenant);
    kvr_table_delete(&all->by_name, tenant->key);
    free(tenant);
}

void kvr_tenants_release(kvr_tenants *all, kvr_tenant *tenant, double now_s) {
    if (--tenant->jobs > 0 || tenant == &all->unnamed) {
        return;
    }
    kvr_tenant *oldest = longest_idle(all);
    if (oldest && (all->idle_count == MAX_IDLE_TENANTS || now_s - oldest->aged_s > FORGET_S)) {
        forget(all, oldest);
    }
    kvr_list_append(&all->idle, &tenant->idle);
    all->idle_count++;
}

void kvr_tenants_free(kvr_tenants *all) {
    for (kvr_tenant *tenant; (tenant = longest_idle(all));) {
        forget(all, tenant);
    }
}
