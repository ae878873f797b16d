#include "ha/shared_load/store_url.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "io/net/tls.h"

enum { DEFAULT_PORT = 6379 };
static const char DEFAULT_CHANNEL[] = "kvroute";

/* Copies from `at` to `end`, and undoes %XX. False if it is too long or holds a zero byte. */
static bool decode(const char *at, const char *end, char word[KVR_MAX_STORE_WORD_BYTES + 1]) {
    kvr_buf storage = {0};
    kvr_text plain = kvr_url_decode((kvr_text){at, (size_t)(end - at)}, false, &storage);
    int size = snprintf(word, KVR_MAX_STORE_WORD_BYTES + 1, "%.*s", KVR_TEXT_ARG(plain));
    bool is_whole =
        !storage.failed && (size_t)size == plain.size && size <= KVR_MAX_STORE_WORD_BYTES;
    kvr_buf_free(&storage);
    return is_whole;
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

/* `at` is the question mark, or the end. Settings that are meant for other clients are ignored. */
static kvr_status read_query(const char *at, kvr_store_url *url, kvr_error *error) {
    for (const char *end; *at != '\0'; at = end) {
        end = strchrnul(++at, '&');
        kvr_text name = {at, strcspn(at, "=&")};
        const char *start = at + name.size + (at[name.size] == '=');
        kvr_text value = {start, (size_t)(end - start)};
        if (kvr_text_is(name, "ssl") || kvr_text_is(name, "tls")) {
            url->tls |= !kvr_text_is_nocase(value, "false") && !kvr_text_is(value, "0");
        } else if ((kvr_text_is(name, "ca_file") || kvr_text_is(name, "ssl_ca_certs")) &&
                   !decode(start, end, url->ca_file)) {
            return kvr_fail(error, KVR_EINVAL, "load store: the path of its CA file is not valid");
        }
    }
    if (url->ca_file[0] && !url->tls) {
        return kvr_fail(error, KVR_EINVAL, "load store: a CA file needs rediss://");
    }
    return url->ca_file[0] ? kvr_ca_file_check(url->ca_file, error) : KVR_OK;
}

kvr_status kvr_store_url_parse(const char *text, kvr_store_url *url, kvr_error *error) {
    *url = (kvr_store_url){0};
    kvr_text whole = kvr_text_of(text);
    url->tls = kvr_text_starts(whole, "rediss://") || kvr_text_starts(whole, "valkeys://");
    if (!url->tls && !kvr_text_starts(whole, "redis://") && !kvr_text_starts(whole, "valkey://")) {
        return kvr_fail(error, KVR_EINVAL,
                        "load store: expected redis://[[USER]:PASSWORD@]HOST[:PORT][/CHANNEL]");
    }
    const char *start = strchr(text, ':') + strlen("://");
    const char *login_end = strrchr(start, '@');
    const char *host = login_end ? login_end + 1 : start;
    const char *query = strchrnul(host, '?');
    const char *host_end = host + strcspn(host, "/?");
    kvr_text path = {host_end, (size_t)(query - host_end)};
    /* Many tools write the default database as /0. */
    kvr_text channel = path.size > 1 && !kvr_text_is(path, "/0")
                           ? (kvr_text){path.data + 1, path.size - 1}
                           : kvr_text_of(DEFAULT_CHANNEL);
    if (!read_address((kvr_text){host, (size_t)(host_end - host)}, &url->address)) {
        return kvr_fail(error, KVR_EINVAL, "the load store's host or port is not valid");
    }
    if ((login_end && !read_login(start, login_end, url)) ||
        !decode(channel.data, channel.data + channel.size, url->channel)) {
        return kvr_fail(error, KVR_EINVAL,
                        "load store: a user, password or channel has %%00, or over %d bytes",
                        KVR_MAX_STORE_WORD_BYTES);
    }
    return read_query(query, url, error);
}
