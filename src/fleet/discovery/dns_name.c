#include "fleet/discovery/dns_name.h"

#include <arpa/inet.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "io/loop/thread_job.h"

/* A name with no ready pod does not exist, but for a moment neither does any name on a server that
 * has just started. */
enum { EMPTY_ANSWERS_TO_BELIEVE = 3 };

static bool make_spec(const kvr_dns_name *name, int family, const void *address, kvr_spec *spec) {
    const char *host = name->url.address.host;
    char ip[INET6_ADDRSTRLEN];
    bool ok = inet_ntop(family, address, ip, sizeof ip) && kvr_spec_copy(spec, &name->spec) &&
              kvr_replace_host(&spec->url, host, ip, 0) &&
              kvr_replace_host(&spec->endpoint, host, ip, 0) &&
              kvr_replace_host(&spec->replay_endpoint, host, ip, 0);
    spec->origin = KVR_ORIGIN_DNS;
    return ok;
}

/* The fleet logs a worker that it cannot add, and the next lookup tries again. */
static void sync_workers(kvr_dns_name *name, const kvr_dns_query *answer) {
    kvr_spec *specs = calloc(answer->count + 1, sizeof *specs);
    bool ok = specs != NULL;
    for (uint32_t i = 0; ok && i < answer->count; i++) {
        ok = make_spec(name, answer->family, answer->addresses[i], &specs[i]);
    }
    if (ok) {
        kvr_fleet_sync(name->context->fleet, name, specs, answer->count, NULL);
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

static void take_addresses(kvr_dns_name *name, const kvr_dns_query *answer) {
    uint64_t digest = digest_of(answer);
    if (digest != name->digest) {
        kvr_log(KVR_LOG_INFO, "the addresses of %s have changed: it has %u", name->url.address.host,
                answer->count);
    }
    name->digest = digest;
    name->address_count = answer->count;
    sync_workers(name, answer);
}

static void warn(kvr_dns_name *name, const char *error) {
    kvr_log_limited(&name->limiter, kvr_now_s(), KVR_LOG_WARN, "%s %s", name->url.address.host,
                    error);
}

static void on_answer(void *context, const void *data) {
    kvr_dns_name *name = context;
    const kvr_dns_query *answer = data;
    kvr_dns_result result = answer ? answer->result : KVR_DNS_FAILED;
    name->job = NULL;
    name->answered = true;
    name->context->lookups[result]++;
    name->empty_answers = result == KVR_DNS_NONE ? name->empty_answers + 1 : 0;
    if (result == KVR_DNS_FAILED) {
        warn(name, "could not be looked up, so its workers stay as they are; check the resolver");
    } else if (result == KVR_DNS_NONE) {
        warn(name, "has no address; check the name, and that its pods are ready");
    }
    if (result == KVR_DNS_FOUND || (answer && name->empty_answers >= EMPTY_ANSWERS_TO_BELIEVE)) {
        take_addresses(name, answer);
    }
    kvr_timer_set(name->timer, name->context->interval_s);
}

static void ask_on_thread(void *query) {
    kvr_dns_ask(query);
}

static void on_timer(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_dns_name *name = context;
    kvr_dns_query query = {name->url.address, .resolver = name->context->resolver};
    kvr_thread_job_task task = {&query, sizeof query, ask_on_thread, on_answer, name};
    name->job = kvr_thread_job_start(name->context->base, &task);
    if (!name->job) {
        on_answer(name, NULL);
    }
}

kvr_dns_name *kvr_dns_name_new(kvr_discovery_context *context, const kvr_spec *spec) {
    kvr_dns_name *name = calloc(1, sizeof *name);
    if (!name) {
        return NULL;
    }
    name->context = context;
    name->timer = evtimer_new(context->base, on_timer, name);
    if (!name->timer || !kvr_spec_copy(&name->spec, spec) ||
        kvr_url_parse(kvr_text_of(spec->url), &name->url, NULL) != KVR_OK) {
        kvr_dns_name_free(name, false);
        return NULL;
    }
    kvr_timer_set(name->timer, 0);
    return name;
}

bool kvr_dns_name_edit(kvr_dns_name *name, const kvr_spec *spec) {
    if (!name->job) {
        kvr_timer_set(name->timer, 0);
    }
    return kvr_replace_spec(&name->spec, spec);
}

void kvr_dns_name_free(kvr_dns_name *name, bool remove_workers) {
    if (remove_workers) {
        kvr_fleet_sync(name->context->fleet, name, NULL, 0, NULL);
    }
    kvr_thread_job_cancel(name->job);
    kvr_event_free(name->timer);
    kvr_spec_free(&name->spec);
    free(name);
}
