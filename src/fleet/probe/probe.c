#include "fleet/probe/probe.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/log.h"
#include "core/base/status.h"
#include "fleet/probe/ask.h"
#include "fleet/probe/poller.h"
#include "fleet/probe/survey.h"
#include "fleet/probe/tokens.h"

enum {
    MAX_KEY_BYTES = 16 << 10,
    MISSES_BEFORE_DOWN = 2, /* a busy engine is slow now and then */
    HEALTH_S = 1,
    /* For a health check that generates a token. */
    SLOW_HEALTH_S = 5,
    SLOW_ANSWER_S = 12,
    SURVEY_S = 10,
    ADAPTER_SURVEY_S = 3, /* adapters come and go, and are reloaded under their names */
    ERROR_SURVEY_S = 2,
    FRONTEND_SPREAD_S = 60 /* between the starts of one engine's HTTP processes */
};

static const double RETRY_S = 0.25;
static const double REFRESH_S = 1.25; /* between surveys that requests ask for */

typedef enum { UNKNOWN, UP, DOWN } verdict;

/* Three rounds run side by side: health and pause, the survey, and load. */
struct kvr_probe {
    kvr_probe_options options; /* with its own strings */
    kvr_url url;
    kvr_http_client *client;
    kvr_buf authorization;
    struct event *health_timer; /* neither is pending while its round runs */
    struct event *survey_timer;
    kvr_survey survey;
    kvr_poller poller;
    kvr_facts facts;
    verdict verdict;
    bool may_serve; /* though it is down */
    bool healthy;   /* by its last health check */
    unsigned misses;
    bool paused;
    bool lacks_pause_route;
    bool surveying;
    bool survey_is_stale; /* the process that it began with has gone */
    bool surveyed;        /* the facts are those of the process that now serves the URL */
    bool vanished;        /* the process that the facts are of went, at about `gone_s` */
    double gone_s;
    double polled_s;
    double started_s;   /* the latest start time that the engine has reported, or NaN */
    double checked_s;   /* when the last health check ended */
    double asked_s;     /* when the latest survey began */
    double listed_s;    /* when the last one to end had begun */
    double refreshed_s; /* when a request last had one begun */
    uint64_t random;
    kvr_error error;
    kvr_limiter limiter;
};

/* However many requests fail, the checks stay RETRY_S apart. */
static void check_soon(kvr_probe *probe) {
    if (evtimer_pending(probe->health_timer, NULL)) {
        kvr_timer_set(probe->health_timer, fmax(probe->checked_s + RETRY_S - kvr_now_s(), 0));
    }
}

static kvr_status read_key(kvr_probe *probe, kvr_error *error) {
    kvr_buf file = {0};
    kvr_status status = kvr_buf_read_file(&file, probe->options.key_file, MAX_KEY_BYTES, error);
    const char *key = kvr_buf_string(&file);
    key = kvr_text_without_bom((kvr_text){key, strlen(key)}).data;
    key += strspn(key, " \t\r\n");
    size_t size = strcspn(key, " \t\r\n");
    if (status == KVR_OK && (size == 0 || key[size + strspn(key + size, " \t\r\n")])) {
        status = kvr_fail(error, KVR_EINVAL, "%s: it must hold one key, and nothing else",
                          probe->options.key_file);
    }
    if (status == KVR_OK) {
        kvr_buf_clear(&probe->authorization);
        kvr_buf_printf(&probe->authorization, "Authorization: Bearer %.*s\r\n", (int)size, key);
    }
    kvr_buf_free(&file);
    return status;
}

static void set_down(kvr_probe *probe, const char *why, bool may_serve) {
    kvr_error_set(&probe->error, "%s", why);
    may_serve = may_serve && probe->surveyed;
    if (probe->verdict == DOWN && probe->may_serve == may_serve) {
        return;
    }
    if (probe->verdict == UNKNOWN) {
        kvr_log(KVR_LOG_INFO, "%s is not ready (%s); waiting for it", probe->options.url, why);
    } else if (probe->verdict == UP) {
        kvr_log(KVR_LOG_WARN, "%s is down (%s), and gets no requests until it recovers%s",
                probe->options.url, why, may_serve ? ", unless no other worker is up" : "");
    }
    probe->verdict = DOWN;
    probe->may_serve = may_serve;
    probe->options.on_health(probe->options.context, false);
}

