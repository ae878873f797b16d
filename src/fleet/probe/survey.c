#include "fleet/probe/survey.h"

#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/probe/ask.h"
#include "fleet/probe/tokens.h"
#include "io/json/writer.h"

enum { MODELS, OWN_ROUTES, METRICS, RENDER, TOKENIZE, FINISHED };
enum { QUESTION_S = 10, TOKENIZER_S = 2 };

static void ask_next(kvr_survey *survey);

/* An engine that has listed no model is recognised by its series. */
static kvr_status read_metrics(kvr_facts *facts, kvr_text reply, const char *host,
                               kvr_error *error) {
    (void)host, (void)error;
    kvr_engine_load load = {0};
    kvr_engine_load_read(&load, reply);
    for (size_t i = 0; i < load.ranks.count; i++) {
        kvr_facts_rank(facts, load.ranks.items[i].dp_rank);
    }
    if (facts->kind == KVR_ENGINE_OTHER && facts->models.count == 0) {
        facts->kind = load.kind;
    }
    kvr_engine_load_free(&load);
    return KVR_OK;
}

static kvr_facts_route current_route(const kvr_survey *survey) {
    switch (survey->step) {
    case MODELS:
        return (kvr_facts_route){"/v1/models", kvr_facts_read_models};
    case OWN_ROUTES:
        return kvr_traits_at(survey->tried_kind)->facts_routes[survey->route];
    case METRICS:
        return (kvr_facts_route){kvr_traits_of(&survey->facts)->metrics_path, read_metrics};
    default:
        return (kvr_facts_route){survey->step == RENDER ? "/v1/completions/render" : "/tokenize",
                                 NULL};
    }
}

/* A trial run first, so that a reply that makes no sense adds nothing. An engine that is not yet
 * recognised is the one whose route gives its ranks. */
static void learn(kvr_survey *survey, kvr_facts_route route, kvr_text body) {
    kvr_facts *facts = &survey->facts;
    kvr_facts trial = {0};
    kvr_error error;
    if (route.read(&trial, body, survey->host, &error) != KVR_OK ||
        route.read(facts, body, survey->host, &error) != KVR_OK) {
        kvr_error_set(&survey->error, "its %s makes no sense: %s", route.path, error.message);
    } else if (survey->step == OWN_ROUTES && facts->ranks.count > 0) {
        facts->kind = survey->tried_kind;
    }
    kvr_facts_free(&trial);
}

/* Within OWN_ROUTES it goes through every route of every engine; see is_worth_asking. */
static void advance(kvr_survey *survey) {
    if (survey->step == OWN_ROUTES && ++survey->route == KVR_MAX_FACTS_ROUTES) {
        survey->route = 0;
        survey->tried_kind++;
    }
    if (survey->step != OWN_ROUTES || !kvr_traits_at(survey->tried_kind)) {
        survey->step++;
    }
}

/* A tokenizer that is only slow or locked may still serve a client's request. */
static bool may_give_tokens(const kvr_http_response *response) {
    if (response->status != KVR_HTTP_OK) {
        return !kvr_lacks_route(response->status);
    }
    kvr_tokens tokens = {0};
    bool found = kvr_tokens_read(&tokens, response->body);
    free(tokens.items);
    return found;
}

static void give_up(kvr_survey *survey, const char *failure) {
    kvr_error_set(&survey->error, "%s failed: %s", current_route(survey).path, failure);
    survey->done(survey->context, false);
}

static void on_answer(void *context, const kvr_http_response *response) {
    kvr_survey *survey = context;
    kvr_facts_route route = current_route(survey);
    bool is_passing = response->status >= KVR_HTTP_INTERNAL_SERVER_ERROR &&
                      response->status != KVR_HTTP_NOT_IMPLEMENTED;
    if (survey->step == RENDER) {
        survey->facts.renders = may_give_tokens(response);
    } else if (survey->step == TOKENIZE) {
        survey->facts.tokenizes = may_give_tokens(response);
    } else if (response->failure && survey->step != METRICS) {
        give_up(survey, response->failure);
        return;
    } else if (is_passing && (survey->step == MODELS || survey->earlier)) {
        give_up(survey, kvr_http_reason(response->status));
        return;
    } else if (response->status == KVR_HTTP_OK && route.read) {
        learn(survey, route, response->body);
    }
    survey->unauthorized |= response->status == KVR_HTTP_UNAUTHORIZED ||
                            (response->status == KVR_HTTP_FORBIDDEN && survey->step == MODELS);
    advance(survey);
    ask_next(survey);
}

