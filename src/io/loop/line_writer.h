/* line_writer.h: appends lines to a file or a pipe from a thread of its own, so that a stalled disk
 * or reader never blocks a loop. Lines that do not fit the queue are dropped whole, and counted.
 * Any thread may call any function here but the last. None of them logs. */
#ifndef KVR_IO_LOOP_LINE_WRITER_H
#define KVR_IO_LOOP_LINE_WRITER_H

#include "kvroute.h"

typedef struct kvr_line_writer kvr_line_writer;

typedef struct {
    const char *path; /* appended to; a named pipe may have no reader yet. NULL means `fd` */
    int fd;           /* stays the caller's, and must stay open */
    unsigned mode;    /* of a file that is created; 0 is 0600 */
    size_t max_bytes; /* queued and being written; 0 is 4 MiB */
} kvr_line_writer_options;

typedef struct {
    uint64_t written; /* lines */
    uint64_t dropped; /* lines: the queue was full, or the file could not be written */
    int error;        /* the errno of the latest write or reopening, or 0 if that succeeded */
} kvr_line_writer_stats;

/* NULL on failure. The error names the path. */
kvr_line_writer *kvr_line_writer_open(const kvr_line_writer_options *options, kvr_error *error);

/* Queues a copy of `line`, which ends in a newline. False if it was dropped. */
bool kvr_line_writer_put(kvr_line_writer *writer, kvr_text line);

/* Opens the path again before the next write, for log rotation. If that fails, the old file stays.
 */
void kvr_line_writer_reopen(kvr_line_writer *writer);

kvr_line_writer_stats kvr_line_writer_get_stats(kvr_line_writer *writer);

/* Waits up to `wait_s` for the queue to be written, and frees the writer. Accepts NULL. */
void kvr_line_writer_close(kvr_line_writer *writer, double wait_s);

#endif
