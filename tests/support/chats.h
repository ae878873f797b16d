/* chats.h: conversations as text and as tokens, and an engine that caches them and echoes tags. */
#ifndef KVR_SUPPORT_CHATS_H
#define KVR_SUPPORT_CHATS_H

#include "core/base/array.h"
#include "kvroute.h"

enum { CHAT_PIECES = 64, CHAT_BLOCK = 16, CHAT_IMAGE_TOKENS = 100 };

/* A piece is `words` words that depend only on its seed, each one token. */
typedef struct {
    kvr_piece_kind kind;
    uint32_t seed;
    uint32_t words;
} chat_piece;

typedef struct {
    chat_piece pieces[CHAT_PIECES];
    uint32_t count;
    const char *salt;
    const char *session; /* the client's own */
} conversation;

conversation chat_with(conversation chat, kvr_piece_kind kind, uint32_t seed, uint32_t words);

/* Adds a reply that is not what the engine generated, and a user's message. */
conversation chat_next_turn(conversation chat, uint32_t seed, uint32_t words);

kvr_digest *chat_digest(const conversation *chat);

typedef struct {
    uint64_t hash;
    uint64_t used;
} cached_block;

/* Zero it, and set `worker`. */
typedef struct {
    kvr_worker *worker;
    KVR_ARRAY(cached_block) blocks;
    uint64_t clock;
    uint32_t capacity;    /* in blocks; 0 is no limit */
    uint32_t step_blocks; /* for each prefill step; 0 is all */
    uint32_t reply_words; /* they are those of the seed 1 */
    uint32_t first_token; /* as a template that prints the time has */
    uint32_t cue_token;   /* if set, it ends a prompt, and is missing from the next turn's */
    bool keeps_reasoning;
    bool no_echo;
    bool muted; /* its events are lost */
} chat_engine;

typedef KVR_ARRAY(uint32_t) chat_tokens;

/* The caller frees the items. */
chat_tokens chat_render(const chat_engine *engine, const conversation *chat);

/* Caches the prompt and then a reply, sends their events, and returns the hit in tokens. */
uint32_t chat_serve(chat_engine *engine, const conversation *chat, const char *session_id);

/* Evicts the least recently used blocks, the end of a prompt first, until so many are left. */
void chat_evict(chat_engine *engine, uint32_t blocks_left);
void chat_engine_free(chat_engine *engine);

/* A request that was routed by its text. */
typedef struct {
    kvr_candidate chosen;
    uint32_t prompt_tokens;
    uint64_t reservation_id;
    kvr_digest *digest;
    kvr_tag tag;
} chat_try;

/* Routes to that worker alone, with `tokens` unless NULL. It books the load if `reserve`. */
chat_try chat_route(kvr_router *router, kvr_worker *worker, const conversation *chat,
                    const chat_tokens *tokens, bool reserve);

/* Finishes the reservation, if there is one, and frees the digest. */
void chat_finish(kvr_router *router, chat_try *sent);

#endif