/* Takes it down if it is asleep or paused. Returns whether it is. */
static bool note_halt(kvr_probe *probe) {
    bool asleep = probe->poller.load.asleep;
    if (asleep || probe->paused) {
        /* A paused engine keeps its requests until it resumes. */
        set_down(probe, asleep ? "it is asleep" : "it is paused", !asleep);
    }
    return asleep || probe->paused;
}

static void set_up(kvr_probe *probe) {
    if (note_halt(probe) || probe->verdict == UP) {
        return;
    }
    if (probe->verdict == DOWN) {
        kvr_log(KVR_LOG_INFO, "%s is up", probe->options.url);
    }
    probe->verdict = UP;
    probe->may_serve = false;
    kvr_poller_start(&probe->poller);
    probe->options.on_health(probe->options.context, true);
}

static void forget_process(kvr_probe *probe, double gone_s) {
    probe->gone_s = gone_s;
    probe->surveyed = probe->paused = probe->lacks_pause_route = false;
    probe->survey_is_stale = probe->surveying;
    probe->vanished = probe->facts.ranks.count > 0;
}

static void set_unreachable(kvr_probe *probe, const char *why) {
    forget_process(probe, kvr_now_s());
    kvr_poller_reset(&probe->poller);
    probe->healthy = false;
    probe->misses = 0;
    probe->started_s = NAN;
    set_down(probe, why, false);
}

/* ---- Facts -------------------------------------------------------------------------------- */

static void explain_survey(kvr_probe *probe) {
    const char *key_file = probe->options.key_file;
    probe->error = probe->survey.error;
    if (probe->survey.unauthorized && key_file) {
        kvr_error_set(&probe->error, "it refuses the key in %s", key_file);
        read_key(probe, &probe->error); /* it may have been replaced */
    } else if (probe->survey.unauthorized) {
        kvr_error_set(&probe->error, "it wants an API key: add key_file=FILE to the worker");
    } else if (!probe->error.message[0] && !kvr_facts_model(&probe->survey.facts)) {
        kvr_error_set(&probe->error, "its /v1/models lists no model: unless the worker has "
                                     "model=NAME, it gets no requests");
    }
}

static void adopt_facts(kvr_probe *probe) {
    kvr_error before = probe->error;
    explain_survey(probe);
    if (probe->error.message[0] && strcmp(before.message, probe->error.message) != 0) {
        kvr_log(KVR_LOG_WARN, "%s: %s", probe->options.url, probe->error.message);
    }
    /* A key that stopped working is no reason to forget what it had shown. */
    bool is_locked_out = probe->survey.unauthorized && kvr_facts_model(&probe->facts) &&
                         !kvr_facts_model(&probe->survey.facts);
    probe->surveyed = true;
    if (probe->vanished) {
        probe->vanished = false;
        probe->options.on_restart(probe->options.context, probe->gone_s);
    }
    if (!is_locked_out && !kvr_facts_equal(&probe->facts, &probe->survey.facts)) {
        kvr_facts earlier = probe->facts;
        probe->facts = probe->survey.facts;
        probe->survey.facts = earlier;
        probe->options.on_facts(probe->options.context, &earlier, &probe->facts);
    }
    kvr_facts_free(&probe->survey.facts);
}

static double survey_period_s(const kvr_probe *probe) {
    if (probe->error.message[0]) {
        return ERROR_SURVEY_S;
    }
    for (size_t i = 0; i < probe->facts.models.count; i++) {
        if (probe->facts.models.items[i].parent) {
            return ADAPTER_SURVEY_S;
        }
    }
    return SURVEY_S;
}

/* While the engine is down, each health check that it passes starts the next survey. */
static void on_surveyed(void *context, bool ok) {
    kvr_probe *probe = context;
    bool is_current = probe->healthy && !probe->survey_is_stale;
    probe->surveying = probe->survey_is_stale = false;
    probe->listed_s = probe->asked_s;
    if (is_current && ok) {
        adopt_facts(probe);
        set_up(probe);
    } else if (is_current && probe->verdict != UP) {
        set_down(probe, probe->survey.error.message, probe->may_serve);
    } else if (is_current) {
        kvr_log_limited(&probe->limiter, kvr_now_s(), KVR_LOG_WARN,
                        "%s: %s; its models and endpoints are taken to be unchanged",
                        probe->options.url, probe->survey.error.message);
    }
    kvr_timer_set_jittered(probe->survey_timer, survey_period_s(probe), &probe->random);
}

