#include "core/base/text.h"
#include "io/json/writer.h"
#include "sim/mock_engine/state.h"

void kvr_visit_reply(kvr_visit *visit, int status) {
    kvr_http_respond(visit->call, &(kvr_http_reply){.status = visit->out.failed ? 500 : status,
                                                    .content_type = "application/json",
                                                    .body = kvr_buf_text(&visit->out)});
}

static const char *error_type(int status) {
    switch (status) {
    case 400:
        return "BadRequestError";
    case 401:
        return "AuthenticationError";
    case 403:
        return "PermissionDeniedError";
    case 404:
        return "NotFoundError";
    default:
        return "InternalServerError";
    }
}

void kvr_visit_refuse(kvr_visit *visit, int status, const char *format, ...) {
    kvr_buf message = {0}, *out = &visit->out;
    va_list args;
    va_start(args, format);
    kvr_buf_vprintf(&message, format, args);
    va_end(args);

    bool anthropic = visit->kind == KVR_ASK_MESSAGE;
    kvr_buf_clear(out);
    kvr_buf_printf(out, "{%s\"error\":{\"type\":\"%s\"", anthropic ? "\"type\":\"error\"," : "",
                   error_type(status));
    kvr_json_put_text(kvr_json_key(out, "message"), kvr_buf_text(&message));
    if (!anthropic) {
        kvr_buf_printf(out, ",\"param\":null,\"code\":%d", status);
    }
    kvr_buf_puts(out, "}}");
    kvr_buf_free(&message);
    kvr_visit_reply(visit, status);
}

static bool serves(const kvr_standin_settings *settings, kvr_text model) {
    for (size_t i = 0; i < KVR_STANDIN_MAX_ADAPTERS; i++) {
        if (settings->adapters[i] && kvr_text_is(model, settings->adapters[i])) {
            return true;
        }
    }
    return kvr_text_is(model, settings->model);
}

bool kvr_visit_read(kvr_visit *visit, kvr_ask *ask) {
    const kvr_standin_settings *settings = visit->engine->settings;
    kvr_error error;
    kvr_status status = kvr_ask_read(ask, visit->kind, visit->request->body, &error);
    if (ask->model.size == 0) {
        kvr_buf_puts(&ask->model, settings->model);
    }
    if (status != KVR_OK) {
        kvr_visit_refuse(visit, status == KVR_ENOMEM ? 500 : 400, "%s", error.message);
    } else if (!serves(settings, kvr_buf_text(&ask->model))) {
        kvr_visit_refuse(visit, 404, "The model `%s` does not exist.", kvr_buf_string(&ask->model));
    } else if (ask->kind != KVR_ASK_TOKENIZE &&
               ask->tokens.count + ask->max_tokens > settings->max_model_len) {
        kvr_visit_refuse(visit, 400, "This model's maximum context length is %u tokens.",
                         settings->max_model_len);
    } else if (ask->kind != KVR_ASK_TOKENIZE && (ask->tokens.count == 0 || ask->max_tokens == 0)) {
        kvr_visit_refuse(visit, 400, "The prompt and the output each need a token at least.");
    } else {
        return true;
    }
    kvr_ask_free(ask);
    return false;
}
