#include "sim/workload/read.h"

#include <dirent.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/sorted.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "sim/workload/reader.h"

static const double LONGEST_DURATION = 1e12;

uint32_t kvr_trace_read_count(kvr_json *json, uint32_t least, uint32_t most) {
    double count = kvr_json_double(json);
    if (count < least || count > most || count != floor(count)) {
        kvr_json_reject(json, "expected a whole number from %u to %u, found %.15g", least, most,
                        count);
        return least;
    }
    return (uint32_t)count;
}

double kvr_trace_read_duration(kvr_json *json) {
    double duration = kvr_json_double(json);
    if (duration < 0 || duration > LONGEST_DURATION) {
        kvr_json_reject(json, "expected a time from 0 to %g, found %.15g", LONGEST_DURATION,
                        duration);
    }
    return duration;
}

static kvr_status check_ids(const kvr_trace_reader *from, uint32_t tokens, uint32_t block_size,
                            kvr_error *error) {
    const kvr_trace *trace = from->trace;
    if (trace->requests.count > 0 && block_size != trace->block_size) {
        return kvr_fail(error, KVR_EINVAL, "block_size is %u here, but %u on earlier lines",
                        block_size, trace->block_size);
    }
    uint32_t whole = tokens / block_size, begun = whole + (tokens % block_size > 0);
    if (from->ids.count < whole || from->ids.count > begun) {
        return kvr_fail(error, KVR_EINVAL,
                        "hash_ids has %zu ids, but %u tokens make %u blocks of %u; if an id stands "
                        "for another number of tokens, give it as block_size on every line",
                        from->ids.count, tokens, begun, block_size);
    }
    if (from->branches.count + whole > KVR_MAX_TRACE_BLOCKS) {
        return kvr_fail(error, KVR_ELIMIT, "past the limit of %d different blocks in a trace",
                        KVR_MAX_TRACE_BLOCKS);
    }
    return KVR_OK;
}

/* A last block that is not full is dropped, since no engine caches one. The ids become hashes of
 * their prefixes; the known ones come first, so they can be bisected. */
kvr_status kvr_trace_place(kvr_trace_reader *from, kvr_trace_request *request, uint32_t block_size,
                           uint64_t scope, kvr_error *error) {
    kvr_status status = check_ids(from, request->prompt_tokens, block_size, error);
    if (status != KVR_OK) {
        return status;
    }
    from->trace->block_size = block_size;
    uint64_t *ids = from->ids.items, chain = kvr_mix(scope);
    uint32_t whole = request->prompt_tokens / block_size;
    for (uint32_t i = 0; i < whole; i++) {
        ids[i] = chain = kvr_mix(chain ^ kvr_mix(ids[i] + 1));
    }
    KVR_LOWER_BOUND(known, whole, kvr_table_find(&from->branches, ids[known]));
    const kvr_slot *last = known > 0 ? kvr_table_find(&from->branches, ids[known - 1]) : NULL;
    request->branch = last ? last->value : 0;
    if (known < whole || whole == 0) {
        request->branch = kvr_trace_add_branch(from->trace, request->branch, (uint32_t)known);
    }
    for (size_t i = known; i < whole; i++) {
        if (!kvr_table_insert(&from->branches, ids[i], request->branch)) {
            return kvr_fail(error, KVR_ENOMEM, "out of memory");
        }
    }
    return KVR_OK;
}

static kvr_status add_document(kvr_trace_reader *from, kvr_text text, kvr_error *error) {
    text = kvr_text_without_bom(text); /* files that were joined can have one on any line */
    if (kvr_text_starts(text, "\xff\xfe") || kvr_text_starts(text, "\xfe\xff")) {
        return kvr_fail(error, KVR_EINVAL, "the file is in UTF-16; save it as UTF-8");
    }
    if (kvr_text_starts(text, "\x1f\x8b") || kvr_text_starts(text, "\3757zXZ")) {
        return kvr_fail(error, KVR_EINVAL,
                        "the file is compressed; unpack it, or pipe it from zcat to --trace -");
    }
    if (kvr_text_starts(text, "PAR1")) {
        return kvr_fail(error, KVR_EINVAL, "the file is in Parquet; convert it to JSON lines");
    }
    size_t indent = strspn(text.data, " \t");
    if (indent == text.size) {
        return KVR_OK;
    }
    if (text.data[indent] == '[') {
        return kvr_fail(error, KVR_EINVAL,
                        "expected one object on each line, found an array; jq -c '.[]' splits it");
    }
    return kvr_trace_add_line(from, text, error);
}

