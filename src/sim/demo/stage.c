#include "sim/demo/stage.h"

#include <ftw.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/base/timer.h"

static const double PATIENCE_S = 20;

bool kvr_stage_expect(kvr_stage *stage, bool holds, const char *claim) {
    if (!holds && kvr_stage_running(stage)) {
        stage->failed = true;
        kvr_error_set(&stage->error, "it should be that %s", claim);
    }
    return kvr_stage_running(stage);
}

static bool step(kvr_stage *stage) {
    return kvr_stage_expect(stage, !stage->router.ended, "the router keeps running") &&
           event_base_loop(stage->base, EVLOOP_ONCE) == 0;
}

static void on_time(evutil_socket_t fd, short what, void *due) {
    (void)fd, (void)what;
    *(bool *)due = true;
}

void kvr_stage_wait(kvr_stage *stage, double seconds) {
    bool due = false;
    struct event *timer = kvr_stage_running(stage) ? evtimer_new(stage->base, on_time, &due) : NULL;
    if (kvr_stage_expect(stage, timer != NULL, "there is memory for a timer") && timer) {
        kvr_timer_set(timer, seconds);
        while (!due && step(stage)) {
        }
        event_free(timer);
    }
}

bool kvr_stage_retry(kvr_stage *stage, double began_s, const char *claim) {
    kvr_stage_wait(stage, 0.01);
    return kvr_stage_expect(stage, kvr_now_s() < began_s + PATIENCE_S, claim);
}

static void on_response(void *context, const kvr_http_response *response) {
    kvr_stage *stage = context;
    kvr_stage_reply *reply = &stage->reply;
    reply->done = true;
    if (response->result != KVR_FETCH_OK) {
        kvr_buf_puts(&reply->body, response->failure ? response->failure : "");
        return;
    }
    reply->status = response->status;
    kvr_buf_add(&reply->body, response->body.data, response->body.size);
    for (int i = 0; i < KVR_STAGE_ENGINES; i++) {
        kvr_text worker = kvr_http_header(response->headers, "x-kvroute-worker");
        reply->engine = kvr_text_is(worker, stage->engines[i].url) ? i : reply->engine;
    }
    kvr_text source = kvr_http_header(response->headers, "x-kvroute-tokens");
    snprintf(reply->source, sizeof reply->source, "%.*s", KVR_TEXT_ARG(source));
    uint64_t tokens = 0;
    if (kvr_text_to_u64(kvr_http_header(response->headers, "x-kvroute-cached-tokens"), &tokens)) {
        reply->predicted_tokens = (double)tokens;
    }
}

kvr_http_fetch *kvr_stage_send(const kvr_stage_port *port, const char *path, kvr_text body,
                               kvr_http_callback callback, void *context) {
    kvr_http_fetch_options options = {.method = body.data ? "POST" : "GET",
                                      .path = kvr_text_of(path),
                                      .headers = kvr_text_of("Content-Type: application/json\r\n"),
                                      .body = body,
                                      .timeout_s = PATIENCE_S,
                                      .callback = callback,
                                      .context = context};
    return kvr_http_fetch_start(port->client, &options);
}

bool kvr_stage_call(kvr_stage *stage, const kvr_stage_port *port, const char *path, kvr_text body) {
    kvr_stage_reply *reply = &stage->reply;
    *reply = (kvr_stage_reply){.body = reply->body, .engine = -1, .predicted_tokens = NAN};
    kvr_buf_clear(&reply->body);
    if (!kvr_stage_running(stage)) {
        return false;
    }
    double began_s = kvr_now_s();
    kvr_http_fetch *fetch = kvr_stage_send(port, path, body, on_response, stage);
    while (fetch && !reply->done && step(stage)) {
    }
    if (!reply->done) {
        kvr_http_fetch_cancel(fetch);
    }
    reply->elapsed_s = kvr_now_s() - began_s;
    return reply->status == 200;
}

/* By renaming, so that the router never sees half a file, however long this process is stalled. */
void kvr_stage_write_policy(kvr_stage *stage, const char *source) {
    kvr_buf draft = {0}, path = {0};
    kvr_buf_printf(&draft, "%s/.draft", stage->policies);
    kvr_buf_printf(&path, "%s/score.lua", stage->policies);
    FILE *file = kvr_stage_running(stage) ? fopen(kvr_buf_string(&draft), "we") : NULL;
    bool written = file && fputs(source, file) >= 0;
    written &= !file || fclose(file) == 0;
    kvr_stage_expect(stage, written && rename(kvr_buf_string(&draft), kvr_buf_string(&path)) == 0,
                     "score.lua can be written");
    kvr_buf_free(&draft);
    kvr_buf_free(&path);
}

static void on_signal(evutil_socket_t number, short what, void *context) {
    (void)number, (void)what;
    ((kvr_stage *)context)->interrupted = true;
}

static bool open_loop(kvr_stage *stage) {
    static const int numbers[KVR_COUNT(stage->signals)] = {SIGINT, SIGTERM, SIGHUP};
    stage->base = event_base_new();
    stage->sockets = stage->base ? kvr_sockets_new(stage->base) : NULL;
    bool ready = stage->sockets != NULL;
    for (size_t i = 0; ready && i < KVR_COUNT(numbers); i++) {
        stage->signals[i] = evsignal_new(stage->base, numbers[i], on_signal, stage);
        ready = stage->signals[i] && event_add(stage->signals[i], NULL) == 0;
    }
    return kvr_stage_expect(stage, ready, "an event loop can be made");
}

