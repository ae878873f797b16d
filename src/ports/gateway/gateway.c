#include "ports/gateway/gateway.h"

#include "core/base/cut.h"
#include "io/json/reader.h"

/* ---- The request ---- */

/* For a gateway that sends no path. */
static kvr_text path_of_body(kvr_text body) {
    kvr_json json;
    kvr_json_start(&json, body);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name); kvr_json_skip(&json)) {
        if (kvr_text_is(name, "messages")) {
            return kvr_text_of("/v1/chat/completions");
        }
        if (kvr_text_is(name, "prompt")) {
            return kvr_text_of("/v1/completions");
        }
    }
    return kvr_text_of("/");
}

/* True if the path ends with a route that dispatch knows. The path becomes that route. */
static bool strip_prefix(kvr_http_request *request) {
    kvr_text path = request->path;
    for (size_t at = 0; at < path.size; at++) {
        kvr_text rest = {path.data + at, path.size - at};
        kvr_text response_id;
        const kvr_path *route = *rest.data == '/' ? kvr_path_find(rest, &response_id) : NULL;
        if (route) {
            request->path = rest;
            return kvr_path_allows(route, request->method);
        }
    }
    return false;
}

static bool lists_models(const kvr_http_request *request) {
    return strcmp(request->method, "GET") == 0 && (kvr_text_is(request->path, "/v1/models") ||
                                                   kvr_text_starts(request->path, "/v1/models/"));
}

static kvr_text either_header(kvr_http_headers headers, const char *name, const char *old_name) {
    kvr_text value = kvr_http_header(headers, name);
    return value.data ? value : kvr_http_header(headers, old_name);
}

/* Which routes are open is the gateway's choice, so one that is unknown here is placed by load. */
void kvr_gateway_prepare(const kvr_gateway *gateway, kvr_http_request *request,
                         kvr_submission *submission) {
    static const kvr_path other = {.name = "other", .api = KVR_API_BY_LOAD};
    if (request->path.size == 0) {
        request->path = path_of_body(request->body);
    }
    submission->request = request;
    bool is_known = lists_models(request) ? !gateway->forwards_models : strip_prefix(request);
    submission->path = is_known ? NULL : &other;
    submission->tenant = either_header(request->headers, "x-llm-d-inference-fairness-id",
                                       "x-gateway-inference-fairness-id");
    kvr_text objective = either_header(request->headers, "x-llm-d-inference-objective",
                                       "x-gateway-inference-objective");
    submission->priority =
        objective.data ? kvr_discovery_priority(*gateway->discovery, objective) : 0;
    kvr_submission_read(submission);
}

/* ---- Headers ---- */

bool kvr_next_header_line(kvr_text *lines, kvr_pair *header) {
    if (lines->size == 0) {
        return false;
    }
    kvr_text line = kvr_text_cut(lines, '\n');
    line = kvr_text_cut(&line, '\r');
    header->name = kvr_text_cut(&line, ':');
    header->value = kvr_text_starts(line, " ") ? (kvr_text){line.data + 1, line.size - 1} : line;
    return true;
}

/* The port's `allows` has passed every engine of a send, so each has an address. */
static const char *address_of(const kvr_gateway *gateway, const kvr_instance *instance) {
    return kvr_endpoints_get(gateway->endpoints, instance)->text;
}

void kvr_gateway_write_headers(const kvr_gateway *gateway, const kvr_send *send, kvr_buf *lines) {
    kvr_buf_puts(lines, KVR_DESTINATION ": ");
    kvr_buf_puts(lines, address_of(gateway, send->instance));
    for (uint32_t i = 0; i < send->fallback_count; i++) {
        kvr_buf_printf(lines, ",%s", address_of(gateway, send->fallbacks[i]));
    }
    kvr_buf_puts(lines, "\r\n");
    kvr_buf_add(lines, send->headers.data, send->headers.size);
}

void kvr_gateway_write_refusal_headers(const kvr_http_reply *reply, kvr_buf *lines) {
    kvr_buf_add(lines, reply->headers.data, reply->headers.size);
    if (reply->status == 429 || reply->status == 503) {
        kvr_http_put_header(
            lines, "x-llm-d-request-dropped-reason",
            kvr_text_of(reply->status == 429 ? "rejected-saturated" : "rejected-no-endpoints"));
    }
}
