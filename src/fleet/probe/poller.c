#include "fleet/probe/poller.h"

#include "fleet/probe/ask.h"
#include "fleet/probe/tokens.h"

enum { PERIOD_S = 1, NO_ROUTE_S = 10 };

static bool is_idle(const kvr_engine_load *load) {
    for (size_t i = 0; i < load->ranks.count; i++) {
        if (load->ranks.items[i].running > 0 || load->ranks.items[i].waiting > 0) {
            return false;
        }
    }
    return true;
}

static bool may_have_loads(const kvr_poller *poller) {
    return kvr_traits_of(poller->facts)->loads_path && !poller->lacks_loads;
}

static bool may_have_metrics(const kvr_poller *poller) {
    return kvr_traits_of(poller->facts)->metrics_path && !poller->lacks_metrics;
}

static void end_poll(kvr_poller *poller, const kvr_http_response *response, bool *lacks_route) {
    poller->polling = false;
    *lacks_route = kvr_lacks_route(response->status) || response->status == KVR_HTTP_BAD_REQUEST;
    if (response->status != KVR_HTTP_OK && !response->failure) {
        poller->load.asleep = false;
    }
    double delay_s = PERIOD_S;
    if (*lacks_route) {
        delay_s = may_have_loads(poller) || may_have_metrics(poller) ? 0 : NO_ROUTE_S;
    }
    kvr_timer_set_jittered(poller->timer, delay_s, &poller->random);
}

static void on_metrics(void *context, const kvr_http_response *response) {
    kvr_poller *poller = context;
    end_poll(poller, response, &poller->lacks_metrics);
    if (response->status == KVR_HTTP_OK) {
        kvr_engine_load_read(&poller->load, response->body);
        poller->was_idle = is_idle(&poller->load);
        poller->on_load(poller->context, response->body);
    }
}

static void on_loads(void *context, const kvr_http_response *response) {
    kvr_poller *poller = context;
    const kvr_engine_traits *traits = kvr_traits_of(poller->facts);
    end_poll(poller, response, &poller->lacks_loads);
    if (response->status == KVR_HTTP_OK && traits->read_loads) {
        traits->read_loads(&poller->load, response->body);
        poller->on_load(poller->context, (kvr_text){0});
    }
}

static bool get(kvr_poller *poller, const char *path, kvr_http_callback callback) {
    return kvr_ask(poller->client, poller->authorization, path, KVR_ENGINE_ANSWER_S, callback,
                   poller);
}

static void on_due(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_poller *poller = context;
    const kvr_engine_traits *traits = kvr_traits_of(poller->facts);
    kvr_timer_set_jittered(poller->timer, PERIOD_S, &poller->random);
    if (poller->polling ||
        !poller->should_poll(poller->context, traits->metrics_wake_it && poller->was_idle)) {
        return;
    }
    if (!may_have_loads(poller) && !may_have_metrics(poller) && !traits->metrics_wake_it) {
        poller->lacks_loads = poller->lacks_metrics = false;
    }
    if (may_have_metrics(poller) && (poller->wants_metrics || !may_have_loads(poller))) {
        poller->polling = get(poller, traits->metrics_path, on_metrics);
    } else if (may_have_loads(poller)) {
        poller->polling = get(poller, traits->loads_path, on_loads);
    }
}

bool kvr_poller_init(kvr_poller *poller, struct event_base *base, uint64_t seed) {
    kvr_poller_reset(poller);
    poller->random = seed;
    poller->timer = evtimer_new(base, on_due, poller);
    return poller->timer;
}

void kvr_poller_free(kvr_poller *poller) {
    kvr_event_free(poller->timer);
    kvr_engine_load_free(&poller->load);
}

void kvr_poller_start(kvr_poller *poller) {
    kvr_timer_set(poller->timer, 0);
}

void kvr_poller_reset(kvr_poller *poller) {
    kvr_engine_load_clear(&poller->load);
    poller->was_idle = poller->lacks_loads = poller->lacks_metrics = false;
}
