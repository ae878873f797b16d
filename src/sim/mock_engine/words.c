#include "sim/mock_engine/words.h"

#include "core/base/hash.h"
#include "core/base/text.h"

enum { FIRST_WORD_TOKEN = 16, VOCABULARY = 150000 };

static uint32_t token_of(kvr_text word) {
    return FIRST_WORD_TOKEN + (uint32_t)(kvr_hash(word.data, word.size, 0) % VOCABULARY);
}

static bool in_word(char byte) {
    unsigned char c = (unsigned char)byte;
    return c >= 0x80 || (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

static size_t token_end(kvr_text text, size_t start) {
    size_t end = start + (text.data[start] == ' ' && start + 1 < text.size);
    if (!in_word(text.data[end])) {
        return end + 1;
    }
    while (end < text.size && in_word(text.data[end])) {
        end++;
    }
    return end;
}

bool kvr_words_tokenize(kvr_tokens *tokens, kvr_text text) {
    for (size_t start = 0; start < text.size;) {
        size_t end = token_end(text, start);
        if (!KVR_PUSH(*tokens, token_of((kvr_text){text.data + start, end - start}))) {
            return false;
        }
        start = end;
    }
    return true;
}

const char *kvr_words_reply_text(uint32_t position) {
    static const char *const sentence[] = {"This",       " reply",  " comes", " from", " a",
                                           " simulated", " engine", ".",      "\n"};
    return sentence[position % KVR_COUNT(sentence)];
}

uint32_t kvr_words_reply_token(uint32_t position) {
    return token_of(kvr_text_of(kvr_words_reply_text(position)));
}
