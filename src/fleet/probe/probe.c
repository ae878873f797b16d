#include "fleet/probe/probe.h"

#include <http_parser.h>
#include <math.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "fleet/probe/advice.h"
#include "fleet/probe/survey.h"
#include "fleet/probe/tokens.h"

enum {
    MAX_KEY_BYTES = 16 << 10,
    MAX_REPLY_BYTES = 16 << 20,
    ANSWER_S = 5,
    MISSES_BEFORE_DOWN = 2, /* a busy engine is slow now and then */
    HEALTH_S = 1,
    /* SGLang's check generates a token, and allows that 20 s. */
    SGLANG_HEALTH_S = 5,
    SGLANG_ANSWER_S = 12,
    LOAD_S = 1,
    NO_LOAD_S = 30, /* between tries, if it has no figures */
    SURVEY_S = 10
};

static const double RETRY_S = 0.25;

typedef enum { UNKNOWN, UP, DOWN } verdict;

/* Two rounds run side by side: health, then a survey when one is due; and load. */
struct kvr_probe {
    kvr_probe_options options; /* with its own strings */
    kvr_url url;
    kvr_http_client *client;
    kvr_buf authorization;
    struct event *health_timer; /* not pending while its round runs */
    struct event *load_timer;
    kvr_survey survey;
    kvr_facts facts;
    kvr_engine_load load;
    verdict verdict;
    unsigned misses;
    bool surveyed; /* the facts are those of the process that now serves the URL */
    bool vanished;
    bool polling;      /* for its load */
    bool lacks_loads;  /* it has no /v1/loads */
    double asked_s;    /* when the latest survey began */
    double listed_s;   /* when the last one to end had begun */
    double surveyed_s; /* and when that ended */
    double survey_period_s;
    uint64_t announced;
    uint64_t random;
    kvr_error problem;
    kvr_limiter limiter;
};

/* The jitter keeps a fleet's probes from all firing in one turn of the loop. */
static void schedule(kvr_probe *probe, struct event *timer, double delay_s) {
    kvr_timer_set(timer, delay_s * (0.9 + 0.2 * kvr_random_unit(&probe->random)));
}

static bool is_sglang(const kvr_probe *probe) {
    return probe->facts.kind == KVR_ENGINE_SGLANG;
}

