#include "ports/control/status/page.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "core/base/assets.h"

#define ASSET(name) "src/ports/control/status/assets/" name

static const char *const styles[] = {ASSET("page.css"), NULL};
static const char *const scripts[] = {ASSET("common.js"),  ASSET("overview.js"),
                                      ASSET("workers.js"), ASSET("decisions.js"),
                                      ASSET("poll.js"),    NULL};

static void put_asset(kvr_buf *out, const char *path) {
    kvr_text content = kvr_asset_find(path);
    kvr_buf_add(out, content.data, content.size);
}

static void put_element(kvr_buf *out, const char *tag, const char *nonce,
                        const char *const *paths) {
    kvr_buf_printf(out, "<%s nonce=\"%s\">\n", tag, nonce);
    for (; *paths; paths++) {
        put_asset(out, *paths);
    }
    kvr_buf_printf(out, "</%s>\n", tag);
}

/* The script only ever sets text. Should a bug change that, the browser still runs nothing without
 * this reply's nonce, parses no string as markup, and talks to no other origin. */
static void put_headers(kvr_buf *out, const char *nonce) {
    kvr_buf_printf(out,
                   "Content-Security-Policy: default-src 'none'; script-src 'nonce-%s'; "
                   "style-src 'nonce-%s'; connect-src 'self'; img-src data:; base-uri 'none'; "
                   "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
                   "\r\nCache-Control: no-store\r\nReferrer-Policy: no-referrer\r\n",
                   nonce, nonce);
}

void kvr_page_serve(kvr_http_call *call) {
    uint64_t random[2] = {0};
    bool unguessable = getentropy(random, sizeof random) == 0;
    char nonce[33];
    snprintf(nonce, sizeof nonce, "%016" PRIx64 "%016" PRIx64, random[0], random[1]);

    kvr_buf headers = {0}, body = {0};
    put_headers(&headers, nonce);
    put_asset(&body, ASSET("page.html"));
    put_element(&body, "style", nonce, styles);
    put_element(&body, "script", nonce, scripts);

    kvr_http_reply page = {.status = 200,
                           .content_type = "text/html; charset=utf-8",
                           .headers = kvr_buf_text(&headers),
                           .body = kvr_buf_text(&body)};
    bool whole = unguessable && !headers.failed && !body.failed;
    kvr_http_respond(call, whole ? &page : &(kvr_http_reply){.status = 500});
    kvr_buf_free(&headers);
    kvr_buf_free(&body);
}
