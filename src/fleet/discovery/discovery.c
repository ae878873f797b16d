#include "fleet/discovery/discovery.h"

#include <arpa/inet.h>
#include <arpa/nameser.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/discovery/dns_name.h"
#include "fleet/discovery/kube_target.h"
#include "io/net/resolver.h"

enum { MAX_SOURCES = 64 };
static const double DEFAULT_INTERVAL_S = 5;
static const char DEFAULT_ACCOUNT[] = "/var/run/secrets/kubernetes.io/serviceaccount";

/* One of the two is set. */
typedef struct {
    kvr_dns_name *name;
    kvr_kube_target *target;
} source;

struct kvr_discovery {
    kvr_discovery_context context;
    source sources[MAX_SOURCES];
    size_t count;
    bool was_ready; /* before the last update, which must not take the daemon out of service */
};

static const char *url_of(source self) {
    return self.name ? self.name->spec.url : self.target->spec.url;
}

static void free_source(source self, bool remove_workers) {
    if (self.name) {
        kvr_dns_name_free(self.name, remove_workers);
    } else {
        kvr_kube_target_free(self.target, remove_workers);
    }
}

static kvr_status check_dns_spec(const kvr_spec *spec, kvr_error *error) {
    kvr_url url;
    kvr_sockaddrs addresses;
    kvr_status status = kvr_url_parse(kvr_text_of(spec->url), &url, error);
    if (status != KVR_OK) {
        return status;
    }
    if (kvr_places_of_number(&url.address, &addresses)) {
        return kvr_fail(error, KVR_EINVAL, "%s is an address, not a DNS name: make it a worker",
                        url.address.host);
    }
    return kvr_spec_check(spec, error);
}

kvr_status kvr_discovery_check_spec(const kvr_spec *spec, kvr_error *error) {
    kvr_status status = kvr_is_kube_url(spec->url) ? kvr_kube_target_check(spec, error)
                                                   : check_dns_spec(spec, error);
    if (status == KVR_OK && spec->has_instance_id) {
        return kvr_fail(error, KVR_EINVAL, "%s stands for many workers, so it takes no instance_id",
                        spec->url);
    }
    return status;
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
    if (options->spec_count > MAX_SOURCES) {
        return kvr_fail(error, KVR_ELIMIT, "more than %d DNS names and pools to discover",
                        MAX_SOURCES);
    }
    kvr_status status = kvr_discovery_check_resolver(options->resolver, error);
    for (size_t i = 0; status == KVR_OK && i < options->spec_count; i++) {
        status = kvr_discovery_check_spec(&options->specs[i], error);
        if (status == KVR_OK && kvr_is_kube_url(options->specs[i].url)) {
            status = kvr_kube_server(&(kvr_url){0}, error);
        }
    }
    return status;
}

static bool is_wanted(source self, const kvr_discovery_options *options) {
    for (size_t i = 0; i < options->spec_count; i++) {
        if (strcmp(url_of(self), options->specs[i].url) == 0) {
            return true;
        }
    }
    return false;
}

static void remove_unwanted(kvr_discovery *discovery, const kvr_discovery_options *options) {
    for (size_t i = discovery->count; i-- > 0;) {
        if (!is_wanted(discovery->sources[i], options)) {
            free_source(discovery->sources[i], true);
            discovery->sources[i] = discovery->sources[--discovery->count];
        }
    }
}

static bool follow(kvr_discovery *discovery, const kvr_spec *spec, kvr_error *error) {
    kvr_error_set(error, "out of memory");
    for (size_t i = 0; i < discovery->count; i++) {
        source old = discovery->sources[i];
        if (strcmp(url_of(old), spec->url) == 0) {
            return old.name ? kvr_dns_name_edit(old.name, spec)
                            : kvr_kube_target_edit(old.target, spec);
        }
    }
    source added = {0};
    if (kvr_is_kube_url(spec->url)) {
        added.target = kvr_kube_target_new(&discovery->context, spec, error);
    } else {
        added.name = kvr_dns_name_new(&discovery->context, spec);
    }
    if (added.name || added.target) {
        discovery->sources[discovery->count++] = added;
    }
    return added.name || added.target;
}

static kvr_status apply(kvr_discovery *discovery, const kvr_discovery_options *options,
                        kvr_error *error) {
    kvr_discovery_context *context = &discovery->context;
    kvr_status status = check(options, error);
    if (status != KVR_OK) {
        return status;
    }
    char *account =
        strdup(options->kubernetes_account ? options->kubernetes_account : DEFAULT_ACCOUNT);
    if (!account) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    free(context->account);
    context->account = account;
    read_resolver(options->resolver, &context->resolver, NULL);
    context->interval_s = options->interval_s > 0 ? options->interval_s : DEFAULT_INTERVAL_S;
    remove_unwanted(discovery, options);
    for (size_t i = 0; i < options->spec_count; i++) {
        if (!follow(discovery, &options->specs[i], error)) {
            return KVR_EIO;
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
    discovery->context = (kvr_discovery_context){.base = options->base, .fleet = options->fleet};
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
        source self = discovery->sources[i];
        if (!(self.name ? self.name->answered : self.target->answered)) {
            return false;
        }
    }
    return true;
}

double kvr_discovery_priority(const kvr_discovery *discovery, kvr_text objective) {
    for (size_t i = 0; i < discovery->count; i++) {
        const kvr_kube_target *target = discovery->sources[i].target;
        const kvr_kube_object *found = target ? kvr_kube_target_objective(target, objective) : NULL;
        if (found) {
            return (double)found->priority;
        }
    }
    return 0;
}

void kvr_discovery_write_metrics(const kvr_discovery *discovery, kvr_prom *prom) {
    static const char *const DNS_RESULTS[KVR_DNS_RESULT_COUNT] = {"failed", "found", "none"};
    static const char *const KUBE_RESULTS[KVR_KUBE_RESULT_COUNT] = {
        "ok", "expired", "unauthorized", "forbidden", "not_found", "failed"};
    if (discovery->count == 0) {
        return;
    }
    kvr_prom_family(prom, "kvroute_discovery_lookups_total", KVR_COUNTER,
                    "DNS lookups of workers, by result.");
    for (size_t i = 0; i < KVR_DNS_RESULT_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("result", DNS_RESULTS[i]),
                        (double)discovery->context.lookups[i]);
    }
    kvr_prom_family(prom, "kvroute_kubernetes_requests_total", KVR_COUNTER,
                    "Lists and watches of the Kubernetes API, by how they ended.");
    for (size_t i = 0; i < KVR_KUBE_RESULT_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("result", KUBE_RESULTS[i]),
                        (double)discovery->context.kube_requests[i]);
    }
    kvr_prom_family(prom, "kvroute_discovery_addresses", KVR_GAUGE,
                    "The addresses that each discovered URL stands for.");
    for (size_t i = 0; i < discovery->count; i++) {
        source self = discovery->sources[i];
        kvr_prom_sample(prom, KVR_LABELS("url", url_of(self)),
                        (double)(self.name ? self.name->address_count : self.target->worker_count));
    }
}

void kvr_discovery_free(kvr_discovery *discovery) {
    if (!discovery) {
        return;
    }
    for (size_t i = 0; i < discovery->count; i++) {
        free_source(discovery->sources[i], false);
    }
    free(discovery->context.account);
    free(discovery);
}
