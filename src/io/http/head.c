#include <http_parser.h>

#include "core/base/array.h"
#include "core/base/text.h"
#include "io/http/message.h"

/* Returned from on_headers_complete, it makes http-parser stop there. */
enum { STOP_AFTER_HEAD = 2 };

typedef struct {
    kvr_http_head *head;
    bool too_many;
    bool done;
} reading;

static int on_url(http_parser *parser, const char *at, size_t size) {
    ((reading *)parser->data)->head->target = (kvr_text){at, size};
    return 0;
}

static int on_name(http_parser *parser, const char *at, size_t size) {
    reading *state = parser->data;
    kvr_http_head *head = state->head;
    state->too_many = head->header_count == KVR_HTTP_MAX_HEADERS;
    if (!state->too_many) {
        head->headers[head->header_count++] = (kvr_pair){{at, size}, {at + size, 0}};
    }
    return state->too_many;
}

static int on_value(http_parser *parser, const char *at, size_t size) {
    kvr_http_head *head = ((reading *)parser->data)->head;
    while (size > 0 && (at[size - 1] == ' ' || at[size - 1] == '\t')) {
        size--;
    }
    head->headers[head->header_count - 1].value = (kvr_text){at, size};
    return 0;
}

static int on_complete(http_parser *parser) {
    ((reading *)parser->data)->done = true;
    return STOP_AFTER_HEAD;
}

/* Every line ends in CRLF, none continues the one before, and no control character is inside. */
static bool has_strict_lines(const unsigned char *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) {
        if (bytes[i] >= ' ' || bytes[i] == '\t') {
            continue;
        }
        if (bytes[i] != '\r' || ++i == size || bytes[i] != '\n' ||
            (i + 1 < size && (bytes[i + 1] == ' ' || bytes[i + 1] == '\t'))) {
            return false;
        }
    }
    return bytes[size - 1] == '\n';
}

/* Returns NULL, or the mistake. */
static const char *read_framing(kvr_http_head *head, bool is_request) {
    unsigned framings = 0;
    head->body = (kvr_http_body){is_request ? KVR_FRAMED_BY_LENGTH : KVR_FRAMED_BY_CLOSE, 0, 0, 0};
    for (uint32_t i = 0; i < head->header_count; i++) {
        kvr_pair header = head->headers[i];
        if (memchr(header.name.data, ' ', header.name.size)) {
            return "a header's name has a space in it";
        }
        if (kvr_text_is_nocase(header.name, "content-length")) {
            framings++;
            head->body.framing = KVR_FRAMED_BY_LENGTH;
            if (!kvr_text_to_u64(header.value, &head->body.left)) {
                return "Content-Length is not a number";
            }
        } else if (kvr_text_is_nocase(header.name, "transfer-encoding")) {
            framings++;
            head->body.framing = KVR_FRAMED_BY_CHUNKS;
            if (head->old || !kvr_text_is_nocase(header.value, "chunked")) {
                return "the only Transfer-Encoding is chunked, with HTTP/1.1";
            }
        }
    }
    return framings > 1 ? "more than one header gives the body's length" : NULL;
}

static const char *finish(kvr_http_head *head, const http_parser *parser, kvr_text bytes) {
    bool is_request = parser->type == HTTP_REQUEST;
    if (parser->http_major != 1) {
        return "the protocol is not HTTP/1";
    }
    if (!has_strict_lines((const unsigned char *)bytes.data, head->size)) {
        return "a line does not end in CRLF, is folded, or holds a control character";
    }
    head->old = parser->http_minor == 0;
    head->method = is_request ? http_method_str((enum http_method)parser->method) : NULL;
    head->status = is_request ? 0 : (int)parser->status_code;
    const char *mistake = read_framing(head, is_request);
    head->keep_alive = http_should_keep_alive(parser);
    return mistake;
}

static bool has_blank_line(kvr_text bytes, size_t seen) {
    size_t start = seen < 2 ? 0 : seen - 2;
    return memmem(bytes.data + start, bytes.size - start, "\n\r\n", 3) ||
           memmem(bytes.data + start, bytes.size - start, "\n\n", 2);
}

kvr_read_result kvr_http_read_head(kvr_http_head *head, bool is_request, kvr_text bytes,
                                   size_t seen) {
    static const http_parser_settings settings = {.on_url = on_url,
                                                  .on_header_field = on_name,
                                                  .on_header_value = on_value,
                                                  .on_headers_complete = on_complete};
    bool is_full = bytes.size >= KVR_HTTP_MAX_HEAD_BYTES;
    bytes.size = KVR_MIN(bytes.size, (size_t)KVR_HTTP_MAX_HEAD_BYTES);
    if (bytes.size == 0 || (seen > 0 && !is_full && !has_blank_line(bytes, seen))) {
        return KVR_READ_MORE;
    }
    reading state = {.head = head};
    http_parser parser = {.data = &state};
    http_parser_init(&parser, is_request ? HTTP_REQUEST : HTTP_RESPONSE);
    head->header_count = 0;
    head->size = http_parser_execute(&parser, &settings, bytes.data, bytes.size);
    if (state.too_many) {
        return KVR_READ_TOO_LARGE;
    }
    if (parser.http_errno != HPE_OK) {
        head->mistake = http_errno_description(HTTP_PARSER_ERRNO(&parser));
        return KVR_READ_BAD;
    }
    if (!state.done) {
        return is_full ? KVR_READ_TOO_LARGE : KVR_READ_MORE;
    }
    head->mistake = finish(head, &parser, bytes);
    return head->mistake ? KVR_READ_BAD : KVR_READ_DONE;
}
