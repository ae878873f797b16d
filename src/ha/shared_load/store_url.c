#include "ha/shared_load/store_url.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"

enum { DEFAULT_PORT = 6379 };
static const char DEFAULT_CHANNEL[] = "kvroute";

/* Copies from `at` to `end`, and undoes %XX. False if it is too long or holds a zero byte. */
static bool decode(const char *at, const char *end, char word[KVR_MAX_STORE_WORD_BYTES + 1]) {
    size_t size = 0;
    for (; at < end; at++) {
        char byte = *at;
        if (byte == '%' && end - at > 2 && isxdigit((unsigned char)at[1]) &&
            isxdigit((unsigned char)at[2])) {
            byte = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        }
        if (byte == '\0' || size == KVR_MAX_STORE_WORD_BYTES) {
            return false;
        }
        word[size++] = byte;
    }
    word[size] = '\0';
    return true;
}

/* A lone word is a password, as it is to redis-cli. */
static bool read_login(const char *at, const char *end, kvr_store_url *url) {
    const char *colon = memchr(at, ':', (size_t)(end - at));
    return (!colon || decode(at, colon, url->user)) &&
           decode(colon ? colon + 1 : at, end, url->password);
}

static bool read_address(kvr_text text, kvr_address *address) {
    char with_port[sizeof address->host + sizeof "[]:65535"];
    int size = snprintf(with_port, sizeof with_port, "%.*s:%d", KVR_TEXT_ARG(text), DEFAULT_PORT);
    return (size_t)size < sizeof with_port &&
           (kvr_address_parse(text, address, NULL) == KVR_OK ||
            kvr_address_parse(kvr_text_of(with_port), address, NULL) == KVR_OK) &&
           address->port != 0;
}

kvr_status kvr_store_url_parse(const char *text, kvr_store_url *url, kvr_error *error) {
    *url = (kvr_store_url){0};
    kvr_text whole = kvr_text_of(text);
    if (kvr_text_starts(whole, "rediss://") || kvr_text_starts(whole, "valkeys://")) {
        return kvr_fail(error, KVR_EINVAL,
                        "load store: TLS is not supported; use redis:// through a local tunnel");
    }
    if (!kvr_text_starts(whole, "redis://") && !kvr_text_starts(whole, "valkey://")) {
        return kvr_fail(error, KVR_EINVAL,
                        "load store: expected redis://[[USER]:PASSWORD@]HOST[:PORT][/CHANNEL]");
    }
    const char *start = strchr(text, ':') + strlen("://");
    const char *login_end = strrchr(start, '@');
    const char *host = login_end ? login_end + 1 : start;
    const char *host_end = strchrnul(host, '/');
    /* Many tools write the default database as /0. */
    bool named = host_end[0] && host_end[1] && strcmp(host_end, "/0") != 0;
    const char *channel = named ? host_end + 1 : DEFAULT_CHANNEL;
    if (!read_address((kvr_text){host, (size_t)(host_end - host)}, &url->address)) {
        return kvr_fail(error, KVR_EINVAL, "the load store's host or port is not valid");
    }
    if ((login_end && !read_login(start, login_end, url)) ||
        !decode(channel, channel + strlen(channel), url->channel)) {
        return kvr_fail(error, KVR_EINVAL,
                        "load store: a user, password or channel has %%00, or over %d bytes",
                        KVR_MAX_STORE_WORD_BYTES);
    }
    return KVR_OK;
}
