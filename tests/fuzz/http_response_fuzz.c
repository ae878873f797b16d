/* A server's bytes: the same response comes out however they are cut, streamed or not. */
#include "core/base/array.h"
#include "core/base/text.h"
#include "io/http/response.h"
#include "support/fuzzing.h"

typedef struct {
    bool ok;
    int status;
    uint32_t header_count;
    kvr_buf body;
} outcome;

static void take(outcome *result, const kvr_http_response *response) {
    if (response->first) {
        REQUIRE(result->status == 0);
        result->status = response->status;
        result->header_count = response->headers.count;
    }
    kvr_buf_add(&result->body, response->body.data, response->body.size);
    result->ok = response->last && !response->failure;
    REQUIRE(response->failure ? response->last : result->status >= 200);
}

/* The last piece is empty, for the connection's close. */
static outcome read_in_pieces(kvr_text input, size_t piece, bool streamed) {
    static kvr_http_head head;
    kvr_response_reader reader = {.streamed = streamed, .max_body_bytes = SIZE_MAX};
    outcome result = {0};
    kvr_http_response response = {0};
    for (size_t at = 0; !response.last;) {
        size_t size = KVR_MIN(piece, input.size - at);
        char *bytes = kvr_text_dup((kvr_text){input.data + at, size});
        at += size;
        if (kvr_response_read(&reader, bytes, size, &head, &response)) {
            take(&result, &response);
        }
        REQUIRE(size > 0 || response.last);
        free(bytes);
    }
    kvr_buf_free(&reader.held);
    return result;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text input = {(const char *)data, size};
    outcome whole = read_in_pieces(input, size, false);
    for (int streamed = 0; streamed <= 1; streamed++) {
        outcome cut = read_in_pieces(input, piece_size(size), streamed);
        REQUIRE(cut.ok == whole.ok);
        if (whole.ok) {
            REQUIRE(cut.status == whole.status && cut.header_count == whole.header_count);
            REQUIRE(kvr_text_equal(kvr_buf_text(&cut.body), kvr_buf_text(&whole.body)));
        }
        kvr_buf_free(&cut.body);
    }
    kvr_buf_free(&whole.body);
    return 0;
}
