#include "sim/demo/demo.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/assets.h"
#include "core/base/clock.h"
#include "core/base/cut.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "io/json/writer.h"
#include "sim/demo/chats.h"
#include "sim/demo/crowd.h"
#include "sim/demo/screen.h"
#include "sim/mock_engine/request.h"

/* The contract is on the host of one engine and on the GPU of another. The third claims it on a
 * medium that kvroute does not know. */
enum { ON_HOST, ON_GPU, ON_FS };
static const kvr_chat CONTRACT = {.document = 3, .turn = 1};

typedef struct {
    kvr_stage stage;
    kvr_buf body;
    kvr_mock_request contract;
    int scene;
} tour;

/* A candidate of /route. */
typedef struct {
    double gpu_tokens;
    double cpu_tokens;
    double cached_tokens;
    double credit_tokens;
    double active_requests;
} candidate_view;

typedef struct {
    int chosen;
    int count; /* of the candidates */
    candidate_view engines[KVR_STAGE_ENGINES];
} explanation;

/* The number at a path of member names, which ends with NULL. NaN if there is none. */
static double number_at(kvr_text document, const char *const *path) {
    kvr_json json;
    kvr_json_start(&json, document);
    for (; *path; path++) {
        if (!kvr_json_object(&json) || !kvr_json_find(&json, *path)) {
            return NAN;
        }
    }
    return kvr_json_peek(&json) == KVR_JSON_NUMBER ? kvr_json_double(&json) : NAN;
}

#define NUMBER(document, ...) number_at(document, (const char *const[]){__VA_ARGS__, NULL})

/* The position of the engine that a JSON object's instance_id names, or -1. */
static int engine_of(kvr_text object) {
    double id = NUMBER(object, "instance_id");
    return id >= 1 && id <= KVR_STAGE_ENGINES ? (int)id - 1 : -1;
}

/* Asks the router where a prompt would go, and why. */
static explanation explain(tour *self, const kvr_tokens *tokens) {
    kvr_stage *stage = &self->stage;
    kvr_buf_clear(&self->body);
    kvr_buf_puts(&self->body, "{\"model_name\":\"" KVR_STAGE_MODEL "\",\"explain\":true");
    kvr_json_put_tokens(kvr_json_key(&self->body, "token_ids"), tokens->items, tokens->count);
    kvr_json_close(&self->body, '}');
    kvr_stage_expect(stage,
                     kvr_stage_call(stage, &stage->control, "/route", kvr_buf_text(&self->body)),
                     "/route answers");

    kvr_text reply = kvr_buf_text(&stage->reply.body);
    explanation result = {.chosen = engine_of(reply)};
    kvr_json json;
    kvr_json_start(&json, reply);
    bool listed = kvr_json_object(&json) && kvr_json_find(&json, "candidates");
    for (listed = listed && kvr_json_array(&json); listed && kvr_json_element(&json);) {
        kvr_text candidate = kvr_json_skip(&json);
        int engine = engine_of(candidate);
        if (engine >= 0) {
            result.count++;
            result.engines[engine] = (candidate_view){
                NUMBER(candidate, "gpu_tokens"), NUMBER(candidate, "cpu_tokens"),
                NUMBER(candidate, "cached_tokens"), NUMBER(candidate, "credit_tokens"),
                NUMBER(candidate, "active_requests")};
        }
    }
    return result;
}

static bool is_true(tour *self, const explanation *view, const kvr_mock_request *request) {
    kvr_prompt prompt = kvr_mock_request_prompt(request, KVR_STAGE_MODEL);
    for (int i = 0; i < KVR_STAGE_ENGINES; i++) {
        kvr_cache_hit truth = kvr_cache_peek(self->stage.engines[i].rank->cache, &prompt);
        if (view->engines[i].gpu_tokens != truth.gpu_tokens ||
            view->engines[i].cached_tokens != truth.tokens ||
            view->engines[i].active_requests != 0) {
            return false;
        }
    }
    return view->count == KVR_STAGE_ENGINES;
}

