/* chats.h: the demo's made-up conversations, each about a long document of its own. */
#ifndef KVR_SIM_DEMO_CHATS_H
#define KVR_SIM_DEMO_CHATS_H

#include "core/base/buf.h"

#define KVR_CHAT_PATH "/v1/chat/completions"

/* Chats with the same `document` share their system prompt, and nothing else. */
typedef struct {
    uint32_t document;
    uint32_t user;
    uint32_t turn; /* from 1. A turn repeats those before it, with the engine's replies */
    bool streamed;
} kvr_chat;

/* Replaces the content of `out` with a body for KVR_CHAT_PATH. */
void kvr_chat_write(kvr_buf *out, const char *model, kvr_chat chat);

#endif
