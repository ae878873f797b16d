#include "core/base/text.h"
#include "io/json/writer.h"
#include "sim/mock_engine/state.h"

void kvr_mock_call_reply(kvr_mock_call *call, int status) {
    kvr_http_respond(call->http, &(kvr_http_reply){.status = call->out.failed ? 500 : status,
                                                   .content_type = "application/json",
                                                   .body = kvr_buf_text(&call->out)});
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
    case 429:
        return "RateLimitError";
    default:
        return "InternalServerError";
    }
}

void kvr_mock_put_error(kvr_buf *out, kvr_mock_api kind, int status, kvr_text message) {
    bool anthropic = kind == KVR_MOCK_MESSAGE;
    kvr_buf_printf(out, "{%s\"error\":{\"type\":\"%s\"", anthropic ? "\"type\":\"error\"," : "",
                   error_type(status));
    kvr_json_put_text(kvr_json_key(out, "message"), message);
    if (!anthropic) {
        kvr_buf_printf(out, ",\"param\":null,\"code\":%d", status);
    }
    kvr_buf_puts(out, "}}");
}

void kvr_mock_call_refuse(kvr_mock_call *call, int status, const char *format, ...) {
    kvr_buf message = {0};
    va_list args;
    va_start(args, format);
    kvr_buf_vprintf(&message, format, args);
    va_end(args);

    kvr_buf_clear(&call->out);
    kvr_mock_put_error(&call->out, call->kind, status, kvr_buf_text(&message));
    kvr_buf_free(&message);
    kvr_mock_call_reply(call, status);
}

void kvr_mock_call_fail(kvr_mock_call *call) {
    call->engine->stats.failed++;
    kvr_mock_call_refuse(call, (int)call->engine->settings->fail_status, "Set to fail.");
}

static bool serves(const kvr_mock_engine_settings *settings, kvr_text model) {
    for (size_t i = 0; i < KVR_MOCK_ENGINE_MAX_ADAPTERS; i++) {
        if (settings->adapters[i] && kvr_text_is(model, settings->adapters[i])) {
            return true;
        }
    }
    return kvr_text_is(model, settings->model);
}

bool kvr_mock_call_read(kvr_mock_call *call, kvr_mock_request *input) {
    const kvr_mock_engine_settings *settings = call->engine->settings;
    kvr_error error;
    kvr_status status = kvr_mock_request_read(input, call->kind, call->request->body, &error);
    if (!settings->nixl) {
        input->transfer = (kvr_mock_transfer){0};
    }
    if (input->model.size == 0) {
        kvr_buf_puts(&input->model, settings->model);
    }
    if (status != KVR_OK) {
        kvr_mock_call_refuse(call, status == KVR_ENOMEM ? 500 : 400, "%s", error.message);
    } else if (!serves(settings, kvr_buf_text(&input->model))) {
        kvr_mock_call_refuse(call, 404, "The model `%s` does not exist.",
                             kvr_buf_string(&input->model));
    } else if (input->kind != KVR_MOCK_TOKENIZE &&
               input->tokens.count + input->max_tokens > settings->max_model_len) {
        kvr_mock_call_refuse(call, 400, "This model's maximum context length is %u tokens.",
                             settings->max_model_len);
    } else if (input->kind != KVR_MOCK_TOKENIZE &&
               (input->tokens.count == 0 || input->max_tokens == 0)) {
        kvr_mock_call_refuse(call, 400, "The prompt and the output each need a token at least.");
    } else {
        return true;
    }
    if (status == KVR_OK) { /* vLLM frees a handle's blocks unless the body failed its schema */
        kvr_mock_nixl_release(call->engine, input);
    }
    kvr_mock_request_free(input);
    return false;
}
