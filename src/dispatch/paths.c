#include "dispatch/paths.h"

#include <ctype.h>

#include "core/base/array.h"
#include "core/base/text.h"

#define BY_LOAD(name)                                                                              \
    { name, KVR_API_BY_LOAD, NULL }

static const kvr_path paths[] = {
    {"/v1/chat/completions", KVR_API_CHAT, "/v1/chat/completions/render"},
    {"/v1/completions", KVR_API_COMPLETIONS, "/v1/completions/render"},
    {"/v1/responses", KVR_API_RESPONSES, "/v1/responses/render"},
    {"/v1/messages", KVR_API_MESSAGES, "/v1/messages/render"},
    {"/generate", KVR_API_GENERATE, NULL},
    {"/inference/v1/generate", KVR_API_GENERATE, NULL},
    BY_LOAD("/v1/chat/completions/batch"),
    BY_LOAD("/v1/messages/count_tokens"),
    BY_LOAD("/generative_scoring"),
    BY_LOAD("/v1/embeddings"),
    BY_LOAD("/v2/embed"),
    BY_LOAD("/pooling"),
    BY_LOAD("/classify"),
    BY_LOAD("/v1/classify"),
    BY_LOAD("/score"),
    BY_LOAD("/v1/score"),
    BY_LOAD("/rerank"),
    BY_LOAD("/v1/rerank"),
    BY_LOAD("/v2/rerank"),
    BY_LOAD("/tokenize"),
    BY_LOAD("/v1/tokenize"),
    BY_LOAD("/detokenize"),
    BY_LOAD("/v1/detokenize"),
    BY_LOAD("/v1/audio/speech"),
    BY_LOAD("/v1/audio/transcriptions"),
    BY_LOAD("/v1/audio/translations"),
};

static const kvr_path stored = {"/v1/responses/{id}", KVR_API_STORED, NULL};

/* An id has no dot, slash or escape, so it cannot lead to another route. */
static bool read_stored(kvr_text path, kvr_text *response_id) {
    static const char prefix[] = "/v1/responses/";
    if (!kvr_text_starts(path, prefix)) {
        return false;
    }
    const char *id = path.data + strlen(prefix);
    const char *end = path.data + path.size;
    const char *at = id;
    while (at < end && (isalnum((unsigned char)*at) || *at == '_' || *at == '-')) {
        at++;
    }
    kvr_text rest = {at, (size_t)(end - at)};
    *response_id = (kvr_text){id, (size_t)(at - id)};
    return at > id && !kvr_text_is(*response_id, "render") &&
           (rest.size == 0 || kvr_text_is(rest, "/cancel") || kvr_text_is(rest, "/input_items"));
}

const kvr_path *kvr_path_find(kvr_text path, kvr_text *response_id) {
    for (size_t i = 0; i < KVR_COUNT(paths); i++) {
        if (kvr_text_is(path, paths[i].name)) {
            return &paths[i];
        }
    }
    return read_stored(path, response_id) ? &stored : NULL;
}

bool kvr_path_allows(const kvr_path *path, const char *method) {
    return strcmp(method, "POST") == 0 || strcmp(method, "OPTIONS") == 0 ||
           (path->api == KVR_API_STORED &&
            (strcmp(method, "GET") == 0 || strcmp(method, "DELETE") == 0));
}
