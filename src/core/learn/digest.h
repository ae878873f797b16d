/* digest.h: a request's text as marks, and the tags that name it.
 *
 * A mark is the chained hash of all the text up to some point. There is one at the end of each
 * piece, and more inside long pieces, about 3% apart. Two texts share a mark only if they are
 * equal up to it. */
#ifndef KVR_CORE_LEARN_DIGEST_H
#define KVR_CORE_LEARN_DIGEST_H

#include "core/base/array.h"
#include "kvroute.h"

/* How much text lies before some point. */
typedef struct {
    uint32_t bytes;
    uint32_t media; /* images and the like, which add no bytes */
} kvr_text_size;

typedef struct {
    uint64_t key;
    kvr_text_size size;
    bool ends_piece;
    bool before_reply;    /* the next piece is the assistant's */
    bool after_reasoning; /* there has been reasoning since the last user's turn */
} kvr_mark;

struct kvr_digest {
    KVR_ARRAY(kvr_mark) marks;
    /* The first mark of the last piece, user's piece and assistant's turn; 0 if there is none. */
    size_t last_piece;
    size_t last_user;
    size_t last_reply;
    uint64_t session; /* the hash of the client's own id, or 0 */
    uint32_t uses;

    uint32_t prompt_tokens; /* as the engine counted them, or 0 */
    uint32_t estimated_tokens;
    kvr_digest_info info;
    bool taught; /* its tokens have been learned */
};

/* A mark of all zeros if there is no text. */
static inline kvr_mark kvr_digest_end(const kvr_digest *digest) {
    return digest->marks.count > 0 ? digest->marks.items[digest->marks.count - 1] : (kvr_mark){0};
}

/* Whether a later user's turn may have made the template drop reasoning before mark `at`. */
static inline bool kvr_digest_may_drop(const kvr_digest *digest, size_t at) {
    return digest->marks.items[at].after_reasoning && at < digest->last_user;
}

/* No store will teach its text. Its tokens can, unless it has images or the like. */
static inline void kvr_digest_want_tokens(kvr_digest *digest) {
    digest->info.wants_tokens =
        digest->marks.count > 0 && kvr_digest_end(digest).size.media == 0 && !digest->taught;
}

/* Never 0. */
uint64_t kvr_session_hash(kvr_text session_id);

/* False unless `session_id` is a whole, well-formed tag. */
bool kvr_tag_read(kvr_text session_id, uint64_t *text_key, uint64_t *reservation_id);

#endif
