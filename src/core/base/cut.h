/* cut.h: taking a text apart at a separator. */
#ifndef KVR_CORE_BASE_CUT_H
#define KVR_CORE_BASE_CUT_H

#include "core/base/text.h"

/* Returns what comes before the first `mark`, and leaves in `text` what comes after it. With no
 * mark it returns everything, and `text` becomes absent. */
static inline kvr_text kvr_text_cut(kvr_text *text, char mark) {
    const char *at = text->size > 0 ? memchr(text->data, mark, text->size) : NULL;
    kvr_text head = {text->data, at ? (size_t)(at - text->data) : text->size};
    *text = at ? (kvr_text){at + 1, text->size - head.size - 1} : (kvr_text){0};
    return head;
}

#endif
