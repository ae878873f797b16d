#include "sim/workload/trace.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "core/base/table.h"
#include "core/base/text.h"
#include "io/json/reader.h"

enum { MOONCAKE_BLOCK_SIZE = 512 };

/* Past this, in milliseconds, a double can no longer tell microseconds apart. */
static const double LATEST_TIMESTAMP = 9e12;

typedef struct {
    kvr_trace *trace;
    kvr_table block_numbers;
    kvr_table session_numbers;
    kvr_hashes ids;
    kvr_buf line;
    kvr_buf storage;
} reader;

/* One line. What it leaves out is NaN, 0 or false. */
typedef struct {
    double timestamp_ms;
    uint32_t input_length;
    uint32_t output_length;
    uint32_t block_size;
    bool has_ids;
    kvr_text session;
} fields;

/* Tools that keep numbers as floating point write a count as 512.0. */
static uint32_t read_count(kvr_json *json, uint32_t least, uint32_t most) {
    double count = kvr_json_double(json);
    if (count < least || count > most || count != floor(count)) {
        kvr_json_reject(json, "expected a whole number from %u to %u, found %.15g", least, most,
                        count);
        return least;
    }
    return (uint32_t)count;
}

static void read_field(reader *from, kvr_json *json, kvr_text name, fields *line) {
    if (kvr_text_is(name, "timestamp")) {
        line->timestamp_ms = kvr_json_double(json);
        if (fabs(line->timestamp_ms) > LATEST_TIMESTAMP) {
            kvr_json_reject(json, "too large for a time in milliseconds");
        }
    } else if (kvr_text_is(name, "input_length")) {
        line->input_length = read_count(json, 1, KVR_MAX_PROMPT_TOKENS);
    } else if (kvr_text_is(name, "output_length")) {
        uint32_t length = read_count(json, 0, KVR_MAX_OUTPUT_TOKENS);
        line->output_length = KVR_MAX(length, 1);
    } else if (kvr_text_is(name, "block_size")) {
        line->block_size = read_count(json, 1, KVR_MAX_BLOCK_TOKENS);
    } else if (kvr_text_is(name, "hash_ids")) {
        line->has_ids = kvr_json_hashes(json, &from->ids, KVR_MAX_PROMPT_TOKENS);
    } else if (kvr_text_is(name, "session")) {
        bool number = kvr_json_peek(json) == KVR_JSON_NUMBER;
        line->session = number ? kvr_json_skip(json) : kvr_json_text(json, &from->storage);
    } else {
        kvr_json_skip(json);
    }
}

static kvr_status read_fields(reader *from, kvr_text text, fields *line, kvr_error *error) {
    *line = (fields){.timestamp_ms = NAN, .block_size = MOONCAKE_BLOCK_SIZE};
    kvr_json json;
    kvr_json_start(&json, text);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name);) {
        read_field(from, &json, name, line);
    }
    return kvr_json_finish(&json, error);
}

static kvr_status check_fields(const reader *from, const fields *line, kvr_error *error) {
    const kvr_trace *trace = from->trace;
    const char *missing = isnan(line->timestamp_ms)  ? "timestamp"
                          : line->input_length == 0  ? "input_length"
                          : line->output_length == 0 ? "output_length"
                          : !line->has_ids           ? "hash_ids"
                                                     : NULL;
    if (missing) {
        return kvr_fail(error, KVR_EINVAL, "%s is missing", missing);
    }
    if (trace->requests.count > 0 && line->block_size != trace->block_size) {
        return kvr_fail(error, KVR_EINVAL, "block_size is %u here, but %u on earlier lines",
                        line->block_size, trace->block_size);
    }
    uint32_t whole = line->input_length / line->block_size;
    uint32_t begun = whole + (line->input_length % line->block_size > 0);
    if (from->ids.count < whole || from->ids.count > begun) {
        return kvr_fail(error, KVR_EINVAL,
                        "hash_ids has %zu ids, but %u tokens make %u blocks of %u; if an id stands "
                        "for another number of tokens, give it as block_size on every line",
                        from->ids.count, line->input_length, begun, line->block_size);
    }
    if (trace->requests.count == KVR_MAX_TRACE_REQUESTS ||
        trace->blocks.count + whole > KVR_MAX_TRACE_BLOCKS) {
        return kvr_fail(error, KVR_ELIMIT, "past the limit of %d requests or %d blocks in a trace",
                        KVR_MAX_TRACE_REQUESTS, KVR_MAX_TRACE_BLOCKS);
    }
    return KVR_OK;
}

/* Numbers the distinct keys from 1. Returns 0 if memory ran out. */
static uint32_t number_of(kvr_table *numbers, uint64_t key) {
    const kvr_slot *slot = kvr_table_insert(numbers, key, (uint32_t)numbers->count + 1);
    return slot ? slot->value : 0;
}

