#include "io/http/response.h"

static bool fail(kvr_http_response *response, kvr_fetch_result result, const char *failure) {
    *response = (kvr_http_response){.result = result, .failure = failure, .last = true};
    return true;
}

static bool out_of_memory(kvr_http_response *response) {
    return fail(response, KVR_FETCH_EXHAUSTED, "out of memory");
}

static void show_head(const kvr_http_head *head, kvr_http_response *response) {
    response->first = true;
    response->status = head->status;
    response->headers = kvr_http_head_headers(head);
    response->length = head->body.left;
}

static bool finish_whole(kvr_response_reader *reader, kvr_http_head *head,
                         kvr_http_response *response) {
    kvr_text all = kvr_buf_text(&reader->held);
    kvr_http_read_head(head, false, all, 0);
    show_head(head, response);
    response->body = (kvr_text){all.data + reader->head_size, all.size - reader->head_size};
    return true;
}

/* Joins the body's bytes in place. False if it has put a failure in `response`. */
static bool read_piece(kvr_response_reader *reader, char *bytes, size_t size,
                       kvr_http_response *response) {
    kvr_body_progress progress;
    kvr_read_result result =
        kvr_http_read_body(&reader->body, (kvr_text){bytes, size}, bytes, &progress);
    if (result == KVR_READ_BAD) {
        return !fail(response, KVR_FETCH_BROKEN, "a chunk of the reply is badly framed");
    }
    size_t room = reader->max_body_bytes - reader->body_size;
    if (!reader->streamed && (progress.size > room || reader->body.left > room - progress.size)) {
        return !fail(response, KVR_FETCH_TOO_LARGE, "the reply is too large");
    }
    reader->body_size += progress.size;
    reader->keep_alive &= progress.used == size;
    response->body = (kvr_text){bytes, progress.size};
    response->last = result == KVR_READ_DONE;
    return true;
}

static bool read_more_body(kvr_response_reader *reader, char *bytes, size_t size,
                           kvr_http_head *head, kvr_http_response *response) {
    if (size == 0 && reader->body.framing != KVR_FRAMED_BY_CLOSE) {
        return fail(response, KVR_FETCH_BROKEN, "the reply was cut short");
    }
    if (!read_piece(reader, bytes, size, response)) {
        return true;
    }
    response->last |= size == 0;
    if (reader->streamed) {
        kvr_buf_free(&reader->held);
        return response->last || response->body.size > 0;
    }
    kvr_buf_add(&reader->held, response->body.data, response->body.size);
    if (reader->held.failed) {
        return out_of_memory(response);
    }
    return response->last && finish_whole(reader, head, response);
}

/* Keeps `size` bytes for the next read. They may already be in `held`. */
static bool hold(kvr_response_reader *reader, const char *bytes, size_t size,
                 kvr_http_response *response) {
    if (reader->held.size > 0) {
        memmove(reader->held.data, bytes, size);
        reader->held.size = size;
        return false;
    }
    kvr_buf_add(&reader->held, bytes, size);
    return reader->held.failed && out_of_memory(response);
}

static bool begin_body(kvr_response_reader *reader, char *bytes, size_t size, kvr_http_head *head,
                       kvr_http_response *response) {
    if (reader->head_only || head->status == KVR_HTTP_NO_CONTENT ||
        head->status == KVR_HTTP_NOT_MODIFIED) {
        head->body = (kvr_http_body){.framing = KVR_FRAMED_BY_LENGTH};
    }
    reader->has_head = true;
    reader->head_size = head->size;
    reader->body = head->body;
    reader->keep_alive = head->keep_alive && head->body.framing != KVR_FRAMED_BY_CLOSE;
    if (!read_piece(reader, bytes + head->size, size - head->size, response)) {
        return true;
    }
    if (!reader->streamed && !response->last) {
        return hold(reader, bytes, head->size + response->body.size, response);
    }
    show_head(head, response);
    return true;
}

static bool read_head(kvr_response_reader *reader, char *bytes, size_t size, size_t seen,
                      kvr_http_head *head, kvr_http_response *response) {
    for (;; seen = 0) {
        kvr_read_result result = kvr_http_read_head(head, false, (kvr_text){bytes, size}, seen);
        if (result == KVR_READ_MORE) {
            return hold(reader, bytes, size, response);
        }
        if (result != KVR_READ_DONE || head->status < KVR_HTTP_CONTINUE ||
            head->status == KVR_HTTP_SWITCHING_PROTOCOLS) {
            return fail(response, KVR_FETCH_BROKEN, "the reply's head is not valid HTTP/1");
        }
        if (head->status >= KVR_HTTP_OK) {
            return begin_body(reader, bytes, size, head, response);
        }
        bytes += head->size; /* an interim reply, such as 100 Continue */
        size -= head->size;
    }
}

bool kvr_response_read(kvr_response_reader *reader, char *bytes, size_t size, kvr_http_head *head,
                       kvr_http_response *response) {
    *response = (kvr_http_response){0};
    if (reader->has_head) {
        return read_more_body(reader, bytes, size, head, response);
    }
    if (size == 0) {
        return fail(response, KVR_FETCH_BROKEN, "the connection closed before a reply");
    }
    size_t seen = reader->held.size;
    if (seen == 0) {
        return read_head(reader, bytes, size, 0, head, response);
    }
    kvr_buf_add(&reader->held, bytes, size);
    if (reader->held.failed) {
        return out_of_memory(response);
    }
    return read_head(reader, reader->held.data, reader->held.size, seen, head, response);
}
