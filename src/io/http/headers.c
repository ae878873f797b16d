#include "io/http/headers.h"

#include <strings.h>

#include "core/base/text.h"

static const char *const hop_by_hop[] = {"connection",
                                         "content-length",
                                         "expect",
                                         "host",
                                         "keep-alive",
                                         "proxy-authenticate",
                                         "proxy-authorization",
                                         "proxy-connection",
                                         "te",
                                         "trailer",
                                         "transfer-encoding",
                                         "upgrade",
                                         NULL};

kvr_text kvr_http_header(kvr_http_headers headers, const char *name) {
    size_t size = strlen(name);
    for (uint32_t i = 0; i < headers.count; i++) {
        if (headers.items[i].name.size == size && kvr_text_is_nocase(headers.items[i].name, name)) {
            return headers.items[i].value;
        }
    }
    return (kvr_text){0};
}

void kvr_http_put_header(kvr_buf *lines, const char *name, kvr_text value) {
    kvr_buf_puts(lines, name);
    kvr_buf_puts(lines, ": ");
    size_t start = lines->size;
    kvr_buf_add(lines, value.data, value.size);
    for (size_t i = start; i < lines->size; i++) {
        if ((unsigned char)lines->data[i] < ' ' || lines->data[i] == 0x7f) {
            lines->data[i] = '?';
        }
    }
    kvr_buf_puts(lines, "\r\n");
}

void kvr_http_put_number(kvr_buf *lines, const char *name, uint64_t value) {
    kvr_buf_puts(lines, name);
    kvr_buf_puts(lines, ": ");
    kvr_buf_put_u64(lines, value);
    kvr_buf_puts(lines, "\r\n");
}

static bool is_one_of(kvr_text name, const char *const *names) {
    for (; *names; names++) {
        if ((name.data[0] | ' ') == (**names | ' ') && kvr_text_is_nocase(name, *names)) {
            return true;
        }
    }
    return false;
}

/* Whether a list such as "close, x-hop" has `name` in it. */
static bool is_listed(kvr_text name, kvr_text list) {
    for (size_t start = 0, end = 0; start < list.size; start = ++end) {
        while (end < list.size && !strchr(", \t", list.data[end])) {
            end++;
        }
        if (end - start == name.size && strncasecmp(list.data + start, name.data, name.size) == 0) {
            return true;
        }
    }
    return false;
}

static bool is_connection(kvr_text name) {
    return name.size == strlen("connection") && kvr_text_is_nocase(name, "connection");
}

static bool is_named_by_connection(kvr_text name, kvr_http_headers headers) {
    for (uint32_t i = 0; i < headers.count; i++) {
        if (is_connection(headers.items[i].name) && is_listed(name, headers.items[i].value)) {
            return true;
        }
    }
    return false;
}

void kvr_http_forward_headers(kvr_buf *lines, kvr_http_headers headers, const char *const *except) {
    bool has_connection = kvr_http_header(headers, "connection").data;
    for (uint32_t i = 0; i < headers.count; i++) {
        const kvr_pair *header = &headers.items[i];
        if (!is_one_of(header->name, hop_by_hop) && !is_one_of(header->name, except) &&
            !(has_connection && is_named_by_connection(header->name, headers))) {
            kvr_buf_add(lines, header->name.data, header->name.size);
            kvr_buf_puts(lines, ": ");
            kvr_buf_add(lines, header->value.data, header->value.size);
            kvr_buf_puts(lines, "\r\n");
        }
    }
}