/* Waits until the router has every event, and has closed the books on the last request. Returns its
 * view of this one. */
static explanation settle(tour *self, const kvr_mock_request *request) {
    explanation view = explain(self, &request->tokens);
    for (double began_s = kvr_now_s();
         !is_true(self, &view, request) &&
         kvr_stage_retry(&self->stage, began_s, "the index agrees with the engines' caches");) {
        view = explain(self, &request->tokens);
    }
    return view;
}

static bool read_chat(tour *self, kvr_mock_request *request, kvr_chat chat) {
    kvr_chat_write(&self->body, KVR_STAGE_MODEL, chat);
    return kvr_stage_expect(
        &self->stage,
        kvr_mock_request_read(request, KVR_MOCK_CHAT, kvr_buf_text(&self->body), NULL) == KVR_OK,
        "the demo's own chats can be read");
}

/* Sends a chat through the proxy and shows how it went. Returns the engine that served it. */
static int show_chat(tour *self, const char *name, kvr_chat chat) {
    kvr_stage *stage = &self->stage;
    const kvr_stage_reply *reply = &stage->reply;
    kvr_mock_request request = {0};
    if (read_chat(self, &request, chat)) {
        settle(self, &request);
    }
    kvr_mock_request_free(&request);
    kvr_chat_write(&self->body, KVR_STAGE_MODEL, chat);
    bool served = kvr_stage_call(stage, &stage->proxy, KVR_CHAT_PATH, kvr_buf_text(&self->body));
    kvr_stage_expect(stage, served && reply->engine >= 0, "the proxy serves a chat");

    kvr_text body = kvr_buf_text(&reply->body);
    double total = NUMBER(body, "usage", "prompt_tokens");
    double cached = NUMBER(body, "usage", "prompt_tokens_details", "cached_tokens");
    kvr_screen_line(stage, "   %-5s turn %u → " KVR_BOLD "engine %d  %s %9.0f %9.0f %5.0f ms", name,
                    chat.turn, reply->engine + 1, kvr_screen_bar(cached / total, 0).text,
                    reply->predicted_tokens, cached, reply->elapsed_s * 1e3);
    double beyond = cached - reply->predicted_tokens; /* a block that the last reply completed */
    kvr_stage_expect(stage,
                     beyond >= 0 && beyond <= stage->engines[0].settings.block_size &&
                         (reply->predicted_tokens > 0) == (chat.turn > 1),
                     "a later turn hits the cache, by as much as the router predicted");
    kvr_stage_expect(stage,
                     chat.turn == 1 || kvr_text_starts(kvr_text_of(reply->source), "learned"),
                     "a later turn is matched by what the router learned");
    return reply->engine;
}

static void show_affinity(tour *self) {
    static const char *const names[] = {"law", "code", "sales"};
    kvr_stage *stage = &self->stage;
    kvr_screen_heading(stage, ++self->scene, "Requests go to the engine that holds their prefix");
    kvr_screen_line(stage, "   Three chats, each about a long document, go through the proxy.\n");
    kvr_screen_line(stage, KVR_DIM "%28s%-20s predicted  reported     took", "", "prompt cached");
    int first_engines[KVR_COUNT(names)];
    bool returned = true;
    for (uint32_t i = 0; i < KVR_COUNT(names); i++) {
        first_engines[i] = show_chat(self, names[i], (kvr_chat){.document = i, .turn = 1});
    }
    for (uint32_t i = KVR_COUNT(names); i-- > 0;) {
        returned &=
            first_engines[i] == show_chat(self, names[i], (kvr_chat){.document = i, .turn = 2});
    }
    kvr_screen_line(stage, KVR_DIM
                    "\n   A prediction covers earlier prompts. The last reply may add a block.\n");
    kvr_screen_verify(stage, returned,
                      "each chat came back to its cache, and every prediction held");
}

