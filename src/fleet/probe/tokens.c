#include "fleet/probe/tokens.h"

#include "core/base/bounds.h"
#include "core/base/text.h"
#include "io/http/status.h"

bool kvr_tokens_read(kvr_tokens *tokens, kvr_text reply) {
    kvr_json json;
    kvr_json_start(&json, reply);
    if (kvr_json_peek(&json) == KVR_JSON_ARRAY &&
        !(kvr_json_array(&json) && kvr_json_element(&json))) {
        return false;
    }
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_member(&json, &name); kvr_json_skip(&json)) {
        if (kvr_text_is(name, "token_ids") || kvr_text_is(name, "tokens")) {
            return kvr_json_tokens(&json, tokens, KVR_MAX_PROMPT_TOKENS) && tokens->count > 0;
        }
    }
    return false;
}

bool kvr_lacks_route(int status) {
    return status == KVR_HTTP_FORBIDDEN || status == KVR_HTTP_NOT_FOUND ||
           status == KVR_HTTP_METHOD_NOT_ALLOWED || status == KVR_HTTP_NOT_IMPLEMENTED;
}
