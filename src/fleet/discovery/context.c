#include "fleet/discovery/context.h"

#include <stdlib.h>

#include "core/base/text.h"

bool kvr_replace_host(char **url, const char *name, const char *ip, uint32_t port_offset) {
    const char *scheme_end = *url ? strstr(*url, "://") : NULL;
    const char *host = scheme_end ? scheme_end + strlen("://") : NULL;
    if (!host || !kvr_text_is_nocase((kvr_text){host, strcspn(host, ":/")}, name)) {
        return true;
    }
    kvr_buf moved = {0};
    kvr_buf_add(&moved, *url, (size_t)(host - *url));
    kvr_buf_printf(&moved, strchr(ip, ':') ? "[%s]" : "%s", ip);
    char *rest = *url + (host - *url) + strlen(name);
    if (port_offset > 0 && *rest == ':') {
        kvr_buf_printf(&moved, ":%lu", strtoul(rest + 1, &rest, 10) + port_offset);
    }
    kvr_buf_puts(&moved, rest);
    free(*url);
    kvr_buf_string(&moved);
    *url = moved.data;
    return !moved.failed;
}

bool kvr_replace_spec(kvr_spec *kept, const kvr_spec *spec) {
    kvr_spec copy = {0};
    bool ok = kvr_spec_copy(&copy, spec);
    kvr_spec_free(ok ? kept : &copy);
    if (ok) {
        *kept = copy;
    }
    return ok;
}
