/* What the handlers share, to read a request and to answer it. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/cut.h"
#include "ports/control/handlers.h"

void kvr_exchange_finish(kvr_exchange *exchange, int status) {
    kvr_http_reply reply = {.status = status,
                            .content_type = exchange->content_type,
                            .headers = kvr_text_of(exchange->headers),
                            .body = kvr_buf_text(exchange->out)};
    if (exchange->out->failed) {
        reply = (kvr_http_reply){.status = 503,
                                 .content_type = "application/json",
                                 .body = kvr_text_of("{\"error\":\"out of memory\"}")};
    }
    exchange->replies[reply.status / 100]++;
    kvr_http_respond(exchange->call, &reply);
}

int kvr_refuse(kvr_exchange *exchange, int status, const char *format, ...) {
    kvr_error error;
    va_list args;
    va_start(args, format);
    vsnprintf(error.message, sizeof error.message, format, args);
    va_end(args);
    exchange->content_type = "application/json";
    kvr_buf_clear(exchange->out);
    kvr_json_open(exchange->out, '{');
    kvr_json_put_string(kvr_json_key(exchange->out, "error"), error.message);
    kvr_json_close(exchange->out, '}');
    return status;
}

int kvr_accept(kvr_exchange *exchange, int status) {
    kvr_buf_puts(exchange->out, "{\"status\":\"ok\"}");
    return status;
}

int kvr_finish_body(kvr_exchange *exchange, kvr_json *json) {
    kvr_error error;
    kvr_status status = kvr_json_finish(json, &error);
    if (status == KVR_OK) {
        return 0;
    }
    int code = json->malformed        ? 400
               : status == KVR_ELIMIT ? 413
               : status == KVR_ENOMEM ? 503
                                      : 422;
    return kvr_refuse(exchange, code, "%s", error.message);
}

kvr_text kvr_read_name(kvr_json *json, kvr_buf *storage) {
    kvr_text name = kvr_json_text(json, storage);
    if (name.size > KVR_MAX_NAME_BYTES) {
        kvr_json_reject(json, "longer than the limit of %d bytes", KVR_MAX_NAME_BYTES);
    }
    return name;
}

static kvr_text decode(kvr_text text, kvr_buf *storage) {
    kvr_buf_clear(storage);
    for (size_t i = 0; i < text.size; i++) {
        char byte = (char)(text.data[i] == '+' ? ' ' : text.data[i]);
        if (byte == '%' && i + 2 < text.size && isxdigit((unsigned char)text.data[i + 1]) &&
            isxdigit((unsigned char)text.data[i + 2])) {
            const char digits[] = {text.data[i + 1], text.data[i + 2], '\0'};
            byte = (char)strtol(digits, NULL, 16);
            i += 2;
        }
        kvr_buf_add(storage, &byte, 1);
    }
    return kvr_buf_text(storage);
}

kvr_text kvr_parameter(const kvr_exchange *exchange, const char *name, kvr_buf *storage) {
    for (kvr_text rest = exchange->request->query; rest.data;) {
        kvr_text value = kvr_text_cut(&rest, '&');
        if (kvr_text_equal(kvr_text_cut(&value, '='), (kvr_text){name, strlen(name)})) {
            return decode(value, storage);
        }
    }
    return (kvr_text){0};
}
