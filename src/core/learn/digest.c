#include "core/learn/digest.h"

#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/learn/model.h"

enum {
    MIN_STEP_BYTES = 256,
    STEPS_PER_DOUBLING = 32,
    /* An early mark in the first pieces shows how soon chats part after a shared system prompt. */
    EARLY_MARK_BYTES = 64,
    EARLY_MARK_PIECES = 4
};

/* ---- Marks ---- */

static size_t step_after(uint32_t bytes) {
    size_t power = (size_t)1 << (31 - __builtin_clz(bytes | 1));
    return KVR_MAX(power / STEPS_PER_DOUBLING, MIN_STEP_BYTES);
}

/* `mark` is the one before the piece, and becomes the one at its end. */
static bool add_piece(kvr_digest *digest, const kvr_piece *piece, bool early, kvr_mark *mark) {
    mark->key = kvr_hash_pair(mark->key + piece->kind, piece->frame);
    mark->size.media += piece->kind == KVR_PIECE_MEDIA;
    kvr_text rest = piece->text;
    do {
        size_t step = early ? EARLY_MARK_BYTES : step_after(mark->size.bytes);
        size_t size = piece->kind == KVR_PIECE_MEDIA ? rest.size : KVR_MIN(step, rest.size);
        mark->ends_piece = size == rest.size;
        mark->key = kvr_hash_pair(mark->key + mark->ends_piece, kvr_hash(rest.data, size, 0));
        if (piece->kind != KVR_PIECE_MEDIA) {
            mark->size.bytes = (uint32_t)KVR_MIN(mark->size.bytes + size, UINT32_MAX);
        }
        if (!KVR_PUSH(digest->marks, *mark)) {
            return false;
        }
        rest = mark->ends_piece ? rest : (kvr_text){rest.data + size, rest.size - size};
        early = false;
    } while (!mark->ends_piece);
    return true;
}

static bool add_pieces(kvr_digest *digest, const kvr_digest_config *config) {
    uint64_t identity =
        kvr_hash_pair(kvr_text_hash(config->lora_name, 0), kvr_text_hash(config->cache_salt, 0));
    kvr_mark mark = {.key = kvr_hash_pair(identity, config->template_hash)};
    bool in_reply = false;
    for (uint32_t i = 0; i < config->piece_count; i++) {
        kvr_piece_kind kind = config->pieces[i].kind;
        bool is_reply = kind == KVR_PIECE_REPLY || kind == KVR_PIECE_REASONING;
        digest->last_piece = digest->marks.count;
        if (is_reply && !in_reply && i > 0) {
            digest->last_reply = digest->last_piece;
            digest->marks.items[digest->last_piece - 1].before_reply = true;
        }
        in_reply = is_reply;
        if (kind == KVR_PIECE_USER) {
            digest->last_user = digest->last_piece;
            mark.after_reasoning = false;
        }
        mark.after_reasoning |= kind == KVR_PIECE_REASONING;
        if (!add_piece(digest, &config->pieces[i], i < EARLY_MARK_PIECES, &mark)) {
            return false;
        }
    }
    return true;
}

uint64_t kvr_session_hash(kvr_text session_id) {
    return kvr_text_hash(session_id, 0) | 1;
}

kvr_digest *kvr_digest_new(const kvr_digest_config *config) {
    kvr_digest_config known = {0};
    memcpy(&known, config, KVR_MIN(config->size, sizeof known));
    kvr_digest *digest = calloc(1, sizeof *digest);
    if (!digest) {
        return NULL;
    }
    digest->uses = 1;
    digest->session = known.session_id.size > 0 ? kvr_session_hash(known.session_id) : 0;
    if (!add_pieces(digest, &known)) {
        kvr_digest_free(digest);
        return NULL;
    }
    digest->info.text_bytes = kvr_digest_end(digest).size.bytes;
    kvr_model_habits defaults = kvr_model_defaults();
    digest->estimated_tokens =
        kvr_whole_tokens(kvr_model_tokens(&defaults, kvr_digest_end(digest).size));
    return digest;
}

void kvr_digest_free(kvr_digest *digest) {
    if (digest && --digest->uses == 0) {
        free(digest->marks.items);
        free(digest);
    }
}

void kvr_digest_get_info(const kvr_digest *digest, kvr_digest_info *info) {
    *info = digest->info;
}

void kvr_digest_set_prompt_tokens(kvr_digest *digest, uint32_t tokens) {
    digest->prompt_tokens = tokens;
}

/* ---- Tags: the prefix, then the last mark and the reservation in hexadecimal ---- */

static const char TAG_PREFIX[] = "kvr1-";
static const char DIGITS[] = "0123456789abcdef";

enum { PREFIX_SIZE = sizeof TAG_PREFIX - 1, WORD_DIGITS = 16, TAG_DIGITS = 2 * WORD_DIGITS };

void kvr_digest_tag(const kvr_digest *digest, uint64_t reservation_id, kvr_tag *tag) {
    const uint64_t words[] = {kvr_digest_end(digest).key, reservation_id};
    *tag = (kvr_tag){0};
    memcpy(tag->text, TAG_PREFIX, PREFIX_SIZE);
    for (size_t i = 0; i < TAG_DIGITS; i++) {
        tag->text[PREFIX_SIZE + i] = DIGITS[words[i / WORD_DIGITS] << 4 * (i % WORD_DIGITS) >> 60];
    }
}

bool kvr_is_tag(kvr_text session_id) {
    return kvr_text_starts(session_id, TAG_PREFIX);
}

bool kvr_tag_read(kvr_text session_id, uint64_t *text_key, uint64_t *reservation_id) {
    if (session_id.size != PREFIX_SIZE + TAG_DIGITS || !kvr_is_tag(session_id)) {
        return false;
    }
    uint64_t words[2] = {0};
    for (size_t i = 0; i < TAG_DIGITS; i++) {
        const char *digit = memchr(DIGITS, session_id.data[PREFIX_SIZE + i], sizeof DIGITS - 1);
        if (!digit) {
            return false;
        }
        words[i / WORD_DIGITS] = words[i / WORD_DIGITS] << 4 | (uint64_t)(digit - DIGITS);
    }
    *text_key = words[0];
    *reservation_id = words[1];
    return true;
}
