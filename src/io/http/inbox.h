/* inbox.h: a client's bytes on their way to being whole requests. It touches no socket.
 *
 *     | earlier requests | head | body, its chunks joined | spent framing | unread |
 *                        start                                           parsed                */
#ifndef KVR_HTTP_INBOX_H
#define KVR_HTTP_INBOX_H

#include "io/http/message.h"
#include "io/http/server.h"

typedef enum {
    KVR_INBOX_REQUEST,
    KVR_INBOX_MORE,
    KVR_INBOX_CONTINUE,  /* as MORE, but the client first wants "100 Continue" */
    KVR_INBOX_MALFORMED, /* see `head.mistake` */
    KVR_INBOX_HEAD_TOO_LARGE,
    KVR_INBOX_BODY_TOO_LARGE
} kvr_inbox_result;

/* Zeroed, it is empty. */
typedef struct {
    kvr_buf bytes;
    size_t start;
    size_t parsed;
    size_t body_size;
    bool has_head;
    bool head_moved;
    kvr_http_body body;
    kvr_http_request request;
    kvr_http_head head;
} kvr_inbox;

/* Returns room for at least `least` more bytes, and in `size` how much it is, or NULL. Add what
 * you put there to `bytes.size`. It ends the life of `request`. */
char *kvr_inbox_room(kvr_inbox *inbox, size_t least, size_t *size);

/* Reads on. After KVR_INBOX_REQUEST, `request` and `head` are set, and the next call starts on the
 * next request. */
kvr_inbox_result kvr_inbox_next(kvr_inbox *inbox, size_t max_body_bytes);

static inline bool kvr_inbox_is_empty(const kvr_inbox *inbox) {
    return inbox->start == inbox->bytes.size;
}

/* Empties it, and keeps its memory. */
void kvr_inbox_clear(kvr_inbox *inbox);

#endif
