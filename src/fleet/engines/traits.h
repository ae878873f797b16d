/* traits.h: everything that differs between engines. Each engine has one file in this folder, which
 * fills one kvr_engine_traits. Code elsewhere tests a trait, and never which engine it has. */
#ifndef KVR_FLEET_ENGINES_TRAITS_H
#define KVR_FLEET_ENGINES_TRAITS_H

#include "fleet/engines/facts.h"
#include "fleet/engines/load.h"

/* Parts of a request that change its tokens, and that some engine's /tokenize gets wrong. */
typedef enum {
    KVR_PROMPT_CHAT = 1 << 0,        /* it has `messages` */
    KVR_PROMPT_REASONING = 1 << 1,   /* reasoning in a message, or `reasoning_effort` */
    KVR_PROMPT_TOOL_CHOICE = 1 << 2, /* other than "auto" */
    /* A list of prompts, `documents`, `suffix`, `response_format` or `truncate_prompt_tokens`. */
    KVR_PROMPT_EXTRAS = 1 << 3
} kvr_prompt_feature;

/* Where a request carries the session id that the engine may echo in its stores. */
typedef enum { KVR_SESSION_ID_NONE, KVR_SESSION_ID_HEADER, KVR_SESSION_ID_BODY } kvr_session_id_via;

/* A route in which an engine describes itself. `read` adds what the reply says to `facts`; a
 * failure can leave part of it added. `host` is the engine's. */
typedef struct {
    const char *path;
    kvr_status (*read)(kvr_facts *facts, kvr_text reply, const char *host, kvr_error *error);
} kvr_facts_route;

enum { KVR_MAX_FACTS_ROUTES = 2 };

typedef struct {
    const char *name;  /* such as "vllm" */
    const char *owner; /* its `owned_by` in /v1/models */

    /* Model names. */
    bool checks_model_name;       /* it refuses a name that it does not know; others take any */
    bool may_resolve_adapters;    /* it can load an unlisted adapter when a request names it */
    bool adapter_follows_colon;   /* an adapter is chosen by "base:adapter" or `lora_path` */
    bool lists_aliases;           /* its further names share one cache; otherwise they may not */
    const char *default_name_tag; /* NULL, or what it appends to a name that has no colon */

    /* Tokens. */
    bool takes_trial_prompt;      /* /render and /tokenize may be tried out on it */
    bool tokenize_refuses_stream; /* its /tokenize fails on a body with "stream": true */
    unsigned tokenize_ignores;    /* a set of kvr_prompt_feature */
    /* NULL, or part of the name of a model whose chats its /tokenize always gets wrong. */
    const char *untokenizable_chats;
    kvr_session_id_via session_id_via;

    /* Data-parallel ranks. */
    bool counts_ranks_locally;  /* the rank header counts from the first rank behind its URL */
    bool events_list_all_ranks; /* so an engine with one event source has only that rank */
    const char *rank_field;     /* NULL, or the body's field for routes that ignore the header */

    /* Prefill and decode. */
    kvr_connector connector; /* unless the worker names one */

    /* Polling. */
    kvr_facts_route facts_routes[KVR_MAX_FACTS_ROUTES]; /* an unused one has no path */
    const char *metrics_path;                           /* of its Prometheus text, or NULL */
    const kvr_series *series;                           /* NULL, or ends at a NULL name */
    const char *loads_path; /* NULL, or a cheaper route than its metrics, for `read_loads` */
    void (*read_loads)(kvr_engine_load *load, kvr_text reply);
    const char *pause_path; /* NULL, or a route that answers {"is_paused": true} */
    bool metrics_wake_it;   /* so it is polled only while it is busy */
    bool health_generates;  /* its /health runs the model, so it is slow, and is asked less often */

    /* Advice for the start-up line. */
    const char *events_advice; /* how to get its KV events */
    const char *render_advice; /* how to turn /render on, or NULL */
} kvr_engine_traits;

extern const kvr_engine_traits kvr_vllm_traits, kvr_vllm_rust_traits, kvr_sglang_traits,
    kvr_trtllm_traits, kvr_llamacpp_traits, kvr_ollama_traits;

/* Never NULL: an engine that is not recognised has cautious traits of its own. */
const kvr_engine_traits *kvr_traits_of(const kvr_facts *facts);

/* By an `owned_by` of /v1/models. */
kvr_engine_kind kvr_engine_kind_of_owner(kvr_text owner);

/* Every engine's traits in turn, from kind 0. NULL past the last. */
const kvr_engine_traits *kvr_traits_at(size_t kind);

/* Whether /tokenize gives the tokens that the engine computes for a chat or text completion that
 * has this set of kvr_prompt_feature. */
bool kvr_facts_tokenize_is_faithful(const kvr_facts *facts, unsigned features);

/* Whether a request's `model` picks a cache of its own when it is this entry's name. */
bool kvr_facts_has_own_cache(const kvr_facts *facts, const kvr_served_model *served);

#endif
