#include "daemon/logging.h"

#include <event2/event.h>
#include <stdio.h>
#include <time.h>

#include "core/base/log.h"
#include "core/base/text.h"
#include "io/json/writer.h"

enum { TIME_BYTES = 48 };

static void format_time(char text[TIME_BYTES]) {
    struct timespec now;
    struct tm utc;
    clock_gettime(CLOCK_REALTIME, &now);
    size_t size = strftime(text, TIME_BYTES, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    snprintf(text + size, TIME_BYTES - size, ".%03ldZ", now.tv_nsec / 1000000);
}

/* A line goes out in one write, so that two threads' lines do not mix. */
static void finish(kvr_buf *line) {
    kvr_buf_puts(line, "\n");
    fputs(kvr_buf_string(line), stderr);
    kvr_buf_free(line);
}

static void write_text(void *context, kvr_log_level level, const char *message) {
    (void)context;
    char time[TIME_BYTES];
    format_time(time);
    kvr_buf line = {0};
    kvr_buf_printf(&line, "%s %s: ", time, kvr_log_level_name(level));
    kvr_log_escape(&line, kvr_text_of(message));
    finish(&line);
}

static void write_json(void *context, kvr_log_level level, const char *message) {
    (void)context;
    char time[TIME_BYTES];
    format_time(time);
    kvr_buf line = {0};
    kvr_json_open(&line, '{');
    kvr_json_put_string(kvr_json_key(&line, "time"), time);
    kvr_json_put_string(kvr_json_key(&line, "level"), kvr_log_level_name(level));
    kvr_json_put_string(kvr_json_key(&line, "message"), message);
    kvr_json_close(&line, '}');
    finish(&line);
}

static void pass_on(int severity, const char *message) {
    kvr_log(severity < EVENT_LOG_WARN ? KVR_LOG_INFO : KVR_LOG_WARN, "libevent: %s", message);
}

void kvr_logging_start(bool json) {
    event_set_log_callback(pass_on);
    kvr_log_set_sink(json ? write_json : write_text, NULL);
}
