/* submission.c: the part of taking a request in that needs no router, and so runs on any thread. */
#include <stdatomic.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "dispatch/port.h"

static const kvr_path *find_path(const kvr_http_request *request, kvr_text *response_id) {
    /* An engine answers a browser's preflight, so its choice of origins holds. */
    static const kvr_path preflight = {.name = "/v1/models", .api = KVR_API_BY_LOAD};
    return kvr_text_is(request->path, preflight.name) && strcmp(request->method, "OPTIONS") == 0
               ? &preflight
               : kvr_path_find(request->path, response_id);
}

static void read_body(kvr_submission *submission) {
    const kvr_http_request *request = submission->request;
    kvr_api api = submission->path->api;
    if (api == KVR_API_STORED || strcmp(request->method, "POST") != 0) {
        submission->body_form = KVR_FORM_NONE;
    } else if (api == KVR_API_BY_LOAD &&
               kvr_text_starts(kvr_http_header(request->headers, "content-type"), "multipart/")) {
        submission->body_form = KVR_FORM_MULTIPART;
        kvr_request_body_read_form(&submission->body, request->body);
    } else {
        submission->body_form = KVR_FORM_JSON;
        submission->body_status =
            kvr_request_body_read(&submission->body, api, request->body, &submission->body_error);
    }
}

void kvr_submission_read(kvr_submission *submission) {
    static atomic_uint_fast64_t last_id;
    submission->ticket_id = atomic_fetch_add_explicit(&last_id, 1, memory_order_relaxed) + 1;
    submission->arrived_s = kvr_now_s();
    if (submission->prompt) {
        return;
    }
    if (!submission->path || submission->path->api == KVR_API_STORED) {
        submission->path = find_path(submission->request, &submission->body.response_id);
    }
    if (submission->path) {
        read_body(submission);
    }
}