static void show_learning(tour *self) {
    kvr_stage *stage = &self->stage;
    kvr_screen_heading(stage, ++self->scene, "No tokenizer was needed");
    kvr_screen_line(stage,
                    "   These engines have no /tokenize route. kvroute tags each request, and the");
    kvr_screen_line(stage, "   events that echo the tag tell it where that text is cached.\n");
    show_chat(self, "law", (kvr_chat){.document = 0, .turn = 3});
    kvr_screen_line(stage, KVR_YELLOW "\n   x-kvroute-tokens: %s\n", stage->reply.source);
    uint64_t tokenizations = 0;
    for (int i = 0; i < KVR_STAGE_ENGINES; i++) {
        tokenizations += kvr_mock_engine_get_stats(stage->engines[i].mock)->tokenizations;
    }
    kvr_screen_verify(stage, tokenizations == 0,
                      "the turn found its cache, and waited for no tokenizer");
}

static void show_candidates(tour *self, const explanation *view) {
    double total = (double)self->contract.tokens.count;
    kvr_screen_line(&self->stage, KVR_DIM "\n%33s %6s %6s %6s", "", "GPU", "host", "worth");
    for (int i = 0; i < KVR_STAGE_ENGINES; i++) {
        const candidate_view *it = &view->engines[i];
        kvr_screen_line(&self->stage, "   engine %d  %s %6.0f %6.0f %6.0f" KVR_BOLD "%s", i + 1,
                        kvr_screen_bar(it->gpu_tokens / total, it->cpu_tokens / total).text,
                        it->gpu_tokens, it->cpu_tokens, it->credit_tokens,
                        i == view->chosen ? "  ← chosen" : "");
    }
    kvr_screen_line(&self->stage, KVR_PLAIN);
}

static void cache_on(tour *self, int engine, kvr_prompt prompt) {
    kvr_mock_engine_rank_store(self->stage.engines[engine].rank, &prompt, (kvr_text){0});
    kvr_mock_engine_rank_end_step(self->stage.engines[engine].rank);
}

static void crowd_gpu(tour *self, int engine) {
    const kvr_mock_engine_settings *settings = &self->stage.engines[engine].settings;
    uint32_t count = settings->blocks * settings->block_size;
    uint32_t *zeros = calloc(count, sizeof *zeros);
    if (kvr_stage_expect(&self->stage, zeros != NULL, "there is memory for a long prompt")) {
        cache_on(self, engine, (kvr_prompt){.tokens = zeros, .token_count = count});
    }
    free(zeros);
}

static void show_tiers(tour *self) {
    kvr_stage *stage = &self->stage;
    kvr_screen_heading(stage, ++self->scene, "A host hit is worth less than a GPU hit");
    kvr_screen_line(stage,
                    "   Engines 1 and 2 have read the same contract. Other work then pushes");
    kvr_screen_line(stage, "   it out of engine 1's GPU, into host memory.");
    kvr_prompt prompt = kvr_mock_request_prompt(&self->contract, KVR_STAGE_MODEL);
    cache_on(self, ON_HOST, prompt);
    cache_on(self, ON_GPU, prompt);
    crowd_gpu(self, ON_HOST);

    explanation view = settle(self, &self->contract);
    show_candidates(self, &view);
    const candidate_view *host = &view.engines[ON_HOST], *gpu = &view.engines[ON_GPU];
    kvr_screen_verify(stage,
                      view.chosen == ON_GPU && host->cpu_tokens == gpu->gpu_tokens &&
                          host->credit_tokens > 0 && host->credit_tokens < gpu->credit_tokens,
                      "the same tokens count for more on the GPU, as weight.lua says");
}

