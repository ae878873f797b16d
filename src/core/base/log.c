#include "core/base/log.h"

#include <inttypes.h>
#include <stdio.h>

#include "core/base/text.h"

enum { MESSAGE_BYTES = 1024, QUIET_S = 10 };

static kvr_log_fn log_sink;
static void *log_context;

const char *kvr_log_level_name(kvr_log_level level) {
    static const char *const names[] = {"info", "warning", "error"};
    return names[level];
}

void kvr_log_escape(kvr_buf *out, kvr_text text) {
    const unsigned char *bytes = (const unsigned char *)text.data;
    for (size_t i = 0; i < text.size; i++) {
        bool is_c1 = bytes[i] == 0xc2 && i + 1 < text.size && (bytes[i + 1] & 0xe0) == 0x80;
        if (is_c1) {
            kvr_buf_printf(out, "\\xc2\\x%02x", bytes[++i]);
        } else if (bytes[i] < 0x20 || bytes[i] == 0x7f) {
            kvr_buf_printf(out, "\\x%02x", bytes[i]);
        } else {
            kvr_buf_add(out, &bytes[i], 1);
        }
    }
}

static void emit(kvr_log_level level, const char *message) {
    if (log_sink) {
        log_sink(log_context, level, message);
        return;
    }
    kvr_buf line = {0};
    kvr_log_escape(&line, kvr_text_of(message));
    fprintf(stderr, "kvroute: %s: %s\n", kvr_log_level_name(level), kvr_buf_string(&line));
    kvr_buf_free(&line);
}

void kvr_log_set_sink(kvr_log_fn sink, void *context) {
    log_sink = sink;
    log_context = context;
}

void kvr_log(kvr_log_level level, const char *format, ...) {
    char message[MESSAGE_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    emit(level, message);
}

void kvr_log_limited(kvr_limiter *limiter, double now_s, kvr_log_level level, const char *format,
                     ...) {
    if (limiter->used && now_s < limiter->next_s) {
        limiter->suppressed++;
        return;
    }
    char message[MESSAGE_BYTES - 64];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    if (limiter->suppressed > 0) {
        kvr_log(level, "%s (and %" PRIu64 " more like it)", message, limiter->suppressed);
    } else {
        emit(level, message);
    }
    *limiter = (kvr_limiter){.next_s = now_s + QUIET_S, .used = true};
}
