/* The one file that knows the parser library: llhttp, or else its predecessor http-parser. */
#include "io/http/message.h"

#ifdef KVR_NO_LLHTTP
#include <http_parser.h>
typedef http_parser parser_t;
typedef http_parser_settings settings_t;
enum { STOP_AFTER_HEAD = 2 };
#else
#include <llhttp.h>
typedef llhttp_t parser_t;
typedef llhttp_settings_t settings_t;
enum { STOP_AFTER_HEAD = HPE_PAUSED };
#endif

typedef struct {
    kvr_http_head *head;
    kvr_read_result result;
} reading;

static int on_url(parser_t *parser, const char *at, size_t size) {
    ((reading *)parser->data)->head->target = (kvr_text){at, size};
    return 0;
}

static int on_name(parser_t *parser, const char *at, size_t size) {
    reading *state = parser->data;
    kvr_http_head *head = state->head;
    if (head->header_count == KVR_HTTP_MAX_HEADERS) {
        state->result = KVR_READ_TOO_LARGE;
        return -1;
    }
    head->headers[head->header_count++] = (kvr_pair){{at, size}, {at + size, 0}};
    return 0;
}

static int on_value(parser_t *parser, const char *at, size_t size) {
    kvr_http_head *head = ((reading *)parser->data)->head;
    while (size > 0 && (at[size - 1] == ' ' || at[size - 1] == '\t')) {
        size--;
    }
    head->headers[head->header_count - 1].value = (kvr_text){at, size};
    return 0;
}

static int on_complete(parser_t *parser) {
    ((reading *)parser->data)->result = KVR_READ_DONE;
    return STOP_AFTER_HEAD;
}

static const settings_t settings = {.on_url = on_url,
                                    .on_header_field = on_name,
                                    .on_header_value = on_value,
                                    .on_headers_complete = on_complete};

#ifdef KVR_NO_LLHTTP
static void execute(parser_t *parser, reading *state, bool is_request, kvr_text bytes) {
    kvr_http_head *head = state->head;
    parser->data = state;
    http_parser_init(parser, is_request ? HTTP_REQUEST : HTTP_RESPONSE);
    head->size = http_parser_execute(parser, &settings, bytes.data, bytes.size);
    head->error = parser->http_errno ? http_errno_description(HTTP_PARSER_ERRNO(parser)) : NULL;
    head->method = is_request ? http_method_str((enum http_method)parser->method) : NULL;
    head->keep_alive = http_should_keep_alive(parser);
}
#else
static void execute(parser_t *parser, reading *state, bool is_request, kvr_text bytes) {
    kvr_http_head *head = state->head;
    llhttp_init(parser, is_request ? HTTP_REQUEST : HTTP_RESPONSE, &settings);
    parser->data = state;
    llhttp_errno_t error = llhttp_execute(parser, bytes.data, bytes.size);
    head->error = error == HPE_OK || error == HPE_PAUSED ? NULL : llhttp_get_error_reason(parser);
    if (error == HPE_PAUSED) {
        head->size = (size_t)(llhttp_get_error_pos(parser) - bytes.data);
        head->method = is_request ? llhttp_method_name((llhttp_method_t)parser->method) : NULL;
        head->keep_alive = llhttp_should_keep_alive(parser);
    }
}
#endif

kvr_read_result kvr_http_parse_head(kvr_http_head *head, bool is_request, kvr_text bytes) {
    reading state = {head, KVR_READ_MORE};
    parser_t parser;
    head->header_count = 0;
    execute(&parser, &state, is_request, bytes);
    if (state.result == KVR_READ_DONE && parser.http_major != 1) {
        head->error = "the protocol is not HTTP/1";
    }
    head->is_http10 = parser.http_minor == 0;
    head->status = is_request ? 0 : (int)parser.status_code;
    return head->error && state.result != KVR_READ_TOO_LARGE ? KVR_READ_BAD : state.result;
}
