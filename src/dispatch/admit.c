/* admit.c: the front door. It checks a request's key, path and body, runs the policy's `accept`,
 * and splices that hook's changes into the body. */
#include <stdlib.h>

#include "core/base/text.h"
#include "dispatch/ticket.h"
#include "io/json/writer.h"

/* ---- Checks. Each returns false if it has ended the ticket ---- */

static bool check_key(kvr_ticket *ticket, kvr_text *tenant) {
    const kvr_keys *keys = ticket->dispatch->options.keys;
    if (!keys || strcmp(ticket->request->method, "OPTIONS") == 0) {
        return true; /* a browser's preflight never has the key */
    }
    *tenant = kvr_text_of(kvr_keys_tenant(keys, ticket->request->headers));
    kvr_record_set(ticket->record, KVR_RECORD_TENANT, *tenant);
    if (!tenant->data) {
        kvr_ticket_reject(
            ticket, KVR_REJECT_BAD_KEY,
            "the API key is missing or unknown; send it as a bearer token or x-api-key");
    }
    return tenant->data;
}

static bool check_path(kvr_ticket *ticket) {
    if (ticket->path && kvr_path_allows(ticket->path, ticket->request->method)) {
        return true;
    }
    if (ticket->path && ticket->port->kind != KVR_PORT_RELAYS) {
        return true; /* the gateway's routes decide what reaches an engine */
    }
    kvr_ticket_answer_here(ticket);
    return false;
}

/* A server may be set up to take compressed bodies. */
static bool may_suit_an_engine(const kvr_ticket *ticket) {
    return ticket->port->kind != KVR_PORT_RELAYS ||
           kvr_http_header(ticket->request->headers, "content-encoding").size > 0;
}

static bool check_body(kvr_ticket *ticket, const kvr_submission *submission) {
    kvr_status status = submission->body_status;
    ticket->is_editable = submission->body_form == KVR_FORM_JSON && status == KVR_OK;
    ticket->is_unreadable = status != KVR_OK;
    if (status == KVR_OK || (status == KVR_EINVAL && may_suit_an_engine(ticket))) {
        return true;
    }
    kvr_ticket_reject(ticket, status == KVR_ENOMEM ? KVR_REJECT_OVERLOADED : KVR_REJECT_BAD_BODY,
                      "cannot read the body: %s", submission->body_error.message);
    return false;
}

/* ---- accept ---- */

static void read_field(void *context, kvr_text path, kvr_scalar *value) {
    kvr_ticket *ticket = context;
    *value = kvr_request_body_field(&ticket->body, path, &ticket->dispatch->field);
}

/* The job outlives the request's own memory, so it gets a copy of the headers and of `texts`. */
static bool copy_for_job(kvr_ticket *ticket, kvr_job_config *config, kvr_text *const *texts) {
    kvr_pair *copies = kvr_pairs_copy(config->headers, config->header_count, texts);
    if (!copies) {
        return false;
    }
    bool hides_keys = ticket->dispatch->options.keys && !ticket->is_route;
    uint32_t count = 0;
    for (uint32_t i = 0; i < config->header_count; i++) {
        if (!hides_keys || !kvr_keys_is_key_header(copies[i].name)) {
            copies[count++] = copies[i];
        }
    }
    config->headers = ticket->job_storage = copies;
    config->header_count = count;
    return true;
}

static bool run_accept(kvr_ticket *ticket, kvr_job_config config, kvr_job_info *info) {
    char id[KVR_DECISION_ID_BYTES];
    kvr_decision_id_format(ticket->record->id, id);
    config.size = sizeof config;
    config.context = ticket;
    config.id = kvr_text_of(id);
    kvr_record_set(ticket->record, KVR_RECORD_MODEL, config.model);
    ticket->record->stream = config.stream;
    kvr_text *const texts[] = {&config.id,
                               &config.model,
                               &config.cache_salt,
                               &config.session,
                               &config.tenant,
                               &ticket->prompt.routing_group,
                               &ticket->prompt.prompt.lora_name,
                               NULL};
    kvr_job_refusal refusal;
    kvr_status status =
        copy_for_job(ticket, &config, texts)
            ? kvr_job_begin(ticket->dispatch->options.router, &config, &ticket->job, &refusal)
            : KVR_ENOMEM;
    if (status == KVR_EREFUSED) {
        kvr_record_set(ticket->record, KVR_RECORD_TENANT,
                       kvr_router_refused_tenant(ticket->dispatch->options.router));
        kvr_ticket_refuse(ticket, &refusal);
    } else if (status != KVR_OK) {
        kvr_ticket_reject_for_memory(ticket);
    } else {
        kvr_job_get_info(ticket->job, info);
        kvr_record_set(ticket->record, KVR_RECORD_MODEL, info->model);
        kvr_record_set(ticket->record, KVR_RECORD_TENANT, info->tenant);
        ticket->record->priority = info->priority;
    }
    return status == KVR_OK;
}

/* ---- Rewrites ---- */

static void rewrite_json(kvr_ticket *ticket, const kvr_job_info *info) {
    kvr_edits edits = {0};
    if (info->model_changed) {
        kvr_json_put_text(kvr_edits_set(&edits, "model"), info->model);
    }
    if (info->salt_changed && info->cache_salt.size > 0) {
        kvr_json_put_text(kvr_edits_set(&edits, "cache_salt"), info->cache_salt);
    } else if (info->salt_changed) {
        kvr_edits_remove(&edits, "cache_salt");
    }
    if (kvr_pair_guards_fields(ticket->dispatch)) {
        kvr_pair_strip_fields(&edits);
    }
    if (kvr_edits_change(&edits, &ticket->body)) {
        kvr_edits_apply(&edits, &ticket->body, ticket->text, &ticket->rewritten);
    }
    kvr_edits_free(&edits);
}

