#include "daemon/logging.h"

#include <event2/event.h>
#include <stdio.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "dispatch/access_log.h"
#include "io/json/writer.h"

/* A line goes out in one write, so that two threads' lines do not mix. */
static void finish(kvr_line_writer *writer, kvr_buf *line) {
    kvr_buf_puts(line, "\n");
    if (!writer) {
        fputs(kvr_buf_string(line), stderr);
    } else if (!line->failed) {
        kvr_line_writer_put(writer, kvr_buf_text(line));
    }
    kvr_buf_free(line);
}

static void write_text(void *writer, kvr_log_level level, const char *message) {
    kvr_buf line = {0};
    kvr_put_utc(&line, kvr_clock_s(CLOCK_REALTIME));
    kvr_buf_printf(&line, " %s: ", kvr_log_level_name(level));
    kvr_log_escape(&line, kvr_text_of(message));
    finish(writer, &line);
}

static void write_json(void *writer, kvr_log_level level, const char *message) {
    kvr_buf line = {0};
    kvr_buf_puts(&line, "{\"time\":\"");
    kvr_put_utc(&line, kvr_clock_s(CLOCK_REALTIME));
    kvr_buf_puts(&line, "\"");
    kvr_json_put_string(kvr_json_key(&line, "level"), kvr_log_level_name(level));
    kvr_json_put_string(kvr_json_key(&line, "message"), message);
    kvr_json_close(&line, '}');
    finish(writer, &line);
}

static void pass_on(int severity, const char *message) {
    kvr_log(severity < EVENT_LOG_WARN ? KVR_LOG_INFO : KVR_LOG_WARN, "libevent: %s", message);
}

void kvr_logging_start(bool json, kvr_line_writer *writer) {
    event_set_log_callback(pass_on);
    kvr_log_set_sink(json ? write_json : write_text, writer);
}
