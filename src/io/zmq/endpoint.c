#include <sys/un.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "io/zmq/sockets.h"

enum { SCHEME_BYTES = sizeof "tcp://" - 1, MAX_HOST_BYTES = 255 };

static bool is_host(kvr_text host) {
    static const char NAME[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_%:";
    bool bracketed = host.size > 2 && host.data[0] == '[' && host.data[host.size - 1] == ']';
    kvr_text name = bracketed ? (kvr_text){host.data + 1, host.size - 2} : host;
    return name.size > 0 && name.size <= MAX_HOST_BYTES && strspn(name.data, NAME) >= name.size &&
           (bracketed || !memchr(name.data, ':', name.size));
}

/* NULL if `address` is good. */
static const char *tcp_error(const char *address, bool bind) {
    const char *colon = strrchr(address, ':');
    if (!colon || strchr(colon, ']')) {
        return "it has no port";
    }
    kvr_text host = {address, (size_t)(colon - address)};
    if (kvr_text_is(host, "*") && !bind) {
        return "* is only for binding; name the engine's host";
    }
    if (!kvr_text_is(host, "*") && !is_host(host)) {
        return "its host is not a name, an IPv4 address or an IPv6 address in brackets";
    }
    uint64_t port = 0;
    bool is_port = strcmp(colon, ":*") == 0 || kvr_text_to_u64(kvr_text_of(colon + 1), &port);
    return is_port && port <= UINT16_MAX && (port > 0 || bind) ? NULL
                                                               : "its port is not from 1 to 65535";
}

static const char *ipc_error(const char *path) {
    if (path[0] == '\0' || path[0] == '*') {
        return "it has no path";
    }
    return strlen(path) < sizeof((struct sockaddr_un){0}).sun_path ? NULL : "its path is too long";
}

kvr_status kvr_endpoint_check(const char *endpoint, bool bind, kvr_error *error) {
    kvr_text text = kvr_text_of(endpoint);
    const char *cause = "write tcp://HOST:PORT or ipc://PATH";
    if (kvr_text_starts(text, "tcp://")) {
        cause = tcp_error(endpoint + SCHEME_BYTES, bind);
    } else if (kvr_text_starts(text, "ipc://")) {
        cause = ipc_error(endpoint + SCHEME_BYTES);
    }
    return cause ? kvr_fail(error, KVR_EINVAL, "\"%.300s\" is not a ZMQ endpoint: %s",
                            endpoint ? endpoint : "", cause)
                 : KVR_OK;
}
