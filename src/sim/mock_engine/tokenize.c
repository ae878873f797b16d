/* /tokenize and the /render routes, which answer after the tokenizer's delay. */
#include <stdlib.h>

#include "core/base/timer.h"
#include "io/json/writer.h"
#include "sim/mock_engine/state.h"

typedef struct {
    kvr_mock_call call;
    struct event *timer;
} late_reply;

static void forget(void *context) {
    late_reply *late = context;
    event_free(late->timer);
    kvr_buf_free(&late->call.out);
    free(late);
}

static void send_late(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    late_reply *late = context;
    kvr_mock_call_reply(&late->call, 200);
    forget(late);
}

static void reply_after_delay(kvr_mock_call *call) {
    kvr_mock_engine *engine = call->engine;
    late_reply *late = calloc(1, sizeof *late);
    struct event *timer = late ? evtimer_new(engine->base, send_late, late) : NULL;
    if (!timer) {
        free(late);
        kvr_mock_call_refuse(call, 500, "Out of memory.");
        return;
    }
    engine->stats.tokenizations++;
    *late = (late_reply){*call, timer};
    call->out = (kvr_buf){0};
    kvr_timer_set(timer, engine->settings->tokenize_ms / 1e3);
    kvr_http_watch(call->http, (kvr_http_watcher){.on_gone = forget, .context = late});
}

void kvr_mock_engine_tokenize(kvr_mock_call *call) {
    kvr_mock_request input;
    if (kvr_mock_call_read(call, &input)) {
        kvr_buf_printf(&call->out,
                       "{\"count\":%zu,\"max_model_len\":%u,\"tokens\":", input.tokens.count,
                       call->engine->settings->max_model_len);
        kvr_json_put_tokens(&call->out, input.tokens.items, input.tokens.count);
        kvr_buf_puts(&call->out, ",\"token_strs\":null}");
        kvr_mock_request_free(&input);
        reply_after_delay(call);
    }
}

void kvr_mock_engine_render(kvr_mock_call *call) {
    kvr_mock_request input;
    if (!call->engine->settings->render) {
        kvr_mock_call_refuse(call, 403,
                             "Scale-out endpoints are disabled; see --enable-scale-out.");
    } else if (kvr_mock_call_read(call, &input)) {
        bool listed = input.kind == KVR_MOCK_COMPLETION;
        kvr_buf_printf(&call->out,
                       "%s{\"request_id\":\"render\",\"token_ids\":", listed ? "[" : "");
        kvr_json_put_tokens(&call->out, input.tokens.items, input.tokens.count);
        kvr_json_put_text(kvr_json_key(&call->out, "model"), kvr_buf_text(&input.model));
        kvr_buf_printf(&call->out, ",\"features\":null}%s", listed ? "]" : "");
        kvr_mock_request_free(&input);
        reply_after_delay(call);
    }
}
