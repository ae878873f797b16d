#include "fleet/probe/advice.h"

#include "fleet/engines/traits.h"

static void write_event_advice(kvr_buf *out, const kvr_facts *facts, kvr_events_state events,
                               const char *endpoint) {
    static const char outward[] = "connects out with its KV events. Give its --kv-events-config an "
                                  "endpoint such as tcp://*:5557, or add events=ENDPOINT,bind=true "
                                  "to the worker";
    if (events == KVR_EVENTS_AWAITED) {
        kvr_buf_printf(out, "none of its KV events has come to %s yet", endpoint);
    } else if (events == KVR_EVENTS_UNREACHED && facts->connects_out) {
        kvr_buf_printf(out, "nothing answers at %s: it probably %s", endpoint, outward);
    } else if (events == KVR_EVENTS_UNREACHED) {
        kvr_buf_printf(out,
                       "nothing answers at %s, its endpoint for KV events. Open that port; if the "
                       "rank is on another node, register it with dp_rank= and events=",
                       endpoint);
    } else if (facts->connects_out) {
        kvr_buf_printf(out, "it %s", outward);
    } else {
        kvr_buf_printf(out, "it names no KV events. %s", kvr_traits_of(facts)->events_advice);
    }
}

/* Whether the engine echoes a tag shows only in its events, so this says what it may do. */
static void write_learning(kvr_buf *out, const char *tokenizer) {
    kvr_buf_puts(out, "exact, from its KV events; prompts are learned from their tags");
    if (tokenizer) {
        kvr_buf_printf(out, ", or from %s if it echoes none", tokenizer);
    } else {
        kvr_buf_puts(out, ", and guessed if it echoes none");
    }
}

static void write_asking(kvr_buf *out, const kvr_facts *facts) {
    const char *render_advice = kvr_traits_of(facts)->render_advice;
    if (facts->renders) {
        kvr_buf_puts(out, "exact, from its KV events and /render");
        return;
    }
    if (facts->tokenizes) {
        kvr_buf_puts(out, "exact, from its KV events and /tokenize, except for the requests that "
                          "/tokenize does not follow, which are guessed");
    } else {
        kvr_buf_puts(out, "guessed unless a prompt is token ids, as it has KV events but neither "
                          "/render nor /tokenize");
    }
    if (render_advice) {
        kvr_buf_printf(out, ". %s", render_advice);
    }
}

void kvr_advice_write(kvr_buf *out, const kvr_facts *facts, kvr_events_state events,
                      const char *endpoint, kvr_token_use use) {
    bool takes_tags = kvr_traits_of(facts)->session_id_via != KVR_SESSION_ID_NONE &&
                      !facts->sessions_steer_eviction;
    const char *tokenizer = facts->renders ? "/render" : facts->tokenizes ? "/tokenize" : NULL;
    if (facts->caches_nothing) {
        kvr_buf_puts(out, "by load, as its prefix cache is off");
    } else if (events != KVR_EVENTS_FOLLOWED) {
        kvr_buf_puts(out, "guessed from text, as ");
        write_event_advice(out, facts, events, endpoint);
    } else if (use.learns && takes_tags) {
        write_learning(out, use.never_asks ? NULL : tokenizer);
    } else if (use.never_asks) {
        kvr_buf_puts(out, "guessed unless a prompt is token ids, as --tokens is never");
    } else {
        write_asking(out, facts);
    }
}
