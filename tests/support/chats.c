#include "support/chats.h"

#include <stdlib.h>

#include "core/base/buf.h"
#include "core/base/hash.h"
#include "core/base/text.h"

enum { IMAGE_TOKEN = 9, REPLY_SEED = 1 };

#define PUSH(array, ...) (KVR_PUSH(array, __VA_ARGS__) ? (void)0 : abort())

conversation chat_with(conversation chat, kvr_piece_kind kind, uint32_t seed, uint32_t words) {
    chat.pieces[chat.count++] = (chat_piece){kind, seed, words};
    return chat;
}

conversation chat_next_turn(conversation chat, uint32_t seed, uint32_t words) {
    return chat_with(chat_with(chat, KVR_PIECE_REPLY, ~seed, 10), KVR_PIECE_USER, seed, words);
}

static uint32_t word(uint32_t seed, uint32_t at) {
    return 10000 + (uint32_t)(kvr_hash_pair(seed, at) % 90000);
}

kvr_digest *chat_digest(const conversation *chat) {
    kvr_buf texts[CHAT_PIECES] = {0};
    kvr_piece pieces[CHAT_PIECES];
    for (uint32_t i = 0; i < chat->count; i++) {
        for (uint32_t at = 0; at < chat->pieces[i].words; at++) {
            kvr_buf_printf(&texts[i], "%u ", word(chat->pieces[i].seed, at));
        }
        pieces[i] = (kvr_piece){kvr_buf_text(&texts[i]), .kind = chat->pieces[i].kind};
    }
    kvr_digest *digest = kvr_digest_new(&(kvr_digest_config){
        sizeof(kvr_digest_config), pieces, chat->count, .cache_salt = kvr_text_of(chat->salt),
        .session_id = kvr_text_of(chat->session)});
    for (uint32_t i = 0; i < chat->count; i++) {
        kvr_buf_free(&texts[i]);
    }
    return digest;
}

/* `images` gets, for each token, the seed of the image that it belongs to, or 0. */
static chat_tokens render(const chat_engine *engine, const conversation *chat,
                          chat_tokens *images) {
    uint32_t last_user = 0;
    for (uint32_t i = 0; i < chat->count; i++) {
        last_user = chat->pieces[i].kind == KVR_PIECE_USER ? i : last_user;
    }
    chat_tokens tokens = {0};
    PUSH(tokens, engine->first_token);
    for (uint32_t i = 0; i < chat->count; i++) {
        chat_piece piece = chat->pieces[i];
        if (piece.kind == KVR_PIECE_REASONING && i < last_user && !engine->keeps_reasoning) {
            continue;
        }
        bool is_image = piece.kind == KVR_PIECE_MEDIA;
        PUSH(tokens, piece.kind == KVR_PIECE_REASONING ? KVR_PIECE_REPLY : piece.kind);
        for (uint32_t at = 0; at < (is_image ? CHAT_IMAGE_TOKENS : piece.words); at++) {
            while (images->count <= tokens.count) {
                uint32_t image = is_image && images->count == tokens.count ? piece.seed : 0;
                PUSH(*images, image);
            }
            PUSH(tokens, is_image ? IMAGE_TOKEN : word(piece.seed, at));
        }
    }
    PUSH(tokens, engine->cue_token > 0 ? engine->cue_token : KVR_PIECE_REPLY);
    return tokens;
}

chat_tokens chat_render(const chat_engine *engine, const conversation *chat) {
    chat_tokens images = {0};
    chat_tokens tokens = render(engine, chat, &images);
    free(images.items);
    return tokens;
}

/* ---- The engine ---- */

static void publish(const chat_engine *engine, kvr_event event) {
    if (!engine->muted) {
        kvr_worker_apply(engine->worker, &(kvr_batch){.events = &event, .event_count = 1}, NULL);
    }
}

static cached_block *find_block(const chat_engine *engine, uint64_t hash) {
    for (size_t i = 0; i < engine->blocks.count; i++) {
        if (engine->blocks.items[i].hash == hash) {
            return &engine->blocks.items[i];
        }
    }
    return NULL;
}

static int newest_first(const void *a, const void *b) {
    return ((const cached_block *)a)->used < ((const cached_block *)b)->used ? 1 : -1;
}

void chat_evict(chat_engine *engine, uint32_t blocks_left) {
    if (engine->blocks.count > blocks_left) {
        qsort(engine->blocks.items, engine->blocks.count, sizeof(cached_block), newest_first);
    }
    while (engine->blocks.count > blocks_left) {
        const uint64_t *hash = &engine->blocks.items[--engine->blocks.count].hash;
        publish(engine, (kvr_event){.type = KVR_EVENT_REMOVED, .hashes = hash, .hash_count = 1});
    }
}

/* One request's blocks. */
typedef struct {
    kvr_event store; /* the fields that all its stores share */
    chat_tokens tokens;
    KVR_ARRAY(uint64_t) hashes;
    KVR_ARRAY(uint32_t) images; /* by block */
} sequence;