static void check_now(kvr_probe *probe) {
    if (evtimer_pending(probe->health_timer, NULL)) {
        schedule(probe, probe->health_timer, 0);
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

static void set_down(kvr_probe *probe, const char *why) {
    kvr_error_set(&probe->problem, "%s", why);
    if (probe->verdict == DOWN) {
        return;
    }
    if (probe->verdict == UNKNOWN) {
        kvr_log(KVR_LOG_INFO, "%s is not ready (%s); waiting for it", probe->options.url, why);
    } else {
        kvr_log(KVR_LOG_WARN, "%s is down (%s), and gets no requests until it recovers",
                probe->options.url, why);
    }
    probe->verdict = DOWN;
    probe->options.on_health(probe->options.context, false);
}

static void set_up(kvr_probe *probe) {
    if (probe->load.asleep) {
        set_down(probe, "it is asleep");
    } else if (probe->verdict != UP) {
        if (probe->verdict == DOWN) {
            kvr_log(KVR_LOG_INFO, "%s is up", probe->options.url);
        }
        probe->verdict = UP;
        schedule(probe, probe->load_timer, 0);
        probe->options.on_health(probe->options.context, true);
    }
}

static void set_unreachable(kvr_probe *probe, const char *why) {
    probe->surveyed = probe->lacks_loads = false;
    probe->vanished = probe->facts.ranks.count > 0;
    probe->load.asleep = false;
    probe->load.started_s = NAN;
    set_down(probe, why);
}

static void end_round(kvr_probe *probe) {
    double period_s = is_sglang(probe) ? SGLANG_HEALTH_S : HEALTH_S;
    schedule(probe, probe->health_timer, probe->verdict == UP ? period_s : RETRY_S);
}

/* ---- Facts -------------------------------------------------------------------------------- */

static void explain_survey(kvr_probe *probe) {
    const char *key_file = probe->options.key_file;
    probe->problem = probe->survey.problem;
    if (probe->survey.unauthorized && key_file) {
        kvr_error_set(&probe->problem, "it refuses the key in %s", key_file);
        read_key(probe, &probe->problem); /* it may have been replaced */
    } else if (probe->survey.unauthorized) {
        kvr_error_set(&probe->problem, "it wants an API key: add key_file=FILE to the worker");
    } else if (!probe->problem.message[0] && !kvr_facts_model(&probe->survey.facts)) {
        kvr_error_set(&probe->problem, "its /v1/models lists no model: unless the worker has "
                                       "model=NAME, it gets no requests");
    }
}

static void adopt_facts(kvr_probe *probe) {
    kvr_error before = probe->problem;
    explain_survey(probe);
    bool has_problem = probe->problem.message[0];
    if (has_problem && strcmp(before.message, probe->problem.message) != 0) {
        kvr_log(KVR_LOG_WARN, "%s: %s", probe->options.url, probe->problem.message);
    }
    /* A key that stopped working is no reason to forget what it had shown. */
    bool is_locked_out = probe->survey.unauthorized && kvr_facts_model(&probe->facts) &&
                         !kvr_facts_model(&probe->survey.facts);
    probe->surveyed = true;
    probe->survey_period_s = has_problem ? 2 * HEALTH_S : SURVEY_S;
    if (probe->vanished) {
        probe->vanished = false;
        probe->options.on_restart(probe->options.context);
    }
    if (!is_locked_out && !kvr_facts_equal(&probe->facts, &probe->survey.facts)) {
        kvr_facts_free(&probe->facts);
        probe->facts = probe->survey.facts;
        probe->survey.facts = (kvr_facts){0};
        probe->options.on_facts(probe->options.context, &probe->facts);
    }
    kvr_facts_free(&probe->survey.facts);
}

static void on_surveyed(void *context, bool ok) {
    kvr_probe *probe = context;
    probe->listed_s = probe->asked_s;
    probe->surveyed_s = kvr_now_s();
    if (ok) {
        adopt_facts(probe);
        set_up(probe);
    } else if (probe->verdict != UP) {
        set_down(probe, probe->survey.problem.message);
    } else {
        kvr_log_limited(&probe->limiter, probe->surveyed_s, KVR_LOG_WARN,
                        "%s: %s; its models and endpoints are taken to be unchanged",
                        probe->options.url, probe->survey.problem.message);
    }
    end_round(probe);
}

/* ---- Health ------------------------------------------------------------------------------- */

static void on_unhealthy(kvr_probe *probe, const kvr_http_response *response) {
    kvr_error why;
    if (response->result == KVR_FETCH_UNREACHABLE || response->result == KVR_FETCH_OK) {
        probe->misses = 0;
    }
    if (response->result == KVR_FETCH_UNREACHABLE) {
        set_unreachable(probe, response->failure);
    } else if (response->result == KVR_FETCH_OK) {
        kvr_error_set(&why, "/health answers %d", response->status);
        set_down(probe, why.message);
    } else if (response->result != KVR_FETCH_EXHAUSTED && ++probe->misses >= MISSES_BEFORE_DOWN) {
        kvr_error_set(&why, "/health failed: %s", response->failure);
        set_down(probe, why.message);
    }
}

/* A server with no /health, such as Ollama, shows that it is alive by saying so. */
static void on_health(void *context, const kvr_http_response *response) {
    kvr_probe *probe = context;
    if (response->failure || response->status >= HTTP_STATUS_INTERNAL_SERVER_ERROR) {
        on_unhealthy(probe, response);
        end_round(probe);
        return;
    }
    probe->misses = 0;
    probe->asked_s = kvr_now_s();
    bool is_due = probe->asked_s >= probe->surveyed_s + probe->survey_period_s;
    if (!probe->surveyed || (probe->verdict != UP && !probe->load.asleep)) {
        kvr_survey_start(&probe->survey, NULL);
    } else if (is_due) {
        kvr_survey_start(&probe->survey, kvr_facts_model(&probe->facts) ? &probe->facts : NULL);
    } else {
        end_round(probe);
    }
}

static kvr_http_fetch *get(kvr_probe *probe, const char *path, kvr_http_callback callback) {
    double timeout_s = is_sglang(probe) ? SGLANG_ANSWER_S : ANSWER_S;
    return kvr_http_fetch_start(probe->client,
                                &(kvr_http_fetch_options){.path = kvr_text_of(path),
                                                          .headers = kvr_probe_authorization(probe),
                                                          .timeout_s = timeout_s,
                                                          .max_body_bytes = MAX_REPLY_BYTES,
                                                          .callback = callback,
                                                          .context = probe});
}

static void on_health_due(int fd, short what, void *context) {
    (void)fd, (void)what;
    if (!get(context, "/health", on_health)) {
        end_round(context);
    }
}

/* ---- Load --------------------------------------------------------------------------------- */

static void read_load(kvr_probe *probe, kvr_text reply,
                      void (*read)(kvr_engine_load *load, kvr_text reply)) {
    double started_s = probe->load.started_s;
    read(&probe->load, reply);
    if (fabs(probe->load.started_s - started_s) > 0) { /* false if either is unknown */
        probe->surveyed = false;
        probe->vanished = true;
        check_now(probe);
    }
    if (probe->load.asleep) {
        set_down(probe, "it is asleep");
    }
    for (size_t i = 0; i < probe->load.ranks.count; i++) {
        probe->options.on_load(probe->options.context, &probe->load.ranks.items[i]);
    }
}

static void on_metrics(void *context, const kvr_http_response *response) {
    kvr_probe *probe = context;
    probe->polling = false;
    if (response->status == HTTP_STATUS_OK) {
        read_load(probe, response->body, kvr_engine_load_read);
    } else if (!response->failure) {
        probe->load.asleep = false;
    }
    bool has_none = !response->failure && probe->load.ranks.count == 0 && !probe->load.asleep &&
                    response->status == HTTP_STATUS_NOT_FOUND;
    schedule(probe, probe->load_timer, has_none ? NO_LOAD_S : LOAD_S);
}

static void on_loads(void *context, const kvr_http_response *response) {
    kvr_probe *probe = context;
    probe->polling = false;
    if (response->status == HTTP_STATUS_OK) {
        read_load(probe, response->body, kvr_engine_load_read_json);
    }
    probe->lacks_loads = kvr_lacks_route(response->status);
    schedule(probe, probe->load_timer, probe->lacks_loads ? 0 : LOAD_S);
}

/* SGLang has /metrics only with a flag. */
static void on_load_due(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_probe *probe = context;
    if (!probe->polling && (probe->verdict == UP || probe->load.asleep)) {
        probe->polling = is_sglang(probe) && !probe->lacks_loads
                             ? get(probe, "/v1/loads", on_loads)
                             : get(probe, "/metrics", on_metrics);
        schedule(probe, probe->load_timer, LOAD_S);
    }
}

/* ---- The interface ------------------------------------------------------------------------ */

static kvr_status set_going(kvr_probe *probe, struct event_base *base,
                            const kvr_probe_options *options, kvr_error *error) {
    probe->options = *options;
    probe->options.url = strdup(options->url);
    probe->options.key_file = options->key_file ? strdup(options->key_file) : NULL;
    kvr_status status = kvr_url_parse(kvr_text_of(options->url), &probe->url, error);
    if (status != KVR_OK) {
        return status;
    }
    probe->client = kvr_http_client_new(base, &probe->url);
    probe->health_timer = evtimer_new(base, on_health_due, probe);
    probe->load_timer = evtimer_new(base, on_load_due, probe);
    if (!probe->options.url || (options->key_file && !probe->options.key_file) || !probe->client ||
        !probe->health_timer || !probe->load_timer) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    probe->survey = (kvr_survey){.client = probe->client,
                                 .host = probe->url.address.host,
                                 .authorization = &probe->authorization,
                                 .done = on_surveyed,
                                 .context = probe};
    probe->random = kvr_hash(options->url, strlen(options->url), 0);
    probe->load.started_s = NAN;
    kvr_error_set(&probe->problem, "it has not answered yet");
    schedule(probe, probe->health_timer, 0);
    return options->key_file ? read_key(probe, error) : KVR_OK;
}

kvr_probe *kvr_probe_new(struct event_base *base, const kvr_probe_options *options,
                         kvr_error *error) {
    kvr_probe *probe = calloc(1, sizeof *probe);
    if (!probe) {
        kvr_error_set(error, "out of memory");
    } else if (set_going(probe, base, options, error) != KVR_OK) {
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
    kvr_event_free(probe->load_timer);
    kvr_survey_free(&probe->survey);
    kvr_facts_free(&probe->facts);
    kvr_buf_free(&probe->authorization);
    free(probe->load.ranks.items);
    free((void *)probe->options.url);
    free((void *)probe->options.key_file);
    free(probe);
}

const kvr_facts *kvr_probe_facts(const kvr_probe *probe) {
    return &probe->facts;
}

const char *kvr_probe_problem(const kvr_probe *probe) {
    return probe->problem.message[0] ? probe->problem.message : NULL;
}

void kvr_probe_announce(kvr_probe *probe, bool has_events) {
    kvr_buf advice = {0};
    kvr_advice_write(&advice, &probe->facts, has_events);
    uint64_t digest = kvr_hash(kvr_buf_string(&advice), advice.size, 0);
    if (digest != probe->announced) {
        probe->announced = digest;
        kvr_log(KVR_LOG_INFO, "%s: routing is %s", probe->options.url, kvr_buf_string(&advice));
    }
    kvr_buf_free(&advice);
}

kvr_text kvr_probe_authorization(const kvr_probe *probe) {
    return kvr_buf_text(&probe->authorization);
}

void kvr_probe_suspect(kvr_probe *probe, const kvr_http_response *failure) {
    if (probe->verdict != UP) {
        return;
    }
    check_now(probe);
    if (failure->result == KVR_FETCH_UNREACHABLE) {
        set_unreachable(probe, failure->failure);
    }
}

bool kvr_probe_is_frozen(const kvr_probe *probe) {
    return probe->verdict == DOWN && probe->misses >= MISSES_BEFORE_DOWN;
}

double kvr_probe_refresh(kvr_probe *probe, double since_s) {
    if (probe->verdict == DOWN) {
        return INFINITY;
    }
    if (probe->listed_s < since_s && kvr_now_s() >= probe->surveyed_s + RETRY_S) {
        probe->survey_period_s = 0;
        check_now(probe);
    }
    return probe->listed_s;
}
