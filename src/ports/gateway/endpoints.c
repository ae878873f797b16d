#include "ports/gateway/endpoints.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/log.h"
#include "core/base/table.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "io/net/resolver.h"

static const double TICK_S = 0.05;
static const double LOOKUP_INTERVAL_S = 5;

struct kvr_endpoints {
    struct event_base *base;
    kvr_fleet *fleet;
    kvr_fleet_observer observer;
    kvr_table entries; /* by instance id */
    struct event *timer;
    uint64_t fleet_version; /* at the last walk of the fleet */
    double next_walk_s;
    kvr_limiter limiter;
};

typedef struct {
    kvr_endpoints *endpoints;
    kvr_engine_address address; /* its text is empty while it is unknown */
    kvr_address name;
    bool is_named;
    kvr_lookup *lookup;
    double next_lookup_s;
} entry;

static kvr_engine_address address_of(const kvr_sockaddr *socket) {
    bool is_six = socket->any.sa_family == AF_INET6;
    const void *bytes = is_six ? (const void *)&socket->six.sin6_addr : &socket->four.sin_addr;
    uint16_t port = ntohs(is_six ? socket->six.sin6_port : socket->four.sin_port);
    char host[INET6_ADDRSTRLEN] = "";
    inet_ntop(socket->any.sa_family, bytes, host, sizeof host);
    kvr_engine_address address = {.host_key = kvr_text_hash(kvr_text_of(host), 0)};
    address.key = kvr_hash_pair(address.host_key, port);
    snprintf(address.text, sizeof address.text, is_six ? "[%s]:%u" : "%s:%u", host, port);
    return address;
}

bool kvr_endpoints_parse_key(kvr_text text, uint64_t *key) {
    kvr_address parsed = {0};
    kvr_sockaddrs found;
    bool has_port = kvr_address_parse(text, &parsed, NULL) == KVR_OK;
    if (!has_port) {
        bool has_brackets = text.size > 2 && text.data[0] == '[';
        kvr_text host = has_brackets ? (kvr_text){text.data + 1, text.size - 2} : text;
        snprintf(parsed.host, sizeof parsed.host, "%.*s", KVR_TEXT_ARG(host));
    }
    if (!kvr_places_of_number(&parsed, &found)) {
        return false;
    }
    kvr_engine_address address = address_of(&found.items[0]);
    *key = has_port ? address.key : address.host_key;
    return true;
}

/* Engines listen on IPv4 by default, so that goes first. A failure keeps the last address. */
static void on_lookup(void *context, const kvr_sockaddrs *found) {
    entry *self = context;
    self->lookup = NULL;
    if (found->count == 0) {
        kvr_log_limited(&self->endpoints->limiter, kvr_now_s(), KVR_LOG_WARN,
                        "cannot find the address of %s for the gateway: %s; check the name",
                        self->name.host, gai_strerror(found->failure));
        return;
    }
    uint32_t best = 0;
    for (uint32_t i = found->count; i-- > 0;) {
        best = found->items[i].any.sa_family == AF_INET ? i : best;
    }
    self->address = address_of(&found->items[best]);
}

static entry *entry_of(kvr_endpoints *endpoints, const kvr_instance *instance) {
    entry *self = kvr_table_get(&endpoints->entries, instance->id);
    kvr_url url;
    if (self || !instance->url || kvr_url_parse(kvr_text_of(instance->url), &url, NULL) != KVR_OK) {
        return self;
    }
    self = calloc(1, sizeof *self);
    if (!self || !kvr_table_put(&endpoints->entries, instance->id, self)) {
        free(self);
        return NULL;
    }
    self->endpoints = endpoints;
    self->name = url.address;
    kvr_sockaddrs found;
    if (url.prefix[0]) {
        kvr_log(KVR_LOG_WARN, "no gateway is sent to %s, since a gateway would drop the URL's path",
                instance->name);
    } else if (kvr_places_of_number(&url.address, &found)) {
        self->address = address_of(&found.items[0]);
    } else {
        self->is_named = true;
    }
    return self;
}

const kvr_engine_address *kvr_endpoints_get(kvr_endpoints *endpoints,
                                            const kvr_instance *instance) {
    const entry *self = entry_of(endpoints, instance);
    return self && self->address.text[0] ? &self->address : NULL;
}

const kvr_instance *kvr_endpoints_find(kvr_endpoints *endpoints, uint64_t key) {
    for (size_t i = 0; i < kvr_fleet_count(endpoints->fleet); i++) {
        const kvr_instance *instance = kvr_fleet_at(endpoints->fleet, i);
        const kvr_engine_address *address = kvr_endpoints_get(endpoints, instance);
        if (address && address->key == key) {
            return instance;
        }
    }
    return NULL;
}

static void on_tick(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_endpoints *endpoints = context;
    double now_s = kvr_now_s();
    kvr_timer_set(endpoints->timer, TICK_S);
    if (endpoints->fleet_version == kvr_fleet_version(endpoints->fleet) &&
        now_s < endpoints->next_walk_s) {
        return;
    }
    endpoints->fleet_version = kvr_fleet_version(endpoints->fleet);
    endpoints->next_walk_s = now_s + 1;
    for (size_t i = 0; i < kvr_fleet_count(endpoints->fleet); i++) {
        entry *self = entry_of(endpoints, kvr_fleet_at(endpoints->fleet, i));
        if (self && self->is_named && !self->lookup && now_s >= self->next_lookup_s) {
            self->next_lookup_s = now_s + LOOKUP_INTERVAL_S;
            self->lookup = kvr_lookup_start(endpoints->base, &self->name, on_lookup, self);
        }
    }
}

static void forget(void *context, kvr_instance *instance) {
    kvr_endpoints *endpoints = context;
    entry *self = kvr_table_get(&endpoints->entries, instance->id);
    if (self) {
        kvr_table_delete(&endpoints->entries, instance->id);
        kvr_lookup_cancel(self->lookup);
        free(self);
    }
}

kvr_endpoints *kvr_endpoints_new(struct event_base *base, kvr_fleet *fleet) {
    kvr_endpoints *endpoints = calloc(1, sizeof *endpoints);
    struct event *timer = endpoints ? evtimer_new(base, on_tick, endpoints) : NULL;
    if (!timer) {
        free(endpoints);
        return NULL;
    }
    *endpoints = (kvr_endpoints){.base = base, .fleet = fleet, .timer = timer};
    endpoints->observer = (kvr_fleet_observer){.context = endpoints, .instance_removing = forget};
    kvr_fleet_observe(fleet, &endpoints->observer);
    kvr_timer_set(timer, 0);
    return endpoints;
}

void kvr_endpoints_free(kvr_endpoints *endpoints) {
    if (!endpoints) {
        return;
    }
    for (size_t i = 0; i < kvr_fleet_count(endpoints->fleet); i++) {
        forget(endpoints, kvr_fleet_at(endpoints->fleet, i));
    }
    kvr_fleet_unobserve(endpoints->fleet, &endpoints->observer);
    kvr_table_free(&endpoints->entries);
    event_free(endpoints->timer);
    free(endpoints);
}