static void start_survey(kvr_probe *probe) {
    if (probe->surveying) {
        return;
    }
    bool is_same = probe->surveyed && probe->verdict == UP && kvr_facts_model(&probe->facts);
    evtimer_del(probe->survey_timer);
    probe->surveying = true;
    probe->asked_s = kvr_now_s();
    kvr_survey_start(&probe->survey, is_same ? &probe->facts : NULL);
}

static void on_survey_due(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_probe *probe = context;
    if (probe->verdict == UP) {
        start_survey(probe);
    }
}

/* ---- Health ------------------------------------------------------------------------------- */

static void end_check(kvr_probe *probe) {
    double period_s = kvr_traits_of(&probe->facts)->health_generates ? SLOW_HEALTH_S : HEALTH_S;
    probe->checked_s = kvr_now_s();
    kvr_timer_set_jittered(probe->health_timer, probe->verdict == UP ? period_s : RETRY_S,
                           &probe->random);
}

/* The router's own lack of descriptors, ports or memory says nothing of the engine. */
static void on_unhealthy(kvr_probe *probe, const kvr_http_response *response) {
    kvr_error why;
    if (response->result == KVR_FETCH_UNREACHABLE) {
        set_unreachable(probe, response->failure);
        return;
    }
    if (response->result == KVR_FETCH_OK) {
        probe->misses = 0;
        kvr_error_set(&why, "/health answers %d", response->status);
    } else if (response->result != KVR_FETCH_EXHAUSTED && ++probe->misses >= MISSES_BEFORE_DOWN) {
        kvr_error_set(&why, "/health failed: %s", response->failure);
    } else {
        return;
    }
    probe->healthy = false;
    set_down(probe, why.message, true);
}

static void on_healthy(kvr_probe *probe) {
    if (!probe->surveyed || (!note_halt(probe) && probe->verdict != UP)) {
        start_survey(probe);
    }
    end_check(probe);
}

static bool says_paused(kvr_text reply) {
    kvr_json json;
    kvr_json_start(&json, reply);
    return kvr_json_object(&json) && kvr_json_find(&json, "is_paused") && kvr_json_bool(&json);
}

static void on_pause_state(void *context, const kvr_http_response *response) {
    kvr_probe *probe = context;
    if (!response->failure) {
        probe->paused = response->status == KVR_HTTP_OK && says_paused(response->body);
        probe->lacks_pause_route = kvr_lacks_route(response->status);
    }
    on_healthy(probe);
}

/* A server with no /health, such as Ollama, shows that it is alive by saying so. */
static void on_health(void *context, const kvr_http_response *response) {
    kvr_probe *probe = context;
    if (response->failure || response->status >= KVR_HTTP_INTERNAL_SERVER_ERROR) {
        on_unhealthy(probe, response);
        end_check(probe);
        return;
    }
    probe->misses = 0;
    probe->healthy = true;
    const char *pause_path = kvr_traits_of(&probe->facts)->pause_path;
    if (!pause_path || probe->lacks_pause_route ||
        !kvr_ask(probe->client, &probe->authorization, pause_path, KVR_ENGINE_ANSWER_S,
                 on_pause_state, probe)) {
        on_healthy(probe);
    }
}

static void on_health_due(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_probe *probe = context;
    double timeout_s =
        kvr_traits_of(&probe->facts)->health_generates ? SLOW_ANSWER_S : KVR_ENGINE_ANSWER_S;
    if (!kvr_ask(probe->client, &probe->authorization, "/health", timeout_s, on_health, probe)) {
        end_check(probe);
    }
}

/* ---- Load --------------------------------------------------------------------------------- */

static bool should_poll(void *context, bool wakes) {
    kvr_probe *probe = context;
    return (probe->verdict == UP || probe->may_serve || probe->poller.load.asleep) &&
           (!wakes || probe->options.is_busy(probe->options.context));
}

static void on_load(void *context, kvr_text metrics) {
    kvr_probe *probe = context;
    const kvr_engine_load *load = &probe->poller.load;
    double spread_s = probe->facts.has_many_frontends ? FRONTEND_SPREAD_S : 0;
    if (load->started_s - probe->started_s > spread_s) { /* false if either is unknown */
        forget_process(probe, probe->polled_s);
        check_soon(probe);
    }
    probe->polled_s = kvr_now_s();
    probe->started_s = fmax(probe->started_s, load->started_s);
    if (load->asleep) {
        note_halt(probe);
    }
    probe->options.on_load(probe->options.context, load, metrics);
}

/* ---- The interface ------------------------------------------------------------------------ */

