#include "fleet/discovery/kube_url.h"

#include <stdio.h>

#include "core/base/cut.h"
#include "core/base/status.h"
#include "io/net/address.h"

static const char SCHEME[] = "kubernetes://";

bool kvr_is_kube_url(const char *text) {
    return kvr_text_starts(kvr_text_of(text), SCHEME);
}

/* An object's name, a namespace or a port's name. */
static bool copy_name(char *room, size_t size, kvr_text name) {
    snprintf(room, size, "%.*s", KVR_TEXT_ARG(name));
    return name.size > 0 && strspn(room, "abcdefghijklmnopqrstuvwxyz0123456789-.") == name.size;
}

/* A comma ends a spec's URL on the command line, so a plus stands for one. */
static bool copy_selector(kvr_kube_url *url, kvr_text escaped) {
    kvr_buf storage = {0};
    kvr_text selector = kvr_url_decode(escaped, false, &storage);
    snprintf(url->name, sizeof url->name, "%.*s", KVR_TEXT_ARG(selector));
    kvr_buf_free(&storage);
    for (char *at = strchr(url->name, '+'); at; at = strchr(at, '+')) {
        *at = ',';
    }
    return selector.size > 0 && strlen(url->name) == selector.size;
}

static kvr_status read_port(kvr_kube_url *url, kvr_text port, kvr_error *error) {
    uint64_t number;
    if (url->kind == KVR_KUBE_POOL && port.data) {
        return kvr_fail(error, KVR_EINVAL,
                        "an InferencePool has its own targetPorts: give no port");
    }
    if (kvr_text_to_u64(port, &number) && number > 0 && number <= UINT16_MAX) {
        url->port = (uint32_t)number;
    } else if (url->kind == KVR_KUBE_PODS) {
        return kvr_fail(error, KVR_EINVAL,
                        "pods need their port's number, as in kubernetes://pods:8000/app=vllm");
    } else if (port.data && !copy_name(url->port_name, sizeof url->port_name, port)) {
        return kvr_fail(error, KVR_EINVAL, "'%.*s' is not a port", KVR_TEXT_ARG(port));
    }
    return KVR_OK;
}

static kvr_status read_query(kvr_kube_url *url, kvr_text query, kvr_error *error) {
    while (query.data) {
        kvr_text item = kvr_text_cut(&query, '&');
        kvr_text value = item;
        kvr_text name = kvr_text_cut(&value, '=');
        if (kvr_text_is(item, "scheme=https")) {
            url->is_https = true;
        } else if (!kvr_text_is(name, "namespace") ||
                   !copy_name(url->namespace_name, sizeof url->namespace_name, value)) {
            return kvr_fail(error, KVR_EINVAL, "'%.*s' is neither namespace=NAME nor scheme=https",
                            KVR_TEXT_ARG(item));
        }
    }
    return KVR_OK;
}

kvr_status kvr_kube_url_parse(const char *text, kvr_kube_url *url, kvr_error *error) {
    kvr_text query = kvr_text_of(text + strlen(SCHEME));
    kvr_text name = kvr_text_cut(&query, '?');
    kvr_text port = kvr_text_cut(&name, '/');
    kvr_text kind = kvr_text_cut(&port, ':');
    *url = (kvr_kube_url){.kind = kvr_text_is(kind, "pool")   ? KVR_KUBE_POOL
                                  : kvr_text_is(kind, "pods") ? KVR_KUBE_PODS
                                                              : KVR_KUBE_SERVICE};
    bool is_valid = url->kind == KVR_KUBE_PODS ? copy_selector(url, name)
                                               : copy_name(url->name, sizeof url->name, name);
    if (!is_valid || (url->kind == KVR_KUBE_SERVICE && !kvr_text_is(kind, "service"))) {
        return kvr_fail(error, KVR_EINVAL,
                        "write kubernetes://pool/NAME, kubernetes://pods:PORT/SELECTOR or "
                        "kubernetes://service/NAME");
    }
    kvr_status status = read_port(url, port, error);
    return status == KVR_OK ? read_query(url, query, error) : status;
}
