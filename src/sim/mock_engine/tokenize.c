/* /tokenize and the /render routes, which answer after the tokenizer's delay. */
#include <stdlib.h>

#include "core/base/timer.h"
#include "io/json/writer.h"
#include "sim/mock_engine/state.h"

typedef struct {
    kvr_visit visit;
    struct event *timer;
} late_reply;

static void forget(void *context) {
    late_reply *late = context;
    event_free(late->timer);
    kvr_buf_free(&late->visit.out);
    free(late);
}

static void send_late(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    late_reply *late = context;
    kvr_visit_reply(&late->visit, 200);
    forget(late);
}

static void reply_after_delay(kvr_visit *visit) {
    kvr_standin *engine = visit->engine;
    late_reply *late = calloc(1, sizeof *late);
    struct event *timer = late ? evtimer_new(engine->base, send_late, late) : NULL;
    if (!timer) {
        free(late);
        kvr_visit_refuse(visit, 500, "Out of memory.");
        return;
    }
    engine->stats.tokenizations++;
    *late = (late_reply){*visit, timer};
    visit->out = (kvr_buf){0};
    kvr_timer_set(timer, engine->settings->tokenize_ms / 1e3);
    kvr_http_watch(visit->call, (kvr_http_watcher){.on_gone = forget, .context = late});
}

void kvr_standin_tokenize(kvr_visit *visit) {
    kvr_ask ask;
    if (kvr_visit_read(visit, &ask)) {
        kvr_buf_printf(&visit->out,
                       "{\"count\":%zu,\"max_model_len\":%u,\"tokens\":", ask.tokens.count,
                       visit->engine->settings->max_model_len);
        kvr_json_put_tokens(&visit->out, ask.tokens.items, ask.tokens.count);
        kvr_buf_puts(&visit->out, ",\"token_strs\":null}");
        kvr_ask_free(&ask);
        reply_after_delay(visit);
    }
}

void kvr_standin_render(kvr_visit *visit) {
    kvr_ask ask;
    if (!visit->engine->settings->render) {
        kvr_visit_refuse(visit, 403, "Scale-out endpoints are disabled; see --enable-scale-out.");
    } else if (kvr_visit_read(visit, &ask)) {
        bool listed = ask.kind == KVR_ASK_COMPLETION;
        kvr_buf_printf(&visit->out,
                       "%s{\"request_id\":\"render\",\"token_ids\":", listed ? "[" : "");
        kvr_json_put_tokens(&visit->out, ask.tokens.items, ask.tokens.count);
        kvr_json_put_text(kvr_json_key(&visit->out, "model"), kvr_buf_text(&ask.model));
        kvr_buf_printf(&visit->out, ",\"features\":null}%s", listed ? "]" : "");
        kvr_ask_free(&ask);
        reply_after_delay(visit);
    }
}
