/* words.h: the mock engine's tokenizer and its one sentence.
 * A token is a word or a mark, with the space before it. */
#ifndef KVR_SIM_MOCK_ENGINE_WORDS_H
#define KVR_SIM_MOCK_ENGINE_WORDS_H

#include "io/json/reader.h"

enum { KVR_TOKEN_TURN_START = 1, KVR_TOKEN_TURN_END = 2 };

/* Appends the tokens of `text`. False if memory ran out. */
bool kvr_words_tokenize(kvr_tokens *tokens, kvr_text text);

/* The text and the token at one position of every reply. A reply that comes back in the next turn
 * of a chat gives the same tokens again, so it can hit the cache. */
const char *kvr_words_reply_text(uint32_t position);
uint32_t kvr_words_reply_token(uint32_t position);

#endif