static kvr_status start(kvr_probe *probe, struct event_base *base, const kvr_probe_options *options,
                        kvr_error *error) {
    probe->options = *options;
    probe->options.url = strdup(options->url);
    probe->options.key_file = options->key_file ? strdup(options->key_file) : NULL;
    kvr_status status = kvr_url_parse(kvr_text_of(options->url), &probe->url, error);
    status = status != KVR_OK ? status : kvr_url_set_ca_file(&probe->url, options->ca_file, error);
    probe->options.ca_file = NULL; /* `url` has the copy */
    if (status != KVR_OK) {
        return status;
    }
    probe->client = kvr_http_client_new(base, &probe->url);
    probe->health_timer = evtimer_new(base, on_health_due, probe);
    probe->survey_timer = evtimer_new(base, on_survey_due, probe);
    probe->random = kvr_hash(options->url, strlen(options->url), 0);
    probe->poller = (kvr_poller){.client = probe->client,
                                 .authorization = &probe->authorization,
                                 .facts = &probe->facts,
                                 .wants_metrics = options->wants_metrics,
                                 .should_poll = should_poll,
                                 .on_load = on_load,
                                 .context = probe};
    if (!probe->options.url || (options->key_file && !probe->options.key_file) || !probe->client ||
        !probe->health_timer || !probe->survey_timer ||
        !kvr_poller_init(&probe->poller, base, ~probe->random)) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    probe->survey = (kvr_survey){.client = probe->client,
                                 .host = probe->url.address.host,
                                 .authorization = &probe->authorization,
                                 .done = on_surveyed,
                                 .context = probe};
    probe->started_s = NAN;
    kvr_error_set(&probe->error, "it has not answered yet");
    kvr_timer_set(probe->health_timer, 0);
    return options->key_file ? read_key(probe, error) : KVR_OK;
}

kvr_probe *kvr_probe_new(struct event_base *base, const kvr_probe_options *options,
                         kvr_error *error) {
    kvr_probe *probe = calloc(1, sizeof *probe);
    if (!probe) {
        kvr_error_set(error, "out of memory");
    } else if (start(probe, base, options, error) != KVR_OK) {
        kvr_probe_free(probe);
        return NULL;
    }
    return probe;
}

void kvr_probe_free(kvr_probe *probe) {
    if (!probe) {
        return;
    }
    kvr_http_client_free(probe->client);
    kvr_event_free(probe->health_timer);
    kvr_event_free(probe->survey_timer);
    kvr_survey_free(&probe->survey);
    kvr_facts_free(&probe->facts);
    kvr_buf_free(&probe->authorization);
    kvr_poller_free(&probe->poller);
    free((void *)probe->options.url);
    free((void *)probe->options.key_file);
    free(probe);
}

const kvr_facts *kvr_probe_facts(const kvr_probe *probe) {
    return &probe->facts;
}

const char *kvr_probe_error(const kvr_probe *probe) {
    return probe->error.message[0] ? probe->error.message : NULL;
}

const kvr_engine_load *kvr_probe_load(const kvr_probe *probe) {
    return &probe->poller.load;
}

const kvr_url *kvr_probe_url(const kvr_probe *probe) {
    return &probe->url;
}

kvr_text kvr_probe_authorization(const kvr_probe *probe) {
    return kvr_buf_text(&probe->authorization);
}

void kvr_probe_suspect(kvr_probe *probe, const kvr_http_response *failure) {
    if ((probe->verdict != UP && !probe->may_serve) || failure->result == KVR_FETCH_EXHAUSTED) {
        return;
    }
    check_soon(probe);
    if (failure->result == KVR_FETCH_UNREACHABLE) {
        set_unreachable(probe, failure->failure);
    }
}

bool kvr_probe_is_frozen(const kvr_probe *probe) {
    return probe->verdict == DOWN && probe->misses >= MISSES_BEFORE_DOWN;
}

bool kvr_probe_may_serve(const kvr_probe *probe) {
    return probe->may_serve;
}

double kvr_probe_refresh(kvr_probe *probe, double since_s) {
    if (probe->verdict == DOWN) {
        return INFINITY;
    }
    double now_s = kvr_now_s();
    if (probe->listed_s < since_s && probe->verdict == UP && !probe->surveying &&
        now_s >= probe->refreshed_s + REFRESH_S) {
        probe->refreshed_s = now_s;
        kvr_timer_set(probe->survey_timer, 0);
    }
    return probe->listed_s;
}
