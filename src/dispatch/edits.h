/* edits.h: changes the top-level fields of a JSON body, and leaves every other byte as it was. */
#ifndef KVR_DISPATCH_EDITS_H
#define KVR_DISPATCH_EDITS_H

#include "dispatch/request_body.h"

enum { KVR_MAX_EDITED_FIELDS = 24 };

/* Zeroed, it changes nothing. The names are static. */
typedef struct {
    const char *removed[KVR_MAX_EDITED_FIELDS];
    size_t removed_count;
    kvr_buf added; /* members, with commas between them */
} kvr_edits;

/* Removes the field however it is escaped, and however often it is repeated. */
void kvr_edits_remove(kvr_edits *edits, const char *name);

/* Likewise, and adds the field anew. Write its value to the buffer that is returned. */
kvr_buf *kvr_edits_set(kvr_edits *edits, const char *name);

bool kvr_edits_change(const kvr_edits *edits, const kvr_request_body *body);

/* Appends the edited `text`, from which `body` was read without error. */
void kvr_edits_apply(const kvr_edits *edits, const kvr_request_body *body, kvr_text text,
                     kvr_buf *out);

void kvr_edits_free(kvr_edits *edits);

#endif
