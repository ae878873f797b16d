#include "fleet/engines/traits.h"

#include "core/base/text.h"

/* Any server with an OpenAI-style API. It may be a known engine that hides /v1/models behind a key,
 * so the survey tries every engine's routes on it. */
static const kvr_engine_traits other = {
    .name = "other",
    .takes_trial_prompt = true,
    .tokenize_ignores = KVR_PROMPT_REASONING | KVR_PROMPT_TOOL_CHOICE | KVR_PROMPT_EXTRAS,
    .session_id_via = KVR_SESSION_ID_HEADER,
    .metrics_path = "/metrics",
    .events_advice = "If it publishes them, as vLLM and SGLang do with --kv-events-config, add "
                     "events=ENDPOINT to the worker",
};

static const kvr_engine_traits *const table[] = {
    [KVR_ENGINE_OTHER] = &other,
    [KVR_ENGINE_VLLM] = &kvr_vllm_traits,
    [KVR_ENGINE_VLLM_RUST] = &kvr_vllm_rust_traits,
    [KVR_ENGINE_SGLANG] = &kvr_sglang_traits,
    [KVR_ENGINE_TRTLLM] = &kvr_trtllm_traits,
    [KVR_ENGINE_LLAMACPP] = &kvr_llamacpp_traits,
    [KVR_ENGINE_OLLAMA] = &kvr_ollama_traits,
};

const kvr_engine_traits *kvr_traits_of(const kvr_facts *facts) {
    return table[facts->kind];
}

const kvr_engine_traits *kvr_traits_at(size_t kind) {
    return kind < KVR_COUNT(table) ? table[kind] : NULL;
}

kvr_engine_kind kvr_engine_kind_of_owner(kvr_text owner) {
    for (kvr_engine_kind kind = 0; kind < KVR_COUNT(table); kind++) {
        if (kvr_text_is(owner, table[kind]->owner)) {
            return kind;
        }
    }
    return KVR_ENGINE_OTHER;
}

static bool serves_model_like(const kvr_facts *facts, const char *part) {
    for (size_t i = 0; part && i < facts->models.count; i++) {
        const kvr_served_model *served = &facts->models.items[i];
        if (strcasestr(served->name, part) || (served->root && strcasestr(served->root, part))) {
            return true;
        }
    }
    return false;
}

bool kvr_facts_tokenize_is_faithful(const kvr_facts *facts, unsigned features) {
    const kvr_engine_traits *traits = kvr_traits_of(facts);
    return !(features & traits->tokenize_ignores) &&
           !((features & KVR_PROMPT_CHAT) && serves_model_like(facts, traits->untokenizable_chats));
}

/* A server that lists several models and has no tokenizer route is taken to load each by itself. */
bool kvr_facts_has_own_cache(const kvr_facts *facts, const kvr_served_model *served) {
    const kvr_engine_traits *traits = kvr_traits_of(facts);
    if (served->parent) {
        return !traits->adapter_follows_colon;
    }
    return !traits->lists_aliases && facts->models.count > 1 && !facts->renders &&
           !facts->tokenizes;
}
