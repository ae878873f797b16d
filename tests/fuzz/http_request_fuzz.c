/* A client's bytes: the same requests come out however they are cut, and one that is passed on
 * reads as one request with the same headers. */
#include "core/base/array.h"
#include "core/base/text.h"
#include "io/http/request_parser.h"
#include "support/fuzzing.h"

enum { MAX_BODY_BYTES = 2048 };

static void put_request(kvr_buf *out, kvr_http_headers headers) {
    kvr_buf_puts(out, "POST / HTTP/1.1\r\n");
    kvr_http_forward_headers(out, headers, (const char *const[]){NULL});
    kvr_buf_puts(out, "\r\n");
}

static void check_passed_on(const kvr_http_request *request) {
    static kvr_http_head head;
    kvr_buf sent = {0};
    kvr_buf again = {0};
    put_request(&sent, request->headers);
    if (sent.size < KVR_HTTP_MAX_HEAD_BYTES) {
        REQUIRE(kvr_http_read_head(&head, true, kvr_buf_text(&sent), 0) == KVR_READ_DONE);
        REQUIRE(head.size == sent.size);
        REQUIRE(head.body.framing == KVR_FRAMED_BY_LENGTH && head.body.left == 0);
        put_request(&again, kvr_http_head_headers(&head));
        REQUIRE(kvr_text_equal(kvr_buf_text(&sent), kvr_buf_text(&again)));
    }
    kvr_buf_free(&sent);
    kvr_buf_free(&again);
}

static void record(kvr_buf *out, const kvr_http_request *request) {
    REQUIRE(request->body.size <= MAX_BODY_BYTES);
    for (size_t i = 0; i < request->path.size + request->query.size; i++) {
        REQUIRE(!strchr(" \r\n", request->path.data[i]));
    }
    kvr_buf_printf(out, "%s %.*s %.*s %zu\n", request->method, KVR_TEXT_ARG(request->path),
                   KVR_TEXT_ARG(request->query), request->body.size);
    put_request(out, request->headers);
    kvr_buf_add(out, request->body.data, request->body.size);
    check_passed_on(request);
}

static kvr_buf read_in_pieces(kvr_text input, size_t piece) {
    static kvr_request_parser parser;
    kvr_buf requests = {0};
    kvr_request_parser_result result = KVR_PARSED_MORE;
    for (size_t at = 0; at < input.size && result < KVR_PARSED_MALFORMED; at += piece) {
        size_t size = KVR_MIN(piece, input.size - at);
        size_t room;
        REQUIRE(kvr_request_parser_room(&parser, size, &room) && room >= size);
        kvr_buf_add(&parser.bytes, input.data + at, size);
        while ((result = kvr_request_parser_next(&parser, MAX_BODY_BYTES)) <= KVR_PARSED_HEAD) {
            if (result == KVR_PARSED_REQUEST) {
                record(&requests, &parser.request);
            }
        }
    }
    REQUIRE(result != KVR_PARSED_MALFORMED || parser.error);
    kvr_request_parser_free(&parser);
    return requests;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text input = {(const char *)data, size};
    kvr_buf whole = read_in_pieces(input, size);
    kvr_buf cut = read_in_pieces(input, piece_size(size));
    REQUIRE(kvr_text_equal(kvr_buf_text(&whole), kvr_buf_text(&cut)));
    kvr_buf_free(&whole);
    kvr_buf_free(&cut);
    return 0;
}
