#include "dispatch/usage.h"

#include <math.h>

#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/base/text.h"

enum { MAX_GAP_BYTES = 8, MAX_DIGITS = 12 };

static const char *find(const char *at, const char *end, const char *mark) {
    return memmem(at, (size_t)(end - at), mark, strlen(mark));
}

/* Passes the colon after a key. Returns the value's start, or `end`. */
static const char *value_of(const char *at, const char *end) {
    bool has_colon = false;
    for (int gap = 0; at < end && gap < MAX_GAP_BYTES; at++, gap++) {
        if (*at != ' ' && *at != ':') {
            return has_colon ? at : end;
        }
        has_colon |= *at == ':';
    }
    return end;
}

/* A number that touches `end` may have more digits to come, so it does not count yet. */
static bool read_count(const char *at, const char *end, double *count) {
    const char *start = value_of(at, end);
    const char *stop = start;
    while (stop < end && stop - start <= MAX_DIGITS && *stop >= '0' && *stop <= '9') {
        stop++;
    }
    uint64_t value;
    if (stop == end || stop - start > MAX_DIGITS ||
        !kvr_text_to_u64((kvr_text){start, (size_t)(stop - start)}, &value)) {
        return false;
    }
    *count = (double)value;
    return true;
}

static bool ends_with(const char *start, const char *at, const char *word) {
    size_t size = strlen(word);
    return (size_t)(at - start) >= size && memcmp(at - size, word, size) == 0;
}

/* `at` is where "_tokens" starts in a key. */
static double *count_named(kvr_usage_scan *usage, const char *start, const char *at) {
    if (ends_with(start, at, "\"prompt") || ends_with(start, at, "\"input")) {
        return &usage->input_tokens;
    }
    if (ends_with(start, at, "\"completion") || ends_with(start, at, "\"output")) {
        return &usage->output_tokens;
    }
    if (ends_with(start, at, "\"cached") || ends_with(start, at, "\"cache_read_input")) {
        return &usage->cached_tokens;
    }
    return ends_with(start, at, "\"cache_creation_input") ? &usage->created_tokens : NULL;
}

static void read_counts(kvr_usage_scan *usage, const char *start, const char *end) {
    static const char suffix[] = "_tokens\"";
    for (const char *at = start; (at = find(at, end, suffix)); at += strlen(suffix)) {
        double *count = count_named(usage, start, at);
        if (count) {
            read_count(at + strlen(suffix), end, count);
        }
    }
}

static void read_id(kvr_usage_scan *usage, const char *at, const char *end) {
    static const char key[] = "\"id\"";
    for (; !usage->id_digest && (at = find(at, end, key)); at++) {
        const char *id = value_of(at + strlen(key), end);
        if (id < end && *id++ == '"') {
            size_t room = KVR_MIN((size_t)(end - id), (size_t)KVR_MAX_RESPONSE_ID_BYTES + 1);
            const char *quote = memchr(id, '"', room);
            kvr_text text = {id, quote ? (size_t)(quote - id) : 0};
            bool is_id = text.size > 0 && !memchr(id, '\n', text.size);
            usage->id_digest = is_id ? kvr_response_id_digest(text) : 0;
        }
    }
}

/* The model can write "data: [DONE]" too, but not at the start of a line. */
static bool has_done_line(const char *start, const char *end, bool starts_line) {
    for (const char *at = start; (at = find(at, end, "[DONE]")); at++) {
        const char *line = at - (ends_with(start, at, " ") ? 1 : 0);
        if (ends_with(start, line, "\ndata:") ||
            (starts_line && line - start == sizeof "data:" - 1 &&
             ends_with(start, line, "data:"))) {
            return true;
        }
    }
    return false;
}

static bool has_last_event(kvr_api api, const char *start, const char *end) {
    if (api == KVR_API_RESPONSES || api == KVR_API_STORED) {
        return find(start, end, "\"response.completed\"") ||
               find(start, end, "\"response.incomplete\"") ||
               find(start, end, "\"response.failed\"");
    }
    return api == KVR_API_MESSAGES && find(start, end, "\"message_stop\"");
}

static void scan(kvr_usage_scan *usage, const char *start, size_t size, bool starts_line) {
    const char *end = start + size;
    read_counts(usage, start, end);
    if (usage->api == KVR_API_RESPONSES || usage->api == KVR_API_STORED) {
        read_id(usage, start, end);
    }
    usage->has_error =
        usage->has_error || find(start, end, "data: {\"error\"") ||
        (usage->api == KVR_API_MESSAGES && find(start, end, "data: {\"type\":\"error\""));
    usage->has_ending = usage->has_ending || has_last_event(usage->api, start, end) ||
                        has_done_line(start, end, starts_line);
}

void kvr_usage_start(kvr_usage_scan *usage, kvr_api api) {
    *usage = (kvr_usage_scan){.api = api,
                              .input_tokens = NAN,
                              .output_tokens = NAN,
                              .cached_tokens = NAN,
                              .created_tokens = NAN};
}

/* Whatever is sought fits in the tail, so what a cut has split is whole in the seam. */
static void scan_seam(kvr_usage_scan *usage, kvr_text piece) {
    char seam[2 * KVR_USAGE_TAIL_BYTES];
    size_t size = KVR_MIN(piece.size, sizeof usage->tail);
    memcpy(seam, usage->tail, usage->tail_size);
    memcpy(seam + usage->tail_size, piece.data, size);
    scan(usage, seam, usage->tail_size + size, false);
}

static void keep_tail(kvr_usage_scan *usage, kvr_text piece) {
    if (usage->tail_size == 0) {
        usage->tail[usage->tail_size++] = '\n';
    }
    size_t added = KVR_MIN(piece.size, sizeof usage->tail);
    size_t kept = KVR_MIN(usage->tail_size, sizeof usage->tail - added);
    memmove(usage->tail, usage->tail + usage->tail_size - kept, kept);
    memcpy(usage->tail + kept, piece.data + piece.size - added, added);
    usage->tail_size = kept + added;
}

void kvr_usage_read(kvr_usage_scan *usage, kvr_text piece) {
    if (piece.size == 0) {
        return;
    }
    if (usage->tail_size > 0) {
        scan_seam(usage, piece);
    }
    scan(usage, piece.data, piece.size, usage->tail_size == 0);
    /* Streams are mostly cut between lines, and nothing is sought across two. */
    if (piece.data[piece.size - 1] == '\n') {
        usage->tail_size = 0;
    } else {
        keep_tail(usage, piece);
    }
    usage->piece_count++;
}

double kvr_usage_prompt_tokens(const kvr_usage_scan *usage) {
    bool has_parts = usage->api == KVR_API_MESSAGES;
    return usage->input_tokens +
           (has_parts ? fmax(usage->cached_tokens, 0) + fmax(usage->created_tokens, 0) : 0);
}

uint64_t kvr_response_id_digest(kvr_text id) {
    return kvr_hash(id.data, id.size, 0) | 1;
}
