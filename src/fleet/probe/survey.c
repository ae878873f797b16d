#include "fleet/probe/survey.h"

#include <http_parser.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/probe/load.h"
#include "fleet/probe/tokens.h"
#include "io/json/writer.h"

enum { MODELS, SOURCES, SERVER_INFO, METRICS, RENDER, TOKENIZE, FINISHED };
enum { MAX_REPLY_BYTES = 16 << 20, QUESTION_S = 10, TOKENIZER_S = 2 };

static const char *const paths[] = {"/v1/models", "/kv_event_sources",      "/server_info",
                                    "/metrics",   "/v1/completions/render", "/tokenize"};

static void ask_next(kvr_survey *survey);

static void add_ranks_with_load(kvr_facts *facts, kvr_text metrics) {
    kvr_engine_load load = {0};
    kvr_engine_load_read(&load, metrics);
    for (size_t i = 0; i < load.ranks.count; i++) {
        kvr_facts_rank(facts, load.ranks.items[i].dp_rank);
    }
    free(load.ranks.items);
}

static kvr_status read_facts(const kvr_survey *survey, kvr_facts *facts, kvr_text body,
                             kvr_error *error) {
    switch (survey->step) {
    case MODELS:
        return kvr_facts_read_models(facts, body, error);
    case SOURCES:
        return kvr_facts_read_sources(facts, body, survey->host, error);
    case SERVER_INFO:
        return kvr_facts_read_server_info(facts, body, survey->host, error);
    default:
        add_ranks_with_load(facts, body);
        return KVR_OK;
    }
}

/* A trial run first, so that a reply that makes no sense adds nothing. */
static void learn(kvr_survey *survey, kvr_text body) {
    kvr_facts trial = {0};
    kvr_error error;
    if (read_facts(survey, &trial, body, &error) != KVR_OK ||
        read_facts(survey, &survey->facts, body, &error) != KVR_OK) {
        kvr_error_set(&survey->problem, "its %s makes no sense: %s", paths[survey->step],
                      error.message);
    }
    kvr_facts_free(&trial);
}

/* A tokenizer that is only slow or locked may still serve a client's request. */
static bool may_give_tokens(const kvr_http_response *response) {
    if (response->status != HTTP_STATUS_OK) {
        return !kvr_lacks_route(response->status);
    }
    kvr_tokens tokens = {0};
    bool found = kvr_tokens_read(&tokens, response->body);
    free(tokens.items);
    return found;
}

static void give_up(kvr_survey *survey, const char *failure) {
    kvr_error_set(&survey->problem, "%s failed: %s", paths[survey->step], failure);
    survey->done(survey->context, false);
}

static void on_answer(void *context, const kvr_http_response *response) {
    kvr_survey *survey = context;
    bool is_passing = response->status >= HTTP_STATUS_INTERNAL_SERVER_ERROR &&
                      response->status != HTTP_STATUS_NOT_IMPLEMENTED;
    if (survey->step == RENDER) {
        survey->facts.renders = may_give_tokens(response);
    } else if (survey->step == TOKENIZE) {
        survey->facts.tokenizes = may_give_tokens(response);
    } else if (response->failure && survey->step != METRICS) {
        give_up(survey, response->failure);
        return;
    } else if (is_passing && (survey->step == MODELS || survey->earlier)) {
        give_up(survey, http_status_str((enum http_status)response->status));
        return;
    } else if (response->status == HTTP_STATUS_OK) {
        learn(survey, response->body);
    }
    survey->unauthorized |= response->status == HTTP_STATUS_UNAUTHORIZED ||
                            (response->status == HTTP_STATUS_FORBIDDEN && survey->step == MODELS);
    survey->step++;
    ask_next(survey);
}

static bool is_worth_asking(const kvr_survey *survey) {
    const kvr_facts *facts = &survey->facts;
    switch (survey->step) {
    case SOURCES:
        return facts->kind != KVR_ENGINE_SGLANG;
    case SERVER_INFO:
        return facts->kind != KVR_ENGINE_VLLM && facts->ranks.count == 0;
    case METRICS:
        return facts->ranks.count == 0 && !survey->earlier;
    case RENDER:
    case TOKENIZE:
        return !survey->earlier;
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
        kvr_error_set(&survey->problem, "out of memory");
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
        survey->step++;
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
                                       .path = kvr_text_of(paths[survey->step]),
                                       .headers = kvr_buf_text(&survey->headers),
                                       .body = kvr_buf_text(&survey->body),
                                       .timeout_s = is_trial ? TOKENIZER_S : QUESTION_S,
                                       .max_body_bytes = MAX_REPLY_BYTES,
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
    survey->unauthorized = false;
    survey->problem.message[0] = '\0';
    ask_next(survey);
}

void kvr_survey_free(kvr_survey *survey) {
    kvr_facts_free(&survey->facts);
    kvr_buf_free(&survey->headers);
    kvr_buf_free(&survey->body);
}
