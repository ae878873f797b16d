/* access_log.h: a request's line in the access log. docs/front-door.md lists its fields. */
#ifndef KVR_DISPATCH_ACCESS_LOG_H
#define KVR_DISPATCH_ACCESS_LOG_H

#include "dispatch/record.h"

/* Appends one line of JSON, for a record that ends now. */
void kvr_access_log_format(const kvr_record *record, kvr_buf *line);

/* Appends a time since 1970, as in 2026-12-25T07:50:46.985Z. */
void kvr_put_utc(kvr_buf *out, double time_s);

#endif
