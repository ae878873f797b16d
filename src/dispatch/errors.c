#include "dispatch/errors.h"

#include "io/json/writer.h"

static const struct {
    const char *name;
    int status;
} rejections[] = {
    [KVR_REJECT_UNKNOWN_PATH] = {"unknown_path", 404},
    [KVR_REJECT_WRONG_METHOD] = {"method_not_allowed", 405},
    [KVR_REJECT_BAD_BODY] = {"invalid_body", 400},
    [KVR_REJECT_BAD_KEY] = {"invalid_api_key", 401},
    [KVR_REJECT_UNKNOWN_MODEL] = {"model_not_found", 404},
    [KVR_REJECT_NO_WORKER] = {"no_worker", 503},
    [KVR_REJECT_POLICY_REFUSED] = {"policy_refused", 503},
    [KVR_REJECT_ENGINE_FAILED] = {"engine_failed", 502},
    [KVR_REJECT_ENGINE_TIMEOUT] = {"engine_timeout", 504},
    [KVR_REJECT_OVERLOADED] = {"overloaded", 503},
};

static const char RETRY_SOON[] = "Retry-After: 1\r\n";
static const char OUT_OF_MEMORY[] =
    "{\"error\":{\"message\":\"out of memory\",\"type\":\"server_error\",\"param\":null,"
    "\"code\":\"overloaded\"},\"type\":\"error\"}";

const kvr_http_reply kvr_out_of_memory_reply = {.status = 503,
                                                .content_type = "application/json",
                                                .headers = {RETRY_SOON, sizeof RETRY_SOON - 1},
                                                .body = {OUT_OF_MEMORY, sizeof OUT_OF_MEMORY - 1}};

const char *kvr_rejection_name(kvr_rejection rejection) {
    return rejections[rejection].name;
}

int kvr_rejection_status(kvr_rejection rejection) {
    return rejections[rejection].status;
}

void kvr_error_body_write(kvr_buf *out, int status, const char *code, const char *message) {
    kvr_json_open(out, '{');
    kvr_json_open(kvr_json_key(out, "error"), '{');
    kvr_json_put_string(kvr_json_key(out, "message"), message);
    kvr_json_put_string(kvr_json_key(out, "type"), status >= 500   ? "server_error"
                                                   : status == 429 ? "rate_limit_error"
                                                                   : "invalid_request_error");
    kvr_json_put_null(kvr_json_key(out, "param"));
    kvr_json_put_string(kvr_json_key(out, "code"), code);
    kvr_json_close(out, '}');
    kvr_json_put_string(kvr_json_key(out, "type"), "error");
    kvr_json_close(out, '}');
}
