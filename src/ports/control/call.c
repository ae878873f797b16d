/* What the handlers share, to read a request and to answer it. */
#include <stdio.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/cut.h"
#include "ports/control/handlers.h"

void kvr_control_call_finish(kvr_control_call *call, int status) {
    kvr_http_reply reply = {.status = status,
                            .content_type = call->content_type,
                            .headers = kvr_text_of(call->headers),
                            .body = kvr_buf_text(call->out)};
    if (call->out->failed) {
        reply = (kvr_http_reply){.status = 503,
                                 .content_type = "application/json",
                                 .body = kvr_text_of("{\"error\":\"out of memory\"}")};
    }
    call->replies[reply.status / 100]++;
    kvr_http_respond(call->call, &reply);
}

int kvr_refuse(kvr_control_call *call, int status, const char *format, ...) {
    kvr_error error;
    va_list args;
    va_start(args, format);
    vsnprintf(error.message, sizeof error.message, format, args);
    va_end(args);
    call->content_type = "application/json";
    kvr_buf_clear(call->out);
    kvr_json_open(call->out, '{');
    kvr_json_put_string(kvr_json_key(call->out, "error"), error.message);
    kvr_json_close(call->out, '}');
    return status;
}

int kvr_accept(kvr_control_call *call, int status) {
    kvr_buf_puts(call->out, "{\"status\":\"ok\"}");
    return status;
}

int kvr_finish_body(kvr_control_call *call, kvr_json *json) {
    kvr_error error;
    kvr_status status = kvr_json_finish(json, &error);
    if (status == KVR_OK) {
        return 0;
    }
    int code = json->malformed        ? 400
               : status == KVR_ELIMIT ? 413
               : status == KVR_ENOMEM ? 503
                                      : 422;
    return kvr_refuse(call, code, "%s", error.message);
}

kvr_text kvr_read_name(kvr_json *json, kvr_buf *storage) {
    kvr_text name = kvr_json_text(json, storage);
    if (name.size > KVR_MAX_NAME_BYTES) {
        kvr_json_reject(json, "longer than the limit of %d bytes", KVR_MAX_NAME_BYTES);
    }
    return name;
}

kvr_text kvr_parameter(const kvr_control_call *call, const char *name, kvr_buf *storage) {
    for (kvr_text rest = call->request->query; rest.data;) {
        kvr_text value = kvr_text_cut(&rest, '&');
        if (kvr_text_equal(kvr_text_cut(&value, '='), (kvr_text){name, strlen(name)})) {
            return kvr_url_decode(value, true, storage);
        }
    }
    return (kvr_text){0};
}
