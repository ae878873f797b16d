/* ask.h: what the probe's files share. */
#ifndef KVR_FLEET_PROBE_ASK_H
#define KVR_FLEET_PROBE_ASK_H

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "io/http/client.h"

enum { KVR_MAX_ENGINE_REPLY_BYTES = 16 << 20, KVR_ENGINE_ANSWER_S = 5 };

/* A GET. `authorization` may be NULL. False if memory ran out, and then no callback follows. */
static inline bool kvr_ask(kvr_http_client *client, const kvr_buf *authorization, const char *path,
                           double timeout_s, kvr_http_callback callback, void *context) {
    kvr_http_fetch_options options = {.path = kvr_text_of(path),
                                      .timeout_s = timeout_s,
                                      .max_body_bytes = KVR_MAX_ENGINE_REPLY_BYTES,
                                      .callback = callback,
                                      .context = context};
    options.headers = authorization ? kvr_buf_text(authorization) : options.headers;
    return kvr_http_fetch_start(client, &options);
}

/* The jitter keeps a fleet's probes from all firing in one turn of the loop. */
static inline void kvr_timer_set_jittered(struct event *timer, double delay_s, uint64_t *random) {
    kvr_timer_set(timer, delay_s * (0.9 + 0.2 * kvr_random_unit(random)));
}

#endif
