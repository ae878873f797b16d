/* Who may use the control port. */
#include <ctype.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/cut.h"
#include "core/base/status.h"
#include "ports/control/handlers.h"

static kvr_status keep_token(kvr_control *control, kvr_text token, const char *from,
                             kvr_error *error) {
    token = kvr_text_without_bom(token);
    while (token.size > 0 && isspace((unsigned char)token.data[token.size - 1])) {
        token.size--;
    }
    bool printable = token.size > 0;
    for (size_t i = 0; i < token.size; i++) {
        printable = printable && token.data[i] > ' ' && token.data[i] <= '~';
    }
    if (!printable) {
        return kvr_fail(error, KVR_EINVAL, "%s: the token must be one word of ASCII", from);
    }
    control->token = kvr_text_dup(token);
    return control->token ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory");
}

static kvr_status read_token(kvr_control *control, const char *path, kvr_error *error) {
    const char *variable = getenv("KVROUTE_TOKEN");
    if (!path) {
        return variable && *variable
                   ? keep_token(control, kvr_text_of(variable), "KVROUTE_TOKEN", error)
                   : KVR_OK;
    }
    kvr_buf content = {0};
    kvr_status status = kvr_buf_read_file(&content, path, KVR_MAX_NAME_BYTES, error);
    if (status == KVR_OK) {
        status = keep_token(control, kvr_buf_text(&content), path, error);
    }
    kvr_buf_free(&content);
    return status;
}

kvr_status kvr_access_start(kvr_control *control, const kvr_address *address,
                            const char *token_file, kvr_error *error) {
    control->loopback = kvr_address_is_loopback(address);
    kvr_status status = read_token(control, token_file, error);
    if (status == KVR_OK && !control->loopback && !control->token && !control->no_auth) {
        return kvr_fail(error, KVR_EINVAL,
                        "the control port at %s is not on loopback, so it needs a bearer token: "
                        "give --token-file FILE or KVROUTE_TOKEN, or waive it with --no-auth",
                        address->host);
    }
    return status;
}

/* Its time depends on the lengths alone, so it tells nothing of how much was right. */
static bool bears_token(kvr_text header, const char *token) {
    size_t skip = strlen("Bearer ");
    if (header.size < skip || !kvr_text_is_nocase((kvr_text){header.data, skip}, "Bearer ")) {
        return false;
    }
    size_t size = strlen(token);
    volatile size_t difference = (header.size - skip) ^ size;
    for (size_t i = 0; i < header.size - skip; i++) {
        difference |= (unsigned char)(header.data[skip + i] ^ token[i % size]);
    }
    return difference == 0;
}

/* A page can reach loopback under its own name, by changing what that resolves to. It cannot do so
 * under "localhost" or a number. */
static bool is_local_host(kvr_text host) {
    if (host.size == 0 || host.data[0] == '[') {
        return true;
    }
    host = kvr_text_cut(&host, ':');
    size_t numeric = 0;
    while (numeric < host.size &&
           (host.data[numeric] == '.' || isdigit((unsigned char)host.data[numeric]))) {
        numeric++;
    }
    return numeric == host.size || kvr_text_is_nocase(host, "localhost");
}

static bool is_own_origin(kvr_text origin, kvr_text host) {
    kvr_text_cut(&origin, '/');
    kvr_text_cut(&origin, '/');
    return origin.data && kvr_text_equal(origin, host);
}

/* NULL, or why the request looks like the work of another site's page. */
static const char *foreign_sign(const kvr_control *control, kvr_http_headers headers) {
    kvr_text host = kvr_http_header(headers, "host");
    kvr_text origin = kvr_http_header(headers, "origin");
    kvr_text site = kvr_http_header(headers, "sec-fetch-site");
    if ((origin.data && !is_own_origin(origin, host)) ||
        (site.data && !kvr_text_is(site, "same-origin") && !kvr_text_is(site, "none"))) {
        return "a page on another origin may not use the control port";
    }
    if (control->loopback && !control->no_auth && !is_local_host(host)) {
        return "the Host header must be localhost or an IP address; to use another name, set a "
               "token with --token-file";
    }
    return NULL;
}

/* NULL, or why not. A browser adds no bearer token by itself, so with one the origin does not
 * matter. */
static const char *denial(const kvr_control *control, kvr_http_headers headers) {
    if (!control->token) {
        return foreign_sign(control, headers);
    }
    return bears_token(kvr_http_header(headers, "authorization"), control->token)
               ? NULL
               : "send the control port's token, as Authorization: Bearer TOKEN";
}

bool kvr_access_allows(const kvr_control *control, kvr_http_headers headers) {
    return !denial(control, headers);
}

int kvr_access_check(kvr_control_call *call) {
    kvr_control *control = call->control;
    const char *reason = denial(control, call->request->headers);
    if (!reason) {
        return 0;
    }
    call->headers = control->token ? "WWW-Authenticate: Bearer\r\n" : NULL;
    control->denied[control->token ? KVR_DENIED_TOKEN : KVR_DENIED_ORIGIN]++;
    kvr_log_limited(&control->denials, call->now_s, KVR_LOG_WARN, "denied a request: %s", reason);
    return kvr_refuse(call, control->token ? 401 : 403, "%s", reason);
}