static bool make_policy_directory(kvr_stage *stage) {
    const char *scratch = getenv("TMPDIR");
    kvr_buf path = {0};
    kvr_buf_printf(&path, "%s/kvroute-demo-XXXXXX", scratch && *scratch ? scratch : "/tmp");
    if (*kvr_buf_string(&path) && mkdtemp(path.data)) {
        stage->policies = path.data;
        return true;
    }
    kvr_buf_free(&path);
    return kvr_stage_expect(stage, false, "a directory can be made in $TMPDIR, or else in /tmp");
}

static bool start_engine(kvr_stage *stage, kvr_stage_engine *engine) {
    engine->settings = kvr_mock_engine_defaults();
    engine->settings.model = KVR_STAGE_MODEL;
    engine->settings.tokenize = engine->settings.render = false;
    engine->settings.blocks = 1024;
    engine->settings.host_blocks = 4096;
    engine->settings.prefill_us_per_token = 200;
    engine->settings.token_ms = 1;
    engine->mock =
        kvr_mock_engine_new(stage->base, stage->sockets, &engine->settings, &stage->error);
    stage->failed = !engine->mock;
    if (engine->mock) {
        engine->rank = kvr_mock_engine_rank_at(engine->mock, 0);
        snprintf(engine->url, sizeof engine->url, "http://127.0.0.1:%u",
                 kvr_mock_engine_address(engine->mock)->port);
    }
    return !stage->failed;
}

static bool start_router(kvr_stage *stage) {
    enum { FIXED_WORDS = 8 };
    char specs[KVR_STAGE_ENGINES][64];
    const char *argv[FIXED_WORDS + 2 * KVR_STAGE_ENGINES + 1] = {
        "kvroute", "serve",       "--listen",   "127.0.0.1:0",
        "--proxy", "127.0.0.1:0", "--policies", stage->policies};
    for (int i = 0; i < KVR_STAGE_ENGINES; i++) {
        snprintf(specs[i], sizeof specs[i], "%s,instance_id=%d", stage->engines[i].url, i + 1);
        argv[FIXED_WORDS + 2 * i] = "--worker";
        argv[FIXED_WORDS + 2 * i + 1] = specs[i];
    }
    stage->failed = kvr_served_start(&stage->router, stage->base, argv, &stage->error) != KVR_OK;
    return !stage->failed;
}

/* `words` come before the port's URL in the router's log. */
static void connect_to(kvr_stage *stage, kvr_stage_port *port, const char *words) {
    kvr_text line;
    for (double began_s = kvr_now_s(); !(line = kvr_served_find(&stage->router, words)).data;) {
        if (!kvr_stage_retry(stage, began_s, "the router says where it listens")) {
            return;
        }
    }
    const char *start = line.data + strlen(words);
    snprintf(port->url, sizeof port->url, "%.*s", (int)strcspn(start, " ,;\n"), start);
    kvr_url url;
    if (kvr_url_parse(kvr_text_of(port->url), &url, NULL) == KVR_OK) {
        port->client = kvr_http_client_new(stage->base, &url);
    }
    kvr_stage_expect(stage, port->client != NULL, "the router gives its ports as URLs");
}

static bool is_followed(const kvr_stage_engine *engine) {
    kvr_publisher_status status;
    kvr_publisher_get_status(engine->rank->publisher, &status);
    return status.subscribers > 0;
}

void kvr_stage_open(kvr_stage *stage) {
    bool ready = open_loop(stage) && make_policy_directory(stage);
    for (int i = 0; ready && i < KVR_STAGE_ENGINES; i++) {
        ready = start_engine(stage, &stage->engines[i]);
    }
    if (!ready || !start_router(stage)) {
        return;
    }
    connect_to(stage, &stage->control, "control port at ");
    connect_to(stage, &stage->proxy, "proxy at ");
    double began_s = kvr_now_s();
    for (int i = 0; i < KVR_STAGE_ENGINES; i++) {
        while (!is_followed(&stage->engines[i]) &&
               kvr_stage_retry(stage, began_s, "the router finds every engine's events")) {
        }
    }
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place) {
    (void)info, (void)type, (void)place;
    return remove(path);
}

void kvr_stage_close(kvr_stage *stage) {
    kvr_http_client_free(stage->control.client);
    kvr_http_client_free(stage->proxy.client);
    stage->interrupted = false;
    kvr_stage_expect(stage, kvr_served_stop(&stage->router), "the router exits cleanly");
    if (stage->failed && stage->router.pid > 0) {
        fprintf(stderr, "The router's log:\n%s\nIts last reply: %.2000s\n",
                kvr_buf_string(&stage->router.log), kvr_buf_string(&stage->reply.body));
    }
    for (int i = 0; i < KVR_STAGE_ENGINES; i++) {
        kvr_mock_engine_free(stage->engines[i].mock);
    }
    kvr_sockets_free(stage->sockets);
    for (size_t i = 0; i < KVR_COUNT(stage->signals); i++) {
        kvr_event_free(stage->signals[i]);
    }
    if (stage->base) {
        event_base_free(stage->base);
    }
    if (stage->policies) {
        nftw(stage->policies, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    }
    free(stage->policies);
    kvr_buf_free(&stage->router.log);
    kvr_buf_free(&stage->reply.body);
}
