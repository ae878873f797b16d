/* tagging.c: the session id that an engine gets, and echoes in the stores that the request causes.
 *
 * vLLM takes the body's `session_id`, or else the header, or else `vllm_xargs.session_id`. A tag
 * goes in the header, and only if the client has used none of the three. */
#include "core/base/clock.h"
#include "core/base/text.h"
#include "dispatch/tokens/internal.h"

static const char HEADER[] = "X-Session-ID";
static const char FIELD[] = "session_id";
static const char EXTRA_FIELD[] = "vllm_xargs.session_id";

/* It lasts until the next call. */
static kvr_text string_at(const kvr_ticket *ticket, const char *path) {
    return kvr_request_body_field(&ticket->body, kvr_text_of(path), &ticket->dispatch->field)
        .string;
}

static bool is_own(kvr_text session_id) {
    return session_id.size > 0 && !kvr_is_tag(session_id);
}

static kvr_text own_session(const kvr_ticket *ticket) {
    bool has_field = ticket->path->api < KVR_API_MESSAGES;
    kvr_text found = has_field ? string_at(ticket, FIELD) : (kvr_text){0};
    found = is_own(found) ? found : kvr_http_header(ticket->request->headers, HEADER);
    found = is_own(found) ? found : string_at(ticket, EXTRA_FIELD);
    return is_own(found) ? found : (kvr_text){0};
}

/* The prompt is one sequence, all of it is in the body, and events show all that keys its cache. */
static bool can_be_learned(const kvr_ticket *ticket) {
    const kvr_request_body *body = &ticket->body;
    bool mixes_ids_and_media = body->tokens.count > 0 && body->pieces.count > 0;
    return !ticket->is_unreadable && body->prompt_count < 2 && !body->response_id.data &&
           !body->has_extra_key && !mixes_ids_and_media;
}

void kvr_tagging_begin(kvr_ticket *ticket, kvr_text lora_name) {
    const kvr_request_body *body = &ticket->body;
    if (ticket->dispatch->options.tokens.mode == KVR_TOKENS_ASK || !can_be_learned(ticket)) {
        return;
    }
    kvr_digest_config config = {.size = sizeof config,
                                .pieces = body->pieces.items,
                                .piece_count = (uint32_t)body->pieces.count,
                                .template_hash = body->template_hash,
                                .lora_name = lora_name,
                                .cache_salt = body->cache_salt,
                                .session_id = own_session(ticket)};
    ticket->tokens.digest = kvr_digest_new(&config);
    ticket->tokens.has_own_session = config.session_id.size > 0;
}

static void count_replacement(kvr_token_state *state) {
    state->replaced_tags++;
    kvr_log_limited(&state->tag_limiter, kvr_now_s(), KVR_LOG_WARN,
                    "a client's session id looked like one of kvroute's tags, and was not passed "
                    "on; if it came from another kvroute, run that one with --tokens ask");
}

void kvr_tagging_edit_leg(kvr_ticket *ticket, const kvr_leg *leg, kvr_leg_draft *draft) {
    const kvr_token_job *job = &ticket->tokens;
    kvr_text header = kvr_http_header(ticket->request->headers, HEADER);
    bool field_is_tag = kvr_is_tag(string_at(ticket, FIELD));
    bool extra_is_tag = kvr_is_tag(string_at(ticket, EXTRA_FIELD));
    if (field_is_tag || extra_is_tag || kvr_is_tag(header)) {
        count_replacement(&ticket->dispatch->tokens);
    }
    if (field_is_tag) {
        kvr_edits_remove(&draft->edits, FIELD);
    }
    if (is_own(header)) {
        return;
    }
    kvr_leg_draft_drop_header(draft, HEADER);
    if (job->digest && !job->has_own_session && kvr_leg_rank(ticket, leg)->source) {
        kvr_tag tag;
        kvr_digest_tag(job->digest, leg->reservation_id, &tag);
        kvr_http_put_header(draft->headers, HEADER, kvr_text_of(tag.text));
    } else if (extra_is_tag) {
        kvr_http_put_header(draft->headers, HEADER, kvr_text_of("none")); /* it outranks that */
    }
}