static void store(const chat_engine *engine, const sequence *all, uint32_t first, uint32_t count) {
    kvr_event event = all->store;
    event.hashes = all->hashes.items + first;
    event.hash_count = count;
    event.tokens = all->tokens.items + (size_t)first * CHAT_BLOCK;
    event.token_count = count * CHAT_BLOCK;
    event.has_parent = first > 0;
    event.parent = first > 0 ? all->hashes.items[first - 1] : 0;
    kvr_buf keys = {0}; /* msgpack: for each block nil, or a list of one 8-bit number */
    kvr_buf_add(&keys, (uint8_t[]){0xdc, (uint8_t)(count >> 8), (uint8_t)count}, 3);
    for (uint32_t i = 0; i < count; i++) {
        uint8_t image = (uint8_t)all->images.items[first + i];
        kvr_buf_add(&keys, (uint8_t[]){image ? 0x91 : 0xc0, 0xcc, image}, image ? 3 : 1);
        event.opaque_count += image || event.opaque_count > 0;
    }
    event.extra_keys = kvr_buf_text(&keys);
    publish(engine, event);
    kvr_buf_free(&keys);
}

static sequence generate(const chat_engine *engine, const conversation *chat) {
    chat_tokens images = {0};
    sequence all = {
        {KVR_EVENT_STORED, .block_size = CHAT_BLOCK, .cache_salt = kvr_text_of(chat->salt)},
        .tokens = render(engine, chat, &images)};
    for (uint32_t at = 0; at < engine->reply_words; at++) {
        PUSH(all.tokens, word(REPLY_SEED, at));
    }
    uint64_t hash = kvr_text_hash(all.store.cache_salt, (uintptr_t)engine);
    for (size_t start = 0; start + CHAT_BLOCK <= all.tokens.count; start += CHAT_BLOCK) {
        uint32_t image = 0;
        for (size_t at = start; at < start + CHAT_BLOCK && at < images.count; at++) {
            image = KVR_MAX(image, images.items[at]);
        }
        hash = kvr_hash(all.tokens.items + start, CHAT_BLOCK * sizeof(uint32_t), hash + image);
        PUSH(all.hashes, hash);
        PUSH(all.images, image);
    }
    free(images.items);
    return all;
}

uint32_t chat_serve(chat_engine *engine, const conversation *chat, const char *session_id) {
    sequence all = generate(engine, chat);
    all.store.session_id = kvr_text_of(engine->no_echo ? NULL : session_id);
    uint32_t total = (uint32_t)all.hashes.count;
    uint32_t prompt = (uint32_t)(all.tokens.count - engine->reply_words) / CHAT_BLOCK;
    uint32_t hit = 0;
    while (hit < prompt && all.hashes.items && find_block(engine, all.hashes.items[hit])) {
        hit++;
    }
    for (uint32_t at = hit, count; at < total; at += count) {
        uint32_t step = engine->step_blocks > 0 ? engine->step_blocks : prompt;
        count = at < prompt ? KVR_MIN(prompt - at, step) : 1;
        if (at >= prompt && find_block(engine, all.hashes.items[at])) {
            break; /* the same reply again; a real engine would keep a second copy */
        }
        store(engine, &all, at, count);
        for (uint32_t i = at; i < at + count; i++) {
            PUSH(engine->blocks, (cached_block){.hash = all.hashes.items[i]});
        }
    }
    for (uint32_t at = total; at-- > 0;) {
        cached_block *block = find_block(engine, all.hashes.items[at]);
        if (block) {
            block->used = ++engine->clock;
        }
    }
    chat_evict(engine, engine->capacity > 0 ? engine->capacity : UINT32_MAX);
    free(all.tokens.items);
    free(all.hashes.items);
    free(all.images.items);
    return hit * CHAT_BLOCK;
}

void chat_engine_free(chat_engine *engine) {
    free(engine->blocks.items);
    *engine = (chat_engine){0};
}

/* ---- Routing ---- */

static uint32_t offer_target(void *target, kvr_phase phase, const kvr_target **targets) {
    (void)phase;
    *targets = target;
    return 1;
}

chat_try chat_route(kvr_router *router, kvr_worker *worker, const conversation *chat,
                    const chat_tokens *tokens, bool reserve) {
    chat_try sent = {.digest = chat_digest(chat)};
    kvr_target target = {worker, true};
    kvr_job_config config = {sizeof config, &target, .targets = offer_target, .dry_run = !reserve};
    kvr_job_prompt prompt = {sizeof prompt, kvr_text_of("m"), .digest = sent.digest,
                             .prompt = {.tokens = tokens ? tokens->items : NULL,
                                        .token_count = tokens ? (uint32_t)tokens->count : 0,
                                        .cache_salt = kvr_text_of(chat->salt)}};
    kvr_place_options options = {sizeof options, .no_hold = true, .no_expiry = true};
    kvr_job *job = NULL;
    kvr_placement placement;
    if (sent.digest && kvr_job_begin(router, &config, &job, &(kvr_job_refusal){0}) == KVR_OK &&
        kvr_job_set_prompt(job, &prompt) == KVR_OK &&
        kvr_job_place(job, &options, &placement) == KVR_OK) {
        sent.chosen = *placement.decision.chosen;
        sent.prompt_tokens = placement.decision.prompt_tokens;
        sent.reservation_id = placement.decision.reservation_id;
        kvr_digest_tag(sent.digest, sent.reservation_id, &sent.tag);
        kvr_router_start(router, sent.reservation_id);
    }
    if (job) {
        kvr_job_detach(job);
    }
    return sent;
}

void chat_finish(kvr_router *router, chat_try *sent) {
    kvr_router_finish(router, sent->reservation_id, NULL);
    kvr_digest_free(sent->digest);
    sent->digest = NULL;
}
