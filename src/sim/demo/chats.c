#include "sim/demo/chats.h"

#include "core/base/hash.h"
#include "sim/mock_engine/words.h"

enum { DOCUMENT_WORDS = 900, QUESTION_WORDS = 70, REPLY_TOKENS = 8 };

static void put_message(kvr_buf *out, const char *role, uint64_t seed, uint64_t words) {
    kvr_buf_printf(out, "{\"role\":\"%s\",\"content\":\"", role);
    for (uint64_t i = 0; i < words; i++) {
        kvr_buf_printf(out, " w%u", (unsigned)(kvr_random(&seed) % 10000));
    }
    kvr_buf_puts(out, "\"}");
}

static void put_reply(kvr_buf *out) {
    kvr_buf_puts(out, ",{\"role\":\"assistant\",\"content\":\"");
    for (uint32_t i = 0; i < REPLY_TOKENS; i++) {
        kvr_buf_puts(out, kvr_words_reply_text(i));
    }
    kvr_buf_puts(out, "\"}");
}

void kvr_chat_write(kvr_buf *out, const char *model, kvr_chat chat) {
    uint64_t document = kvr_mix(chat.document + 1);
    kvr_buf_clear(out);
    kvr_buf_printf(out, "{\"model\":\"%s\",\"max_tokens\":%d,\"messages\":[", model, REPLY_TOKENS);
    put_message(out, "system", document, DOCUMENT_WORDS + document % (DOCUMENT_WORDS / 2));
    for (uint32_t turn = 1; turn <= chat.turn; turn++) {
        if (turn > 1) {
            put_reply(out);
        }
        kvr_buf_puts(out, ",");
        put_message(out, "user", kvr_hash_pair(kvr_hash_pair(document, chat.user), turn),
                    QUESTION_WORDS);
    }
    kvr_buf_puts(out, "]");
    if (chat.streamed) {
        kvr_buf_puts(out, ",\"stream\":true,\"stream_options\":{\"include_usage\":true}");
    }
    kvr_buf_puts(out, "}");
}