/* Appends a line, which ends at LF, CR or CRLF, and a terminator. */
static kvr_status read_line(FILE *file, kvr_buf *line, kvr_error *error) {
    int c = 0;
    while ((c = getc_unlocked(file)) != EOF && c != '\n' && c != '\r' && !line->failed) {
        if (line->size >= KVR_MAX_TRACE_LINE_BYTES) {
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

/* An indented object opens with a line that is "{" alone, and ends with one that starts with "}".
 */
static kvr_status read_document(FILE *file, kvr_buf *text, size_t *lines, kvr_error *error) {
    kvr_buf_clear(text);
    kvr_status status = read_line(file, text, error);
    bool open = kvr_text_is(kvr_text_without_bom(kvr_buf_text(text)), "{");
    for (*lines = 1; status == KVR_OK && open && !feof(file); ++*lines) {
        kvr_buf_puts(text, " ");
        size_t start = text->size;
        status = read_line(file, text, error);
        open = status == KVR_OK && text->data[start] != '}';
    }
    return status;
}

static kvr_status read_lines(kvr_trace_reader *from, FILE *file, const char *name,
                             kvr_error *error) {
    kvr_buf text = {0};
    kvr_status status = KVR_OK;
    for (size_t number = 1, lines = 0; status == KVR_OK && !feof(file); number += lines) {
        kvr_error cause;
        status = read_document(file, &text, &lines, &cause);
        status = status == KVR_OK ? add_document(from, kvr_buf_text(&text), &cause) : status;
        if (status != KVR_OK) {
            kvr_fail(error, status, "%s:%zu: %s", name, number, cause.message);
        }
    }
    kvr_buf_free(&text);
    return status;
}

static kvr_status read_file(kvr_trace_reader *from, const char *path, kvr_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file) {
        return kvr_fail(error, KVR_EIO, "%s: %s", path, strerror(errno));
    }
    kvr_status status = read_lines(from, file, path, error);
    fclose(file);
    return status;
}

static int is_json(const struct dirent *entry) {
    const char *suffix = strrchr(entry->d_name, '.');
    return entry->d_name[0] != '.' && suffix && strcmp(suffix, ".json") == 0;
}

static kvr_status read_path(kvr_trace_reader *from, const char *path, kvr_error *error) {
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_json, alphasort);
    kvr_status status = count < 0 ? read_file(from, path, error) : KVR_OK;
    if (count == 0) {
        status = kvr_fail(error, KVR_EINVAL, "%s: Is a directory with no *.json file", path);
    }
    kvr_buf name = {0};
    for (int i = 0; i < count; i++) {
        kvr_buf_clear(&name);
        kvr_buf_printf(&name, "%s/%s", path, entries[i]->d_name);
        status = status == KVR_OK ? read_file(from, kvr_buf_string(&name), error) : status;
        free(entries[i]);
    }
    kvr_buf_free(&name);
    free(entries);
    return status;
}

/* Where the proxy had only text, its lengths are estimates. The engines' own counts say how many
 * tokens an id really stands for. */
static void correct_lengths(kvr_trace *trace) {
    double counted = 0, estimated = 0;
    for (size_t i = 0; i < trace->requests.count; i++) {
        const kvr_trace_request *request = &trace->requests.items[i];
        if (request->observed && request->observed->prompt_tokens > 0) {
            counted += request->observed->prompt_tokens;
            estimated += request->prompt_tokens;
        }
    }
    double size = trace->block_size;
    double true_size = counted > 0 ? round(size * counted / estimated) : size;
    trace->block_size = (uint32_t)fmin(fmax(true_size, 1), KVR_MAX_BLOCK_TOKENS);
    for (size_t i = 0; i < trace->requests.count; i++) {
        uint32_t *tokens = &trace->requests.items[i].prompt_tokens;
        double scaled = floor(*tokens * (double)trace->block_size / size);
        *tokens = (uint32_t)fmin(fmax(scaled, 1), KVR_MAX_PROMPT_TOKENS);
    }
}

static kvr_status conclude(kvr_trace_reader *from, kvr_status status, const char *name,
                           kvr_error *error) {
    kvr_table_free(&from->branches);
    kvr_table_free(&from->session_numbers);
    kvr_table_free(&from->chat_sessions);
    kvr_table_free(&from->worker_numbers);
    free(from->sessions.items);
    free(from->ids.items);
    kvr_buf_free(&from->storage);
    if (status == KVR_OK && from->trace->requests.count == 0) {
        return kvr_fail(error, KVR_EINVAL, "%s: the trace has no requests", name);
    }
    correct_lengths(from->trace);
    return status;
}

kvr_status kvr_trace_read(kvr_trace *trace, FILE *file, const char *name, kvr_error *error) {
    kvr_trace_reader from = {.trace = trace};
    return conclude(&from, read_lines(&from, file, name, error), name, error);
}

kvr_status kvr_trace_open(kvr_trace *trace, const char *path, kvr_error *error) {
    kvr_trace_reader from = {.trace = trace};
    return conclude(&from, read_path(&from, path, error), path, error);
}
