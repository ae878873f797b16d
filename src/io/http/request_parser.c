#include "io/http/request_parser.h"

#include <stdlib.h>

#include "core/base/text.h"

void kvr_request_parser_clear(kvr_request_parser *parser) {
    kvr_buf_clear(&parser->bytes);
    parser->start = parser->parsed = parser->body_size = 0;
    parser->has_head = false;
}

void kvr_request_parser_free(kvr_request_parser *parser) {
    kvr_buf_free(&parser->bytes);
    free(parser->headers.items);
    *parser = (kvr_request_parser){0};
}

/* Drops earlier requests and spent framing, so that neither can pile up. */
static void compact(kvr_request_parser *parser) {
    char *data = parser->bytes.data;
    size_t kept =
        parser->has_head ? parser->head_size + parser->body_size : parser->parsed - parser->start;
    if (kept == parser->parsed) {
        return;
    }
    size_t unread = parser->bytes.size - parser->parsed;
    if (parser->start > 0) {
        memmove(data, data + parser->start, kept);
        parser->head_moved = true;
    }
    memmove(data + kept, data + parser->parsed, unread);
    parser->start = 0;
    parser->parsed = kept;
    parser->bytes.size = kept + unread;
}

char *kvr_request_parser_room(kvr_request_parser *parser, size_t least, size_t *size) {
    compact(parser);
    size_t capacity = parser->bytes.capacity;
    char *room = kvr_buf_room(&parser->bytes, least);
    parser->head_moved |= parser->bytes.capacity != capacity;
    *size = room ? parser->bytes.capacity - parser->bytes.size - 1 : 0;
    return room;
}

static kvr_text bytes_from(const kvr_request_parser *parser, size_t offset) {
    return (kvr_text){parser->bytes.data + offset, parser->bytes.size - offset};
}

/* A client may also send "http://host/path", as it would to a forward proxy. */
static kvr_text without_origin(kvr_text target) {
    const char *end = target.data + target.size;
    const char *host = target.data[0] == '/' ? NULL : memmem(target.data, target.size, "://", 3);
    const char *path = host ? memchr(host + 3, '/', (size_t)(end - host - 3)) : NULL;
    return path ? (kvr_text){path, (size_t)(end - path)} : target;
}

/* `headers` must have room for the head's. */
static void show_head(kvr_request_parser *parser, const kvr_http_head *head) {
    kvr_text path = without_origin(head->target);
    kvr_text query = {0};
    const char *mark = memchr(path.data, '?', path.size);
    if (mark) {
        query = (kvr_text){mark + 1, (size_t)(path.data + path.size - mark - 1)};
        path.size -= query.size + 1;
    }
    for (uint32_t i = 0; i < head->header_count; i++) {
        parser->headers.items[i] = head->headers[i];
    }
    parser->request = (kvr_http_request){
        head->method, path, query, {parser->headers.items, head->header_count}, {"", 0}};
    parser->head_moved = false;
}

static void complete(kvr_request_parser *parser) {
    if (parser->head_moved) {
        kvr_http_head head;
        kvr_http_read_head(&head, true, bytes_from(parser, parser->start), 0);
        show_head(parser, &head);
    }
    parser->request.body =
        (kvr_text){parser->bytes.data + parser->start + parser->head_size, parser->body_size};
    parser->start = parser->parsed;
    parser->body_size = 0;
    parser->has_head = false;
}

static kvr_request_parser_result read_body(kvr_request_parser *parser, size_t max_body_bytes) {
    char *out = parser->bytes.data + parser->start + parser->head_size + parser->body_size;
    kvr_body_progress progress;
    kvr_read_result result =
        kvr_http_read_body(&parser->body, bytes_from(parser, parser->parsed), out, &progress);
    parser->parsed += progress.used;
    parser->body_size += progress.size;
    if (parser->body_size > max_body_bytes ||
        parser->body.left > max_body_bytes - parser->body_size) {
        return KVR_PARSED_BODY_TOO_LARGE;
    }
    if (result == KVR_READ_BAD) {
        parser->error = "a chunk of the body is badly framed";
        return KVR_PARSED_MALFORMED;
    }
    if (result == KVR_READ_MORE) {
        return KVR_PARSED_MORE;
    }
    complete(parser);
    return KVR_PARSED_REQUEST;
}

static bool expects_continue(const kvr_http_head *head) {
    kvr_text expect = kvr_http_header(kvr_http_head_headers(head), "expect");
    return !head->is_http10 && kvr_text_is_nocase(expect, "100-continue");
}

kvr_request_parser_result kvr_request_parser_next(kvr_request_parser *parser,
                                                  size_t max_body_bytes) {
    if (kvr_request_parser_is_empty(parser)) {
        return KVR_PARSED_MORE;
    }
    if (parser->has_head) {
        bool owes_continue = parser->owes_continue;
        parser->owes_continue = false;
        kvr_request_parser_result result = read_body(parser, max_body_bytes);
        return result == KVR_PARSED_MORE && owes_continue ? KVR_PARSED_CONTINUE : result;
    }
    kvr_http_head head;
    switch (kvr_http_read_head(&head, true, bytes_from(parser, parser->start),
                               parser->parsed - parser->start)) {
    case KVR_READ_MORE:
        parser->parsed = parser->bytes.size;
        return KVR_PARSED_MORE;
    case KVR_READ_BAD:
        parser->error = head.error;
        return KVR_PARSED_MALFORMED;
    case KVR_READ_TOO_LARGE:
        return KVR_PARSED_HEAD_TOO_LARGE;
    case KVR_READ_DONE:
        break;
    }
    if (!KVR_RESERVE(parser->headers, head.header_count)) {
        return KVR_PARSED_OUT_OF_MEMORY;
    }
    show_head(parser, &head);
    parser->has_head = true;
    parser->head_size = head.size;
    parser->is_http10 = head.is_http10;
    parser->keep_alive = head.keep_alive;
    parser->body = head.body;
    parser->parsed = parser->start + head.size;
    kvr_request_parser_result result = read_body(parser, max_body_bytes);
    parser->owes_continue = result == KVR_PARSED_MORE && expects_continue(&head);
    return result == KVR_PARSED_MORE ? KVR_PARSED_HEAD : result;
}