/* Waits until /metrics has `series` above zero, and returns its value. */
static double await_metric(kvr_stage *stage, const char *series) {
    for (double began_s = kvr_now_s();;) {
        kvr_stage_call(stage, &stage->control, "/metrics", (kvr_text){0});
        const char *line = strstr(kvr_buf_string(&stage->reply.body), series);
        double value = line ? strtod(line + strlen(series), NULL) : 0;
        if (value > 0 || !kvr_stage_retry(stage, began_s, "/metrics counts what was just done")) {
            return value;
        }
    }
}

static void show_unknown_medium(tour *self) {
    static const char series[] = "kvroute_events_filtered_total{reason=\"unknown_medium\"}";
    kvr_stage *stage = &self->stage;
    kvr_mock_engine_rank *rank = stage->engines[ON_FS].rank;
    kvr_screen_heading(stage, ++self->scene, "An unknown medium is refused");
    kvr_screen_line(stage,
                    "   Engine 3 announces the contract on a medium called FS. That could be");
    kvr_screen_line(stage, "   anything, and kvroute credits only what an engine can serve.\n");
    uint32_t size = rank->settings->block_size;
    kvr_event event = {.type = KVR_EVENT_STORED,
                       .medium = kvr_text_of("FS"),
                       .hashes = (uint64_t[]){1, 2},
                       .hash_count = 2,
                       .tokens = self->contract.tokens.items,
                       .token_count = 2 * size,
                       .block_size = size};
    kvr_mock_engine_rank_announce(rank, (kvr_batch){.events = &event, .event_count = 1});
    kvr_mock_engine_rank_end_step(rank);

    kvr_screen_line(stage, KVR_YELLOW "   %s %.0f\n", series, await_metric(stage, series));
    kvr_screen_verify(stage,
                      explain(self, &self->contract.tokens).engines[ON_FS].cached_tokens == 0,
                      "the FS event was counted, and earned engine 3 no credit");
}

/* Shows a score.lua whose last line returns `field`, and saves it. Returns when that was. */
static double save_policy(kvr_stage *stage, const char *field) {
    kvr_buf source = {0};
    kvr_buf_printf(&source,
                   "return { score = function(worker)\n"
                   "  if worker.instance_id == 2 then return nil end\n"
                   "  return worker.%s\n"
                   "end }\n",
                   field);
    for (kvr_text rest = kvr_buf_text(&source); rest.size > 0;) {
        kvr_text line = kvr_text_cut(&rest, '\n');
        kvr_screen_line(stage, KVR_CYAN "     %.*s", (int)line.size, line.data);
    }
    kvr_stage_write_policy(stage, kvr_buf_string(&source));
    kvr_buf_free(&source);
    return kvr_now_s();
}

static void show_policy_edit(tour *self) {
    kvr_stage *stage = &self->stage;
    kvr_screen_heading(stage, ++self->scene, "Policies are Lua, edited while the router runs");
    kvr_screen_line(stage, "   This score.lua takes engine 2 out of the running:\n");
    double saved_s = save_policy(stage, "credit_tokens");
    explanation view;
    do {
        view = explain(self, &self->contract.tokens);
    } while (view.chosen == ON_GPU && kvr_stage_retry(stage, saved_s, "the router loads the edit"));
    kvr_screen_line(stage, "\n   %.0f ms after it was saved:", (kvr_now_s() - saved_s) * 1e3);
    show_candidates(self, &view);
    kvr_screen_verify(stage, view.chosen == ON_HOST && is_true(self, &view, &self->contract),
                      "the next choice followed the edit, and the index lost nothing");
}

/* Appends why the router refused the latest edit. False if it has not. */
static bool read_refusal(kvr_stage *stage, kvr_buf *out) {
    kvr_stage_call(stage, &stage->control, "/policy", (kvr_text){0});
    kvr_json json;
    kvr_json_start(&json, kvr_buf_text(&stage->reply.body));
    return kvr_json_object(&json) && kvr_json_find(&json, "reload_error") &&
           kvr_json_append_text(&json, out);
}

