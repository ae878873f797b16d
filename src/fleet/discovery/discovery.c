#include "fleet/discovery/discovery.h"

#include <arpa/inet.h>
#include <arpa/nameser.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/discovery/service.h"
#include "io/net/resolver.h"

enum { MAX_NAMES = 64 };
static const double DEFAULT_INTERVAL_S = 5;

struct kvr_discovery {
    kvr_service_context context;
    kvr_service *services[MAX_NAMES];
    size_t count;
    bool was_ready; /* before the last update, which must not take the daemon out of service */
};

kvr_status kvr_discovery_check_spec(const kvr_spec *spec, kvr_error *error) {
    kvr_url url;
    kvr_places places;
    kvr_status status = kvr_url_parse(kvr_text_of(spec->url), &url, error);
    if (status != KVR_OK) {
        return status;
    }
    if (kvr_places_of_number(&url.address, &places)) {
        return kvr_fail(error, KVR_EINVAL, "%s is an address, not a DNS name: make it a worker",
                        url.address.host);
    }
    if (spec->has_instance_id) {
        return kvr_fail(error, KVR_EINVAL, "%s stands for many workers, so it takes no instance_id",
                        url.address.host);
    }
    return kvr_spec_check(spec, error);
}

static kvr_status read_resolver(const char *text, struct sockaddr_in *resolver, kvr_error *error) {
    *resolver = (struct sockaddr_in){0};
    if (!text) {
        return KVR_OK;
    }
    kvr_address address = {.port = NS_DEFAULTPORT};
    bool has_port = strchr(text, ':') != NULL;
    if ((has_port && kvr_address_parse(kvr_text_of(text), &address, NULL) != KVR_OK) ||
        inet_pton(AF_INET, has_port ? address.host : text, &resolver->sin_addr) != 1 ||
        address.port == 0) {
        return kvr_fail(error, KVR_EINVAL,
                        "the resolver '%s' is not an IPv4 address with an optional port", text);
    }
    resolver->sin_family = AF_INET;
    resolver->sin_port = htons(address.port);
    return KVR_OK;
}

kvr_status kvr_discovery_check_resolver(const char *resolver, kvr_error *error) {
    struct sockaddr_in unused;
    return read_resolver(resolver, &unused, error);
}

static kvr_status check(const kvr_discovery_options *options, kvr_error *error) {
    if (options->spec_count > MAX_NAMES) {
        return kvr_fail(error, KVR_ELIMIT, "more than %d DNS names to discover", MAX_NAMES);
    }
    kvr_status status = kvr_discovery_check_resolver(options->resolver, error);
    for (size_t i = 0; status == KVR_OK && i < options->spec_count; i++) {
        status = kvr_discovery_check_spec(&options->specs[i], error);
    }
    return status;
}

static bool is_wanted(const kvr_service *service, const kvr_discovery_options *options) {
    for (size_t i = 0; i < options->spec_count; i++) {
        if (strcmp(service->spec.url, options->specs[i].url) == 0) {
            return true;
        }
    }
    return false;
}

static void dismiss_unwanted(kvr_discovery *discovery, const kvr_discovery_options *options) {
    for (size_t i = discovery->count; i-- > 0;) {
        if (!is_wanted(discovery->services[i], options)) {
            kvr_service_free(discovery->services[i], true);
            discovery->services[i] = discovery->services[--discovery->count];
        }
    }
}

/* False if memory ran out. */
static bool follow(kvr_discovery *discovery, const kvr_spec *spec) {
    for (size_t i = 0; i < discovery->count; i++) {
        if (strcmp(discovery->services[i]->spec.url, spec->url) == 0) {
            return kvr_service_edit(discovery->services[i], spec);
        }
    }
    kvr_service *service = kvr_service_new(&discovery->context, spec);
    if (service) {
        discovery->services[discovery->count++] = service;
    }
    return service != NULL;
}

static kvr_status apply(kvr_discovery *discovery, const kvr_discovery_options *options,
                        kvr_error *error) {
    kvr_status status = check(options, error);
    if (status != KVR_OK) {
        return status;
    }
    read_resolver(options->resolver, &discovery->context.resolver, NULL);
    discovery->context.interval_s =
        options->interval_s > 0 ? options->interval_s : DEFAULT_INTERVAL_S;
    dismiss_unwanted(discovery, options);
    for (size_t i = 0; i < options->spec_count; i++) {
        if (!follow(discovery, &options->specs[i])) {
            return kvr_fail(error, KVR_ENOMEM, "out of memory");
        }
    }
    return KVR_OK;
}

kvr_discovery *kvr_discovery_new(const kvr_discovery_options *options, kvr_error *error) {
    kvr_discovery *discovery = calloc(1, sizeof *discovery);
    if (!discovery) {
        kvr_error_set(error, "out of memory");
        return NULL;
    }
    discovery->context = (kvr_service_context){.base = options->base, .fleet = options->fleet};
    if (apply(discovery, options, error) != KVR_OK) {
        kvr_discovery_free(discovery);
        return NULL;
    }
    return discovery;
}

kvr_status kvr_discovery_update(kvr_discovery *discovery, const kvr_discovery_options *options,
                                kvr_error *error) {
    discovery->was_ready = kvr_discovery_ready(discovery);
    return apply(discovery, options, error);
}

bool kvr_discovery_ready(const kvr_discovery *discovery) {
    for (size_t i = 0; !discovery->was_ready && i < discovery->count; i++) {
        if (!discovery->services[i]->answered) {
            return false;
        }
    }
    return true;
}

void kvr_discovery_write_metrics(const kvr_discovery *discovery, kvr_prom *prom) {
    static const char *const RESULT_NAMES[KVR_DNS_RESULT_COUNT] = {"failed", "found", "none"};
    if (discovery->count == 0) {
        return;
    }
    kvr_prom_family(prom, "kvroute_discovery_lookups_total", KVR_COUNTER,
                    "DNS lookups of workers, by result.");
    for (size_t i = 0; i < KVR_DNS_RESULT_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("result", RESULT_NAMES[i]),
                        (double)discovery->context.lookups[i]);
    }
    kvr_prom_family(prom, "kvroute_discovery_addresses", KVR_GAUGE,
                    "The addresses that each discovered URL stands for.");
    for (size_t i = 0; i < discovery->count; i++) {
        const kvr_service *service = discovery->services[i];
        kvr_prom_sample(prom, KVR_LABELS("url", service->spec.url), service->address_count);
    }
}

void kvr_discovery_free(kvr_discovery *discovery) {
    for (size_t i = 0; discovery && i < discovery->count; i++) {
        kvr_service_free(discovery->services[i], false);
    }
    free(discovery);
}
