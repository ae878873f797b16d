#include "ports/control/body.h"

#include "core/base/bounds.h"
#include "core/base/text.h"

static void read_prompt(kvr_json *json, kvr_body_kind kind, kvr_scratch *scratch, kvr_body *body) {
    kvr_prompt *prompt = &body->request.prompt;
    body->has_prompt = true;
    if (kind == KVR_BODY_HASHES) {
        kvr_json_hashes(json, &scratch->hashes, KVR_MAX_PROMPT_TOKENS);
        prompt->block_hashes = scratch->hashes.items;
        prompt->hash_count = (uint32_t)scratch->hashes.count;
    } else {
        kvr_json_tokens(json, &scratch->tokens, KVR_MAX_PROMPT_TOKENS);
        prompt->tokens = scratch->tokens.items;
        prompt->token_count = (uint32_t)scratch->tokens.count;
    }
}

static void read_route_field(kvr_json *json, kvr_text name, kvr_scratch *scratch, kvr_body *body) {
    if (kvr_text_is(name, "reserve")) {
        body->request.reserve = kvr_json_bool(json);
    } else if (kvr_text_is(name, "explain")) {
        body->explain = kvr_json_bool(json);
    } else if (kvr_text_is(name, "max_tokens")) {
        body->request.max_tokens = kvr_json_u32(json);
    } else if (kvr_text_is(name, "session")) {
        body->request.session = kvr_read_name(json, &scratch->texts[4]);
    } else {
        kvr_json_skip(json);
    }
}

static void read_field(kvr_json *json, kvr_text name, kvr_body_kind kind, kvr_scratch *scratch,
                       kvr_body *body) {
    kvr_request *request = &body->request;
    if (kind == KVR_BODY_HASHES ? kvr_text_is(name, "block_hashes")
                                : kvr_text_is(name, "token_ids")) {
        read_prompt(json, kind, scratch, body);
    } else if (kvr_text_is(name, "model_name")) {
        request->model = kvr_read_name(json, &scratch->texts[0]);
    } else if (kvr_text_is(name, "routing_group")) {
        request->routing_group = kvr_read_name(json, &scratch->texts[1]);
    } else if (kvr_text_is(name, "cache_salt")) {
        request->prompt.cache_salt = kvr_read_name(json, &scratch->texts[2]);
    } else if (kvr_text_is(name, "lora_name") && kind != KVR_BODY_HASHES) {
        request->prompt.lora_name = kvr_read_name(json, &scratch->texts[3]);
    } else if (kind == KVR_BODY_ROUTE) {
        read_route_field(json, name, scratch, body);
    } else {
        kvr_json_skip(json);
    }
}

static void drop_if_empty(kvr_text *text) {
    text->data = text->size > 0 ? text->data : NULL;
}

int kvr_body_read(kvr_control_call *call, kvr_body_kind kind, kvr_body *body) {
    kvr_json json;
    kvr_json_start(&json, call->request->body);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name);) {
        read_field(&json, name, kind, &call->control->scratch, body);
    }
    int refusal = kvr_finish_body(call, &json);
    if (refusal) {
        return refusal;
    }
    if (!body->has_prompt || !body->request.model.data) {
        const char *prompt = kind == KVR_BODY_HASHES ? "block_hashes" : "token_ids";
        return kvr_refuse(call, 422, "%s: missing", body->has_prompt ? "model_name" : prompt);
    }
    if (kind == KVR_BODY_HASHES && body->request.prompt.cache_salt.data) {
        return kvr_refuse(call, 400, "cache_salt: the salt is inside block_hashes; leave it out");
    }
    drop_if_empty(&body->request.routing_group);
    drop_if_empty(&body->request.prompt.lora_name);
    drop_if_empty(&body->request.prompt.cache_salt);
    drop_if_empty(&body->request.session);
    return 0;
}
