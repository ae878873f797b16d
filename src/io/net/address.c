#include "io/net/address.h"

#include <arpa/inet.h>
#include <event2/http.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "io/net/tls.h"

enum { HTTP_PORT = 80, HTTPS_PORT = 443, LOOPBACK_NET = 127 };

static bool is_made_of(kvr_text text, const char *punctuation) {
    for (size_t i = 0; i < text.size; i++) {
        char c = text.data[i];
        bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
        if (!is_letter && !(c >= '0' && c <= '9') && !(c && strchr(punctuation, c))) {
            return false;
        }
    }
    return true;
}

static bool copy_into(char *field, size_t capacity, kvr_text text) {
    if (text.size >= capacity) {
        return false;
    }
    memcpy(field, text.data, text.size);
    field[text.size] = '\0';
    return true;
}

static bool read_host(kvr_text host, kvr_address *address) {
    if (host.size > 2 && host.data[0] == '[' && host.data[host.size - 1] == ']') {
        struct in6_addr number;
        host = (kvr_text){host.data + 1, host.size - 2};
        return is_made_of(host, ":.") && copy_into(address->host, sizeof address->host, host) &&
               inet_pton(AF_INET6, address->host, &number) == 1;
    }
    return host.size > 0 && is_made_of(host, ".-_") &&
           copy_into(address->host, sizeof address->host, host);
}

/* Returns NULL, or what is wrong. Without a port, `address` keeps the one that it has. */
static const char *read_authority(kvr_text text, kvr_address *address, bool *has_port) {
    const char *colon = text.size > 0 ? memrchr(text.data, ':', text.size) : NULL;
    *has_port = colon && text.data[text.size - 1] != ']';
    kvr_text host = {text.data, *has_port ? (size_t)(colon - text.data) : text.size};
    if (!read_host(host, address)) {
        return "the host must be a name, an IPv4 address, or an IPv6 address in brackets";
    }
    uint64_t port = address->port;
    if (*has_port && (!kvr_text_to_u64((kvr_text){colon + 1, text.size - host.size - 1}, &port) ||
                      port > UINT16_MAX)) {
        return "the port must be a number up to 65535";
    }
    address->port = (uint16_t)port;
    return NULL;
}

kvr_status kvr_address_parse(kvr_text text, kvr_address *address, kvr_error *error) {
    *address = (kvr_address){0};
    bool has_port;
    const char *cause = read_authority(text, address, &has_port);
    if (cause || !has_port) {
        return kvr_fail(error, KVR_EINVAL, "'%.*s' is not HOST:PORT, as in 127.0.0.1:8000: %s",
                        KVR_TEXT_ARG(text), cause ? cause : "it has no port");
    }
    return KVR_OK;
}

/* `text` is what follows the scheme. */
static const char *read_url(kvr_text text, kvr_url *url) {
    const char *slash = memchr(text.data, '/', text.size);
    kvr_text authority = {text.data, slash ? (size_t)(slash - text.data) : text.size};
    kvr_text path = {text.data + authority.size, text.size - authority.size};
    while (path.size > 0 && path.data[path.size - 1] == '/') {
        path.size--;
    }
    if (!is_made_of(path, "/.-_~%:+@") || !copy_into(url->prefix, sizeof url->prefix, path)) {
        return "the path must be short and plain, with no query";
    }
    bool has_port;
    const char *cause = read_authority(authority, &url->address, &has_port);
    return cause || url->address.port > 0 ? cause : "the port must not be 0";
}

kvr_status kvr_url_parse(kvr_text text, kvr_url *url, kvr_error *error) {
    bool tls = kvr_text_starts(text, "https://");
    const char *scheme = tls ? "https://" : "http://";
    *url = (kvr_url){.address.port = tls ? HTTPS_PORT : HTTP_PORT, .tls = tls};
    if (!kvr_text_starts(text, scheme)) {
        return kvr_fail(error, KVR_EINVAL, "'%.*s' is not a URL such as http://HOST:8000",
                        KVR_TEXT_ARG(text));
    }
    kvr_text rest = {text.data + strlen(scheme), text.size - strlen(scheme)};
    const char *at = memchr(rest.data, '@', rest.size);
    if (at && !memchr(rest.data, '/', (size_t)(at - rest.data))) {
        return kvr_fail(error, KVR_EINVAL, "a URL must not hold a user name or a password");
    }
    const char *cause = read_url(rest, url);
    if (cause) {
        return kvr_fail(error, KVR_EINVAL, "'%.*s' is a bad URL: %s", KVR_TEXT_ARG(text), cause);
    }
    return KVR_OK;
}

kvr_status kvr_url_set_ca_file(kvr_url *url, const char *path, kvr_error *error) {
    if (!path || !path[0]) {
        return KVR_OK;
    }
    if (!url->tls) {
        return kvr_fail(error, KVR_EINVAL, "a CA file needs an https:// URL");
    }
    if (!copy_into(url->ca_file, sizeof url->ca_file, kvr_text_of(path))) {
        return kvr_fail(error, KVR_EINVAL, "a CA file's path has at most %zu bytes",
                        sizeof url->ca_file - 1);
    }
    return kvr_ca_file_check(path, error);
}

bool kvr_address_is_loopback(const kvr_address *address) {
    struct in_addr four;
    struct in6_addr six;
    if (inet_pton(AF_INET, address->host, &four) == 1) {
        return ntohl(four.s_addr) >> 24 == LOOPBACK_NET;
    }
    if (inet_pton(AF_INET6, address->host, &six) == 1) {
        return IN6_IS_ADDR_LOOPBACK(&six);
    }
    return kvr_text_is_nocase(kvr_text_of(address->host), "localhost");
}

void kvr_address_write(kvr_buf *out, const kvr_address *address) {
    bool is_six = strchr(address->host, ':');
    kvr_buf_printf(out, is_six ? "[%s]:%u" : "%s:%u", address->host, address->port);
}

kvr_text kvr_url_decode(kvr_text text, bool is_query, kvr_buf *storage) {
    char *escaped = kvr_text_dup(text);
    size_t size = 0;
    char *plain = escaped ? evhttp_uridecode(escaped, is_query, &size) : NULL;
    kvr_buf_clear(storage);
    kvr_buf_add(storage, plain, size);
    storage->failed |= !plain;
    free(escaped);
    free(plain);
    return storage->failed ? (kvr_text){0} : kvr_buf_text(storage);
}
