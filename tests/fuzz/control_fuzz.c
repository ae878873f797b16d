/* What the control port reads of a request. The input's lines are the query string, three headers
 * and the body. Every refusal must be JSON, and only the token itself may pass for the token. */
#include "core/base/cut.h"
#include "ports/control/body.h"
#include "support/fuzzing.h"

static void ignore_log(void *context, kvr_log_level level, const char *message) {
    (void)context, (void)level, (void)message;
}

/* Returns true if it was let through. */
static bool check_refusal(kvr_control_call *call, int status) {
    if (status != 0) {
        kvr_json json;
        kvr_json_start(&json, kvr_buf_text(call->out));
        kvr_json_skip(&json);
        REQUIRE(status >= 400 && kvr_json_finish(&json, NULL) == KVR_OK);
    }
    return status == 0;
}

static void check_access(kvr_control_call *call, kvr_text authorization) {
    static char token[] = "sesame";
    check_refusal(call, kvr_access_check(call));
    call->control->token = strdup(token);
    bool is_right = kvr_text_is_nocase(authorization, "Bearer sesame") &&
                    memcmp(authorization.data + strlen("Bearer "), token, strlen(token)) == 0;
    REQUIRE(check_refusal(call, kvr_access_check(call)) == is_right);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_log_set_sink(ignore_log, NULL);
    kvr_text rest = {(const char *)data, size};
    kvr_http_request request = {.query = kvr_text_cut(&rest, '\n')};
    kvr_pair headers[] = {{kvr_text_of("Authorization"), {0}},
                          {kvr_text_of("Host"), {0}},
                          {kvr_text_of("Origin"), {0}}};
    for (size_t i = 0; i < KVR_COUNT(headers); i++) {
        headers[i].value = kvr_text_cut(&rest, '\n');
    }
    request.headers = (kvr_http_headers){headers, KVR_COUNT(headers)};
    request.body = rest.data ? rest : kvr_text_of("");

    kvr_control control = {.loopback = true};
    kvr_control_call call = {
        .control = &control, .request = &request, .out = &control.scratch.reply};
    REQUIRE(kvr_parameter(&call, "limit", &control.scratch.texts[0]).size <= size);
    check_access(&call, headers[0].value);
    for (kvr_body_kind kind = KVR_BODY_QUERY; kind <= KVR_BODY_ROUTE; kind++) {
        kvr_body body = {0};
        if (check_refusal(&call, kvr_body_read(&call, kind, &body))) {
            REQUIRE(body.has_prompt && body.request.model.data);
        }
    }
    kvr_control_free(&control);
    return 0;
}
