
#include "core/base/array.h"
#include "core/base/text.h"
#include "io/http/message.h"

/* Every line ends in CRLF, none continues the one before, and no control character is inside. */
static bool has_strict_lines(const unsigned char *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) {
        if (bytes[i] >= ' ' || bytes[i] == '\t') {
            continue;
        }
        if (bytes[i] != '\r' || ++i == size || bytes[i] != '\n' ||
            (i + 1 < size && (bytes[i + 1] == ' ' || bytes[i + 1] == '\t'))) {
            return false;
        }
    }
    return bytes[size - 1] == '\n';
}

/* Returns NULL, or the error. */
static const char *read_framing(kvr_http_head *head, bool is_request) {
    unsigned framings = 0;
    head->body = (kvr_http_body){is_request ? KVR_FRAMED_BY_LENGTH : KVR_FRAMED_BY_CLOSE, 0, 0, 0};
    for (uint32_t i = 0; i < head->header_count; i++) {
        kvr_pair header = head->headers[i];
        if (memchr(header.name.data, ' ', header.name.size)) {
            return "a header's name has a space in it";
        }
        if (kvr_text_is_nocase(header.name, "content-length")) {
            framings++;
            head->body.framing = KVR_FRAMED_BY_LENGTH;
            if (!kvr_text_to_u64(header.value, &head->body.left)) {
                return "Content-Length is not a number";
            }
        } else if (kvr_text_is_nocase(header.name, "transfer-encoding")) {
            framings++;
            head->body.framing = KVR_FRAMED_BY_CHUNKS;
            if (head->is_http10 || !kvr_text_is_nocase(header.value, "chunked")) {
                return "the only Transfer-Encoding is chunked, with HTTP/1.1";
            }
        }
    }
    return framings > 1 ? "more than one header gives the body's length" : NULL;
}

static const char *check(kvr_http_head *head, bool is_request, kvr_text bytes) {
    if (!has_strict_lines((const unsigned char *)bytes.data, head->size)) {
        return "a line does not end in CRLF, is folded, or holds a control character";
    }
    return read_framing(head, is_request);
}

static bool has_blank_line(kvr_text bytes, size_t seen) {
    size_t start = seen < 2 ? 0 : seen - 2;
    return memmem(bytes.data + start, bytes.size - start, "\n\r\n", 3) ||
           memmem(bytes.data + start, bytes.size - start, "\n\n", 2);
}

kvr_read_result kvr_http_read_head(kvr_http_head *head, bool is_request, kvr_text bytes,
                                   size_t seen) {
    bool is_full = bytes.size >= KVR_HTTP_MAX_HEAD_BYTES;
    bytes.size = KVR_MIN(bytes.size, (size_t)KVR_HTTP_MAX_HEAD_BYTES);
    if (bytes.size == 0 || (seen > 0 && !is_full && !has_blank_line(bytes, seen))) {
        return KVR_READ_MORE;
    }
    kvr_read_result result = kvr_http_parse_head(head, is_request, bytes);
    if (result != KVR_READ_DONE) {
        return result == KVR_READ_MORE && is_full ? KVR_READ_TOO_LARGE : result;
    }
    head->error = check(head, is_request, bytes);
    return head->error ? KVR_READ_BAD : KVR_READ_DONE;
}
