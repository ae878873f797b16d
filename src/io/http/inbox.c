#include "io/http/inbox.h"

#include "core/base/text.h"

void kvr_inbox_clear(kvr_inbox *inbox) {
    kvr_buf_clear(&inbox->bytes);
    inbox->start = inbox->parsed = inbox->body_size = 0;
    inbox->has_head = false;
}

/* Drops earlier requests and spent framing, so that neither can pile up. */
static void compact(kvr_inbox *inbox) {
    char *data = inbox->bytes.data;
    size_t kept =
        inbox->has_head ? inbox->head.size + inbox->body_size : inbox->parsed - inbox->start;
    if (kept == inbox->parsed) {
        return;
    }
    size_t unread = inbox->bytes.size - inbox->parsed;
    if (inbox->start > 0) {
        memmove(data, data + inbox->start, kept);
        inbox->head_moved = true;
    }
    memmove(data + kept, data + inbox->parsed, unread);
    inbox->start = 0;
    inbox->parsed = kept;
    inbox->bytes.size = kept + unread;
}

char *kvr_inbox_room(kvr_inbox *inbox, size_t least, size_t *size) {
    compact(inbox);
    size_t capacity = inbox->bytes.capacity;
    char *room = kvr_buf_room(&inbox->bytes, least);
    inbox->head_moved |= inbox->bytes.capacity != capacity;
    *size = room ? inbox->bytes.capacity - inbox->bytes.size - 1 : 0;
    return room;
}

static kvr_text bytes_from(const kvr_inbox *inbox, size_t offset) {
    return (kvr_text){inbox->bytes.data + offset, inbox->bytes.size - offset};
}

/* A client may also send "http://host/path", as it would to a forward proxy. */
static kvr_text without_origin(kvr_text target) {
    const char *end = target.data + target.size;
    const char *host = target.data[0] == '/' ? NULL : memmem(target.data, target.size, "://", 3);
    const char *path = host ? memchr(host + 3, '/', (size_t)(end - host - 3)) : NULL;
    return path ? (kvr_text){path, (size_t)(end - path)} : target;
}

static void complete(kvr_inbox *inbox) {
    kvr_http_head *head = &inbox->head;
    if (inbox->head_moved) {
        kvr_http_read_head(head, true, bytes_from(inbox, inbox->start), 0);
    }
    kvr_text path = without_origin(head->target);
    kvr_text query = {0};
    const char *mark = memchr(path.data, '?', path.size);
    if (mark) {
        query = (kvr_text){mark + 1, (size_t)(path.data + path.size - mark - 1)};
        path.size -= query.size + 1;
    }
    kvr_text body = {inbox->bytes.data + inbox->start + head->size, inbox->body_size};
    inbox->request =
        (kvr_http_request){head->method, path, query, kvr_http_head_headers(head), body};
    inbox->start = inbox->parsed;
    inbox->body_size = 0;
    inbox->has_head = false;
}

static kvr_inbox_result read_body(kvr_inbox *inbox, size_t max_body_bytes) {
    char *out = inbox->bytes.data + inbox->start + inbox->head.size + inbox->body_size;
    kvr_body_progress progress;
    kvr_read_result result =
        kvr_http_read_body(&inbox->body, bytes_from(inbox, inbox->parsed), out, &progress);
    inbox->parsed += progress.used;
    inbox->body_size += progress.size;
    if (inbox->body_size > max_body_bytes || inbox->body.left > max_body_bytes - inbox->body_size) {
        return KVR_INBOX_BODY_TOO_LARGE;
    }
    if (result == KVR_READ_BAD) {
        inbox->head.mistake = "a chunk of the body is badly framed";
        return KVR_INBOX_MALFORMED;
    }
    if (result == KVR_READ_MORE) {
        return KVR_INBOX_MORE;
    }
    complete(inbox);
    return KVR_INBOX_REQUEST;
}

static bool expects_continue(const kvr_http_head *head) {
    kvr_text expect = kvr_http_header(kvr_http_head_headers(head), "expect");
    return !head->old && kvr_text_is_nocase(expect, "100-continue");
}

kvr_inbox_result kvr_inbox_next(kvr_inbox *inbox, size_t max_body_bytes) {
    if (kvr_inbox_is_empty(inbox)) {
        return KVR_INBOX_MORE;
    }
    if (inbox->has_head) {
        return read_body(inbox, max_body_bytes);
    }
    switch (kvr_http_read_head(&inbox->head, true, bytes_from(inbox, inbox->start),
                               inbox->parsed - inbox->start)) {
    case KVR_READ_MORE:
        inbox->parsed = inbox->bytes.size;
        return KVR_INBOX_MORE;
    case KVR_READ_BAD:
        return KVR_INBOX_MALFORMED;
    case KVR_READ_TOO_LARGE:
        return KVR_INBOX_HEAD_TOO_LARGE;
    case KVR_READ_DONE:
        break;
    }
    inbox->has_head = true;
    inbox->head_moved = false;
    inbox->body = inbox->head.body;
    inbox->parsed = inbox->start + inbox->head.size;
    kvr_inbox_result result = read_body(inbox, max_body_bytes);
    return result == KVR_INBOX_MORE && expects_continue(&inbox->head) ? KVR_INBOX_CONTINUE : result;
}
