/* models.c: the requests that dispatch answers itself: /v1/models, and what it does not forward. */
#include "core/base/text.h"
#include "dispatch/ticket.h"

static const char MODELS[] = "/v1/models";

/* A browser sends a key to another origin only once a preflight has allowed it, and an engine has
 * answered that. So the engines' own choice of origins holds here too. */
static const char *cross_origin_headers(const kvr_http_request *request) {
    bool was_cleared = kvr_http_header(request->headers, "origin").data &&
                       kvr_http_header(request->headers, "authorization").data;
    return was_cleared ? "Access-Control-Allow-Origin: *\r\nCache-Control: no-store\r\n" : NULL;
}

static void list_models(kvr_ticket *ticket) {
    kvr_dispatch *dispatch = ticket->dispatch;
    kvr_text path = ticket->request->path;
    kvr_buf body = {.failed = !kvr_catalog_update(&dispatch->catalog)};
    bool found = true;
    if (path.size > sizeof MODELS) {
        kvr_text escaped = {path.data + sizeof MODELS, path.size - sizeof MODELS};
        found = kvr_catalog_write_model(&dispatch->catalog,
                                        kvr_url_decode(escaped, false, &dispatch->field), &body);
    } else {
        kvr_catalog_write_models(&dispatch->catalog, &body);
    }
    if (body.failed) {
        kvr_ticket_reject_for_memory(ticket);
    } else if (!found) {
        kvr_ticket_reject(ticket, KVR_REJECT_UNKNOWN_MODEL,
                          "no worker serves that model; GET /v1/models lists them");
    } else {
        kvr_ticket_end(
            ticket, KVR_RESULT_OK,
            &(kvr_http_reply){.status = KVR_HTTP_OK,
                              .content_type = "application/json",
                              .headers = kvr_text_of(cross_origin_headers(ticket->request)),
                              .body = kvr_buf_text(&body)});
    }
    kvr_buf_free(&body);
}

void kvr_ticket_answer_here(kvr_ticket *ticket) {
    kvr_text path = ticket->request->path;
    bool is_models = kvr_text_is(path, MODELS) || kvr_text_starts(path, "/v1/models/");
    if (is_models && kvr_request_only_reads(ticket->request)) {
        list_models(ticket);
    } else if (is_models || ticket->path || kvr_text_is(path, "/health")) {
        kvr_ticket_reject(ticket, KVR_REJECT_WRONG_METHOD,
                          "this path does not take that method; see the Allow header");
    } else {
        kvr_ticket_reject(ticket, KVR_REJECT_UNKNOWN_PATH,
                          "this port forwards only inference routes, such as /v1/chat/completions");
    }
}
