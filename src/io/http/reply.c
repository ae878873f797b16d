#include <assert.h>
#include <strings.h>

#include "core/base/clock.h"
#include "io/http/connection.h"

enum { JOINED_BODY_BYTES = 4096 };

static bool has_body(int status) {
    return status != KVR_HTTP_NO_CONTENT && status != KVR_HTTP_NOT_MODIFIED;
}

static bool has_date(kvr_text lines) {
    for (size_t at = 0; at + strlen("date:") < lines.size;) {
        if (strncasecmp(lines.data + at, "date:", strlen("date:")) == 0) {
            return true;
        }
        const char *end = memchr(lines.data + at, '\n', lines.size - at);
        at = end ? (size_t)(end - lines.data) + 1 : lines.size;
    }
    return false;
}

/* The program never leaves the "C" locale, whose names of days and months are HTTP's. */
static const char *date_line(kvr_http_shard *shard) {
    time_t now = time(NULL);
    struct tm fields;
    if (now != shard->dated && gmtime_r(&now, &fields)) {
        shard->dated = now;
        strftime(shard->date_line, sizeof shard->date_line, "Date: %a, %d %b %Y %H:%M:%S GMT\r\n",
                 &fields);
    }
    return shard->date_line;
}

static void put_head(kvr_http_call *call, const kvr_http_reply *reply, bool is_sized,
                     uint64_t length) {
    kvr_buf *out = &call->shard->head;
    call->head_only |= !has_body(reply->status);
    call->chunked = !is_sized && !call->is_http10 && has_body(reply->status);
    call->keep_alive &= !call->shard->draining && (is_sized || !call->is_http10);
    kvr_buf_puts(out, "HTTP/1.1 ");
    kvr_buf_put_u64(out, (uint64_t)reply->status);
    kvr_buf_puts(out, " ");
    kvr_buf_puts(out, kvr_http_reason(reply->status));
    kvr_buf_puts(out, "\r\n");
    kvr_buf_puts(out, has_date(reply->headers) ? "" : date_line(call->shard));
    if (reply->content_type) {
        kvr_buf_puts(out, "Content-Type: ");
        kvr_buf_puts(out, reply->content_type);
        kvr_buf_puts(out, "\r\n");
    }
    kvr_buf_add(out, reply->headers.data, reply->headers.size);
    if (call->chunked) {
        kvr_buf_puts(out, "Transfer-Encoding: chunked\r\n");
    } else if (is_sized && has_body(reply->status)) {
        kvr_http_put_number(out, "Content-Length", length);
    }
    if (!call->keep_alive || call->is_http10) {
        kvr_buf_puts(out,
                     call->keep_alive ? "Connection: keep-alive\r\n" : "Connection: close\r\n");
    }
    kvr_buf_puts(out, "\r\n");
}

static void put_chunk_size(kvr_buf *out, size_t size) {
    char line[] = "0000000000000000\r\n";
    char *first = strchr(line, '\r');
    for (; size > 0; size >>= 4) {
        *--first = "0123456789abcdef"[size & 15];
    }
    kvr_buf_puts(out, first);
}

/* Sends any head that was put, and `piece`, in one write. */
static void write_piece(kvr_http_call *call, kvr_text piece, bool is_last) {
    kvr_buf *head = &call->shard->head;
    const char *tail = "";
    if (call->head_only) {
        piece.size = 0;
    } else if (call->chunked && piece.size > 0) {
        put_chunk_size(head, piece.size);
        tail = is_last ? "\r\n0\r\n\r\n" : "\r\n";
    } else if (call->chunked && is_last) {
        tail = "0\r\n\r\n";
    }
    /* Copying a little costs less than having the kernel gather it. */
    if (piece.size <= JOINED_BODY_BYTES) {
        kvr_buf_add(head, piece.data, piece.size);
        kvr_buf_puts(head, tail);
        piece.size = 0;
        tail = "";
    }
    bool was_behind = kvr_conn_is_behind(&call->conn);
    call->conn.broken |= head->failed;
    kvr_conn_write(&call->conn, (kvr_text[]){kvr_buf_text(head), piece, {tail, strlen(tail)}}, 3);
    kvr_buf_clear(head);
    if (!was_behind && (is_last || kvr_conn_is_behind(&call->conn))) {
        call->since_s = kvr_now_s();
    }
}

void kvr_http_watch(kvr_http_call *call, kvr_http_watcher watcher) {
    call->watcher = watcher;
}

void kvr_http_respond(kvr_http_call *call, const kvr_http_reply *reply) {
    assert(call->state == KVR_CALL_OPEN);
    put_head(call, reply, true, reply->body.size);
    kvr_http_end(call, reply->body);
}

bool kvr_http_begin(kvr_http_call *call, const kvr_http_reply *reply) {
    assert(call->state == KVR_CALL_OPEN);
    put_head(call, reply, reply->length > 0, reply->length);
    call->state = KVR_CALL_STREAMING;
    call->reset = call->is_http10 && reply->length == 0;
    return kvr_http_send(call, reply->body);
}

bool kvr_http_send(kvr_http_call *call, kvr_text piece) {
    assert(call->state == KVR_CALL_STREAMING);
    write_piece(call, piece, false);
    kvr_connection_settle(call);
    return !kvr_conn_is_behind(&call->conn) && !call->conn.broken;
}

void kvr_http_end(kvr_http_call *call, kvr_text piece) {
    write_piece(call, piece, true);
    call->reset = false;
    call->state = call->keep_alive && call->shard->idle_s > 0 ? KVR_CALL_READING : KVR_CALL_CLOSING;
    kvr_connection_settle(call);
}

void kvr_http_abort(kvr_http_call *call) {
    call->since_s = kvr_now_s();
    call->state = KVR_CALL_CLOSING;
    kvr_connection_settle(call);
}
