/* tap_print.h: the lines that `kvroute tap` prints and records. Each function appends whole ones.
 */
#ifndef KVR_CLI_TAP_PRINT_H
#define KVR_CLI_TAP_PRINT_H

#include "core/base/buf.h"

typedef struct {
    bool json;
    bool salts;
    const char *topic; /* NULL unless senders are told apart by it */
} kvr_tap_style;

void kvr_tap_print_event(kvr_buf *out, const kvr_tap_style *style, uint64_t seq,
                         const kvr_batch *batch, const kvr_event *event,
                         const kvr_verdict *verdict);

/* Something that happened to the stream, such as "restart". `detail` may be NULL. */
void kvr_tap_print_note(kvr_buf *out, const kvr_tap_style *style, const char *what,
                        const char *detail);

void kvr_tap_record_header(kvr_buf *out, const char *endpoint);

/* `topic` may be NULL. */
void kvr_tap_record_batch(kvr_buf *out, uint64_t worker, const char *topic, uint64_t seq,
                          kvr_text payload);

#endif