/* An engine that is not recognised is asked for the first route of each kind, once. */
static bool is_own_route_worth_asking(const kvr_survey *survey) {
    const char *path = current_route(survey).path;
    if (!path || survey->facts.kind != KVR_ENGINE_OTHER) {
        return path && survey->facts.kind == survey->tried_kind;
    }
    for (size_t kind = 0; kind < survey->tried_kind; kind++) {
        if (kvr_text_is(kvr_text_of(path), kvr_traits_at(kind)->facts_routes[0].path)) {
            return false;
        }
    }
    return survey->route == 0;
}

static bool is_worth_asking(const kvr_survey *survey) {
    const kvr_engine_traits *traits = kvr_traits_of(&survey->facts);
    switch (survey->step) {
    case OWN_ROUTES:
        return is_own_route_worth_asking(survey);
    case METRICS:
        return survey->facts.ranks.count == 0 && !survey->earlier && traits->metrics_path &&
               !traits->metrics_wake_it;
    case RENDER:
    case TOKENIZE:
        return !survey->earlier && traits->takes_trial_prompt;
    default:
        return true;
    }
}

static void finish(kvr_survey *survey) {
    kvr_facts *facts = &survey->facts;
    const kvr_facts *earlier = survey->earlier;
    if (earlier) {
        facts->renders = earlier->renders;
        facts->tokenizes = earlier->tokenizes;
    }
    size_t kept = earlier && facts->ranks.count == 0 ? earlier->ranks.count : 0;
    for (size_t i = 0; i < kept; i++) {
        kvr_facts_rank(facts, earlier->ranks.items[i].dp_rank);
    }
    if (facts->ranks.count == 0 && !kvr_facts_rank(facts, 0)) {
        kvr_error_set(&survey->error, "out of memory");
    }
    survey->done(survey->context, facts->ranks.count > 0);
}

static void put_trial_prompt(kvr_survey *survey) {
    kvr_buf *body = &survey->body;
    const char *model = kvr_facts_model(&survey->facts);
    kvr_json_open(body, '{');
    if (model) {
        kvr_json_put_string(kvr_json_key(body, "model"), model);
    }
    kvr_json_put_string(kvr_json_key(body, "prompt"), "Hello");
    kvr_json_put_u64(kvr_json_key(body, "max_tokens"), 1);
    kvr_json_close(body, '}');
    kvr_buf_puts(&survey->headers, "Content-Type: application/json\r\n");
}

static void ask_next(kvr_survey *survey) {
    while (!is_worth_asking(survey)) {
        advance(survey);
    }
    if (survey->step == FINISHED) {
        finish(survey);
        return;
    }
    bool is_trial = survey->step >= RENDER;
    kvr_buf_clear(&survey->body);
    kvr_buf_clear(&survey->headers);
    kvr_buf_add(&survey->headers, survey->authorization->data, survey->authorization->size);
    if (is_trial) {
        put_trial_prompt(survey);
    }
    kvr_http_fetch_options question = {.method = is_trial ? "POST" : "GET",
                                       .path = kvr_text_of(current_route(survey).path),
                                       .headers = kvr_buf_text(&survey->headers),
                                       .body = kvr_buf_text(&survey->body),
                                       .timeout_s = is_trial ? TOKENIZER_S : QUESTION_S,
                                       .max_body_bytes = KVR_MAX_ENGINE_REPLY_BYTES,
                                       .callback = on_answer,
                                       .context = survey};
    if (survey->body.failed || survey->headers.failed ||
        !kvr_http_fetch_start(survey->client, &question)) {
        give_up(survey, "out of memory");
    }
}

void kvr_survey_start(kvr_survey *survey, const kvr_facts *earlier) {
    kvr_facts_free(&survey->facts);
    survey->earlier = earlier;
    survey->step = MODELS;
    survey->tried_kind = KVR_ENGINE_OTHER;
    survey->route = 0;
    survey->unauthorized = false;
    survey->error.message[0] = '\0';
    ask_next(survey);
}

void kvr_survey_free(kvr_survey *survey) {
    kvr_facts_free(&survey->facts);
    kvr_buf_free(&survey->headers);
    kvr_buf_free(&survey->body);
}
