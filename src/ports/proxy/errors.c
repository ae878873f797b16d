#include "ports/proxy/errors.h"

#include "io/json/writer.h"

static const struct {
    const char *name;
    int status;
} faults[] = {
    [KVR_FAULT_UNKNOWN_PATH] = {"unknown_path", 404},
    [KVR_FAULT_WRONG_METHOD] = {"method_not_allowed", 405},
    [KVR_FAULT_BAD_BODY] = {"invalid_body", 400},
    [KVR_FAULT_UNKNOWN_MODEL] = {"model_not_found", 404},
    [KVR_FAULT_NO_WORKER] = {"no_worker", 503},
    [KVR_FAULT_POLICY_REFUSED] = {"policy_refused", 503},
    [KVR_FAULT_ENGINE_FAILED] = {"engine_failed", 502},
    [KVR_FAULT_OVERLOADED] = {"overloaded", 503},
};

const char *kvr_fault_name(kvr_fault fault) {
    return faults[fault].name;
}

int kvr_fault_status(kvr_fault fault) {
    return faults[fault].status;
}

void kvr_fault_write(kvr_buf *out, int status, const char *code, const char *message) {
    kvr_json_open(out, '{');
    kvr_json_open(kvr_json_key(out, "error"), '{');
    kvr_json_put_string(kvr_json_key(out, "message"), message);
    kvr_json_put_string(kvr_json_key(out, "type"),
                        status >= 500 ? "server_error" : "invalid_request_error");
    kvr_json_put_null(kvr_json_key(out, "param"));
    kvr_json_put_string(kvr_json_key(out, "code"), code);
    kvr_json_close(out, '}');
    kvr_json_put_string(kvr_json_key(out, "type"), "error");
    kvr_json_close(out, '}');
}