/* A form has no cache to salt. Its model is a span of the body. */
static void rewrite_form(kvr_ticket *ticket, const kvr_job_info *info) {
    kvr_text model = ticket->body.model;
    if (info->model_changed && model.data) {
        size_t start = (size_t)(model.data - ticket->text.data);
        kvr_buf_add(&ticket->rewritten, ticket->text.data, start);
        kvr_log_escape(&ticket->rewritten, info->model); /* a line break could start another part */
        kvr_buf_add(&ticket->rewritten, model.data + model.size,
                    ticket->text.size - start - model.size);
    }
}

static kvr_status reread(kvr_ticket *ticket, kvr_error *error) {
    ticket->text = kvr_buf_text(&ticket->rewritten);
    kvr_request_body_free(&ticket->body);
    if (ticket->is_editable) {
        return kvr_request_body_read(&ticket->body, ticket->path->api, ticket->text, error);
    }
    kvr_request_body_read_form(&ticket->body, ticket->text);
    return KVR_OK;
}

/* Returns false if it has ended the ticket. */
static bool rewrite(kvr_ticket *ticket, const kvr_submission *submission,
                    const kvr_job_info *info) {
    if (ticket->is_unreadable && (info->model_changed || info->salt_changed)) {
        kvr_ticket_reject(ticket, KVR_REJECT_BAD_BODY,
                          "this router edits requests, so it needs plain JSON: %s",
                          submission->body_error.message);
        return false;
    }
    if (ticket->is_editable) {
        rewrite_json(ticket, info);
    } else if (submission->body_form == KVR_FORM_MULTIPART) {
        rewrite_form(ticket, info);
    }
    kvr_error error;
    if (ticket->rewritten.failed) {
        kvr_ticket_reject_for_memory(ticket);
    } else if (ticket->rewritten.data && reread(ticket, &error) != KVR_OK) {
        kvr_ticket_reject(ticket, KVR_REJECT_BAD_BODY,
                          "cannot read the body as the policy rewrote it: %s", error.message);
    }
    return ticket->state != KVR_TICKET_ENDED;
}

/* ---- The two kinds of request ---- */

static void admit_body(kvr_ticket *ticket, const kvr_submission *submission) {
    kvr_text tenant = submission->tenant;
    if (!check_key(ticket, &tenant) || !check_path(ticket) || !check_body(ticket, submission)) {
        return;
    }
    const kvr_request_body *body = &ticket->body;
    kvr_http_headers headers = ticket->request->headers;
    kvr_job_config config = {.field = read_field,
                             .count_workers = kvr_ticket_count_workers,
                             .targets = kvr_ticket_targets,
                             .path = kvr_text_of(ticket->path->name),
                             .model = body->model,
                             .cache_salt = body->cache_salt,
                             .session = kvr_request_session(body, headers),
                             .tenant = tenant,
                             .priority = submission->priority,
                             .headers = headers.items,
                             .header_count = headers.count,
                             .max_tokens = body->max_tokens,
                             .stream = body->stream};
    kvr_job_info info;
    if (run_accept(ticket, config, &info) && rewrite(ticket, submission, &info) &&
        kvr_pair_check_body(ticket)) {
        ticket->state = KVR_TICKET_AWAITING_MODEL;
    }
}

/* A request that may be held needs its own tokens. A dry run ends before its submission does. */
static bool keep_tokens(kvr_ticket *ticket, kvr_prompt *prompt) {
    kvr_tokens *own = &ticket->body.tokens;
    if (ticket->is_dry_run || prompt->token_count == 0) {
        return true;
    }
    if (!KVR_RESERVE(*own, prompt->token_count)) {
        return false;
    }
    prompt->tokens = memcpy(own->items, prompt->tokens, prompt->token_count * sizeof *own->items);
    return true;
}

static void admit_prompt(kvr_ticket *ticket, const kvr_request *asked) {
    ticket->is_dry_run = !asked->reserve;
    ticket->prompt = (kvr_job_prompt){.size = sizeof ticket->prompt,
                                      .routing_group = asked->routing_group,
                                      .prompt = asked->prompt};
    if (!keep_tokens(ticket, &ticket->prompt.prompt)) {
        kvr_ticket_reject_for_memory(ticket);
        return;
    }
    kvr_job_config config = {.path = kvr_text_of("/route"),
                             .model = asked->model,
                             .cache_salt = asked->prompt.cache_salt,
                             .session = asked->session,
                             .headers = asked->headers,
                             .header_count = asked->header_count,
                             .max_tokens = asked->max_tokens,
                             .dry_run = ticket->is_dry_run};
    kvr_job_info info;
    if (run_accept(ticket, config, &info)) {
        ticket->prompt.model = info.model;
        ticket->prompt.prompt.cache_salt = info.cache_salt;
        ticket->state = KVR_TICKET_PLACING;
    }
}

void kvr_ticket_admit(kvr_ticket *ticket, const kvr_submission *submission) {
    if (submission->prompt) {
        admit_prompt(ticket, submission->prompt);
    } else {
        admit_body(ticket, submission);
    }
}