/* A last block that is not full is dropped, since no engine caches one. */
static bool add_request(reader *from, const fields *line) {
    kvr_trace *trace = from->trace;
    kvr_trace_request request = {.time_s = line->timestamp_ms / 1e3,
                                 .prompt_tokens = line->input_length,
                                 .output_tokens = line->output_length,
                                 .first_block = (uint32_t)trace->blocks.count};
    trace->block_size = line->block_size;
    for (uint32_t i = 0; i < line->input_length / line->block_size; i++) {
        uint32_t block = number_of(&from->block_numbers, from->ids.items[i]);
        if (block == 0 || !KVR_PUSH(trace->blocks, block)) {
            return false;
        }
    }
    if (line->session.size > 0) {
        uint64_t key = kvr_hash(line->session.data, line->session.size, 0);
        request.session = number_of(&from->session_numbers, key);
    }
    return (request.session > 0 || line->session.size == 0) && KVR_PUSH(trace->requests, request);
}

static kvr_status add_line(reader *from, kvr_text text, kvr_error *error) {
    /* Files that were joined can have a byte order mark on any line. */
    if (kvr_text_starts(text, "\xef\xbb\xbf")) {
        text = (kvr_text){text.data + 3, text.size - 3};
    }
    if (kvr_text_starts(text, "\xff\xfe") || kvr_text_starts(text, "\xfe\xff")) {
        return kvr_fail(error, KVR_EINVAL, "the file is in UTF-16; save it as UTF-8");
    }
    if (kvr_text_starts(text, "\x1f\x8b")) {
        return kvr_fail(error, KVR_EINVAL,
                        "the file is compressed; pipe it from zcat to --trace -");
    }
    size_t indent = strspn(text.data, " \t");
    if (indent == text.size) {
        return KVR_OK;
    }
    if (text.data[indent] == '[') {
        return kvr_fail(error, KVR_EINVAL,
                        "expected one object on each line, found an array; jq -c '.[]' splits it");
    }
    fields line;
    kvr_status status = read_fields(from, text, &line, error);
    status = status == KVR_OK ? check_fields(from, &line, error) : status;
    if (status == KVR_OK && !add_request(from, &line)) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    return status;
}

/* A line ends at LF, CR or CRLF. It gets a terminator. */
static kvr_status read_line(FILE *file, kvr_buf *line, kvr_error *error) {
    kvr_buf_clear(line);
    int c = 0;
    while ((c = getc_unlocked(file)) != EOF && c != '\n' && c != '\r' && !line->failed) {
        if (line->size == KVR_MAX_TRACE_LINE_BYTES) {
            return kvr_fail(error, KVR_ELIMIT, "longer than the limit of %d bytes",
                            KVR_MAX_TRACE_LINE_BYTES);
        }
        kvr_buf_add(line, &(char){(char)c}, 1);
    }
    if (c == '\r' && (c = getc_unlocked(file)) != '\n') {
        ungetc(c, file);
    }
    if (ferror(file)) {
        return kvr_fail(error, KVR_EIO, "%s", strerror(errno));
    }
    kvr_buf_string(line);
    return line->failed ? kvr_fail(error, KVR_ENOMEM, "out of memory") : KVR_OK;
}

static kvr_status read_lines(reader *from, FILE *file, const char *name, kvr_error *error) {
    for (size_t number = 1; !feof(file); number++) {
        kvr_error cause;
        kvr_status status = read_line(file, &from->line, &cause);
        status = status == KVR_OK ? add_line(from, kvr_buf_text(&from->line), &cause) : status;
        if (status != KVR_OK) {
            return kvr_fail(error, status, "%s:%zu: %s", name, number, cause.message);
        }
    }
    if (from->trace->requests.count == 0) {
        return kvr_fail(error, KVR_EINVAL, "%s: the trace has no requests", name);
    }
    return KVR_OK;
}

kvr_status kvr_trace_read(kvr_trace *trace, FILE *file, const char *name, kvr_error *error) {
    reader from = {.trace = trace};
    kvr_status status = read_lines(&from, file, name, error);
    if (status == KVR_OK) {
        kvr_trace_sort(trace);
    }
    kvr_table_free(&from.block_numbers);
    kvr_table_free(&from.session_numbers);
    free(from.ids.items);
    kvr_buf_free(&from.line);
    kvr_buf_free(&from.storage);
    return status;
}

static int by_time(const void *left, const void *right) {
    const kvr_trace_request *a = left;
    const kvr_trace_request *b = right;
    if (a->time_s != b->time_s) {
        return a->time_s < b->time_s ? -1 : 1;
    }
    return (a->order > b->order) - (a->order < b->order);
}

void kvr_trace_sort(kvr_trace *trace) {
    kvr_trace_request *requests = trace->requests.items;
    for (size_t i = 0; i < trace->requests.count; i++) {
        requests[i].order = (uint32_t)i;
    }
    qsort(requests, trace->requests.count, sizeof *requests, by_time);
    for (size_t i = trace->requests.count; i-- > 0;) {
        requests[i].time_s -= requests[0].time_s;
    }
}

void kvr_trace_free(kvr_trace *trace) {
    free(trace->requests.items);
    free(trace->blocks.items);
    *trace = (kvr_trace){0};
}