static void show_policy_error(tour *self) {
    kvr_stage *stage = &self->stage;
    kvr_screen_heading(stage, ++self->scene, "An error in a policy costs nothing");
    kvr_screen_line(stage, "   The next edit has a typo:\n");
    double saved_s = save_policy(stage, "credit_toks");
    kvr_buf refusal = {0};
    while (!read_refusal(stage, &refusal) &&
           kvr_stage_retry(stage, saved_s, "the router refuses a broken edit")) {
    }
    const char *place = strstr(kvr_buf_string(&refusal), "score.lua:3:");
    kvr_screen_line(stage, KVR_YELLOW "\n   %s\n", place ? place : kvr_buf_string(&refusal));
    kvr_screen_verify(stage, place && explain(self, &self->contract.tokens).chosen == ON_HOST,
                      "the edit was refused with its line, and the policy before it runs on");
    kvr_buf_free(&refusal);
}

static void introduce(kvr_stage *stage) {
    kvr_screen_line(stage,
                    KVR_BOLD "kvroute %s" KVR_PLAIN ": the real router, in front of three "
                             "simulated vLLM engines.\n",
                    kvr_version());
    kvr_screen_line(stage, KVR_DIM "   $ kvroute serve --proxy %s \\",
                    stage->proxy.url + strlen("http://"));
    for (int i = 0; i < KVR_STAGE_ENGINES; i++) {
        kvr_screen_line(stage, KVR_DIM "       --worker %s%s", stage->engines[i].url,
                        i + 1 < KVR_STAGE_ENGINES ? " \\" : "");
    }
}

static void invite(kvr_stage *stage) {
    kvr_stage_write_policy(stage, kvr_asset_find("policies/score.lua").data);
    kvr_screen_line(stage, "\n" KVR_BOLD "It is yours now." KVR_PLAIN
                           " Send this twice, and watch x-kvroute-cached-tokens:\n");
    kvr_screen_line(stage,
                    KVR_CYAN "curl -i %s/v1/completions -H 'Content-Type: application/json' -d "
                             "'{\"model\": \"" KVR_STAGE_MODEL
                             "\", \"prompt\": \"Once upon a time, "
                             "in a rack far away, there lived three engines, and each of them knew "
                             "a different story by heart.\"}'\n",
                    stage->proxy.url);
    kvr_screen_line(stage, "   Status page     " KVR_CYAN "%s/", stage->control.url);
    kvr_screen_line(stage, "   Policy to edit  " KVR_CYAN "%s/score.lua", stage->policies);
    kvr_screen_line(stage, "\nSimulated users keep chatting, and the router's log follows. Ctrl-C "
                           "stops it.");
}

kvr_status kvr_demo_run(bool keep, kvr_error *error) {
    static void (*const scenes[])(tour *) = {show_affinity,    show_learning,
                                             show_tiers,       show_unknown_medium,
                                             show_policy_edit, show_policy_error};
    tour self = {0};
    kvr_stage *stage = &self.stage;
    kvr_stage_open(stage);
    read_chat(&self, &self.contract, CONTRACT);
    introduce(stage);
    for (size_t i = 0; i < KVR_COUNT(scenes) && kvr_stage_running(stage); i++) {
        scenes[i](&self);
    }
    bool cut_short = stage->interrupted;
    if (keep) {
        invite(stage);
        stage->router.echo = kvr_stage_running(stage);
        kvr_crowd_run(stage);
    } else {
        kvr_screen_line(stage, "\nWith --keep it stays up: a curl to try, a status page, and a "
                               "policy to edit.");
    }
    kvr_stage_close(stage);
    kvr_mock_request_free(&self.contract);
    kvr_buf_free(&self.body);
    if (stage->failed || cut_short) {
        return kvr_fail(error, KVR_EIO, "%s", stage->failed ? stage->error.message : "interrupted");
    }
    return KVR_OK;
}
