#include "fleet/discovery/service.h"

#include <arpa/inet.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "io/loop/thread_job.h"

/* A name with no ready pod does not exist, but for a moment neither does any name on a server that
 * has just started. */
enum { DENIALS_TO_BELIEVE = 3 };

/* Moves one of the spec's addresses to `host`, if it is at the service's name. */
static bool move_address(const kvr_service *service, char **field, const char *host) {
    const char *name = service->url.address.host;
    const char *scheme_end = *field ? strstr(*field, "://") : NULL;
    const char *at = scheme_end ? scheme_end + strlen("://") : NULL;
    if (!at || !kvr_text_is_nocase((kvr_text){at, strcspn(at, ":/")}, name)) {
        return true;
    }
    kvr_buf moved = {0};
    kvr_buf_add(&moved, *field, (size_t)(at - *field));
    kvr_buf_printf(&moved, strchr(host, ':') ? "[%s]%s" : "%s%s", host, at + strlen(name));
    free(*field);
    kvr_buf_string(&moved);
    *field = moved.data;
    return !moved.failed;
}

static bool make_spec(const kvr_service *service, int family, const void *address, kvr_spec *spec) {
    char host[INET6_ADDRSTRLEN];
    bool ok = inet_ntop(family, address, host, sizeof host) &&
              kvr_spec_copy(spec, &service->spec) && move_address(service, &spec->url, host) &&
              move_address(service, &spec->endpoint, host) &&
              move_address(service, &spec->replay_endpoint, host);
    spec->origin = KVR_ORIGIN_DNS;
    return ok;
}

/* The fleet logs a worker that it cannot add, and the next lookup tries again. */
static void sync_workers(kvr_service *service, const kvr_dns_query *answer) {
    kvr_spec *specs = calloc(answer->count + 1, sizeof *specs);
    bool ok = specs != NULL;
    for (uint32_t i = 0; ok && i < answer->count; i++) {
        ok = make_spec(service, answer->family, answer->addresses[i], &specs[i]);
    }
    if (ok) {
        kvr_fleet_sync(service->context->fleet, service, specs, answer->count, NULL);
    }
    for (uint32_t i = 0; specs && i < answer->count; i++) {
        kvr_spec_free(&specs[i]);
    }
    free(specs);
}

/* Servers shuffle their answers, so the order must not count. */
static uint64_t digest_of(const kvr_dns_query *answer) {
    uint64_t digest = 0;
    for (uint32_t i = 0; i < answer->count; i++) {
        digest += kvr_hash(answer->addresses[i], sizeof answer->addresses[i], 0);
    }
    return digest;
}

static void take_addresses(kvr_service *service, const kvr_dns_query *answer) {
    uint64_t digest = digest_of(answer);
    if (digest != service->digest) {
        kvr_log(KVR_LOG_INFO, "the addresses of %s have changed: it has %u",
                service->url.address.host, answer->count);
    }
    service->digest = digest;
    service->address_count = answer->count;
    sync_workers(service, answer);
}

static void warn(kvr_service *service, const char *problem) {
    kvr_log_limited(&service->limiter, kvr_now_s(), KVR_LOG_WARN, "%s %s",
                    service->url.address.host, problem);
}

static void on_answer(void *context, const void *data) {
    kvr_service *service = context;
    const kvr_dns_query *answer = data;
    kvr_dns_result result = answer ? answer->result : KVR_DNS_FAILED;
    service->errand = NULL;
    service->answered = true;
    service->context->lookups[result]++;
    service->denials = result == KVR_DNS_NONE ? service->denials + 1 : 0;
    if (result == KVR_DNS_FAILED) {
        warn(service,
             "could not be looked up, so its workers stay as they are; check the resolver");
    } else if (result == KVR_DNS_NONE) {
        warn(service, "has no address; check the name, and that its pods are ready");
    }
    if (result == KVR_DNS_FOUND || (answer && service->denials >= DENIALS_TO_BELIEVE)) {
        take_addresses(service, answer);
    }
    kvr_timer_set(service->timer, service->context->interval_s);
}

static void ask_on_thread(void *query) {
    kvr_dns_ask(query);
}

static void on_timer(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_service *service = context;
    kvr_dns_query query = {service->url.address, .resolver = service->context->resolver};
    kvr_errand_task task = {&query, sizeof query, ask_on_thread, on_answer, service};
    service->errand = kvr_errand_start(service->context->base, &task);
    if (!service->errand) {
        on_answer(service, NULL);
    }
}

kvr_service *kvr_service_new(kvr_service_context *context, const kvr_spec *spec) {
    kvr_service *service = calloc(1, sizeof *service);
    if (!service) {
        return NULL;
    }
    service->context = context;
    service->timer = evtimer_new(context->base, on_timer, service);
    if (!service->timer || !kvr_spec_copy(&service->spec, spec) ||
        kvr_url_parse(kvr_text_of(spec->url), &service->url, NULL) != KVR_OK) {
        kvr_service_free(service, false);
        return NULL;
    }
    kvr_timer_set(service->timer, 0);
    return service;
}

bool kvr_service_edit(kvr_service *service, const kvr_spec *spec) {
    kvr_spec copy = {0};
    bool ok = kvr_spec_copy(&copy, spec);
    kvr_spec_free(ok ? &service->spec : &copy);
    if (ok) {
        service->spec = copy;
    }
    if (!service->errand) {
        kvr_timer_set(service->timer, 0);
    }
    return ok;
}

void kvr_service_free(kvr_service *service, bool dismiss) {
    if (dismiss) {
        kvr_fleet_sync(service->context->fleet, service, NULL, 0, NULL);
    }
    kvr_errand_cancel(service->errand);
    kvr_event_free(service->timer);
    kvr_spec_free(&service->spec);
    free(service);
}
