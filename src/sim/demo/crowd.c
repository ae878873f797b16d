#include "sim/demo/crowd.h"

#include "core/base/hash.h"
#include "core/base/timer.h"
#include "sim/demo/chats.h"

enum { USERS = 12, DOCUMENTS = 300, TURNS = 5, TOKEN_MS = 40 };
static const double MOST_THINKING_S = 2;

typedef struct {
    kvr_stage *stage;
    uint64_t random;
    kvr_chat chat;
    kvr_buf body;
    kvr_http_fetch *fetch;
    struct event *timer;
} user;

static void think(user *self) {
    kvr_timer_set(self->timer, MOST_THINKING_S * kvr_random_unit(&self->random));
}

static void on_reply(void *context, const kvr_http_response *response) {
    (void)response;
    user *self = context;
    self->fetch = NULL;
    think(self);
}

static void ask(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    user *self = context;
    if (self->chat.turn % TURNS == 0) {
        self->chat = (kvr_chat){.document = (uint32_t)(kvr_random(&self->random) % DOCUMENTS),
                                .user = (uint32_t)kvr_random(&self->random),
                                .streamed = true};
    }
    self->chat.turn++;
    kvr_chat_write(&self->body, KVR_STAGE_MODEL, self->chat);
    self->fetch = kvr_stage_send(&self->stage->proxy, KVR_CHAT_PATH, kvr_buf_text(&self->body),
                                 on_reply, self);
    if (!self->fetch) {
        think(self);
    }
}

void kvr_crowd_run(kvr_stage *stage) {
    user users[USERS] = {0};
    for (int i = 0; i < KVR_STAGE_ENGINES; i++) {
        stage->engines[i].settings.token_ms = TOKEN_MS;
    }
    for (uint64_t i = 0; i < USERS && kvr_stage_running(stage); i++) {
        users[i] = (user){.stage = stage, .random = kvr_mix(i + 1)};
        users[i].timer = evtimer_new(stage->base, ask, &users[i]);
        if (kvr_stage_expect(stage, users[i].timer != NULL, "there is memory for a timer")) {
            think(&users[i]);
        }
    }
    while (kvr_stage_running(stage)) {
        kvr_stage_wait(stage, 60);
    }
    for (size_t i = 0; i < USERS; i++) {
        kvr_http_fetch_cancel(users[i].fetch);
        kvr_event_free(users[i].timer);
        kvr_buf_free(&users[i].body);
    }
}
