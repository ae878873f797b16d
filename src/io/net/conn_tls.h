/* conn_tls.h: what conn.c and conn_tls.c call in each other. */
#ifndef KVR_IO_NET_CONN_TLS_H
#define KVR_IO_NET_CONN_TLS_H

#include "io/net/conn.h"

/* As kvr_conn_write, with no encryption. */
void kvr_conn_write_wire(kvr_conn *conn, const kvr_text *parts, size_t count);

/* Drops the output, and lets the reader know. */
void kvr_conn_break(kvr_conn *conn);

/* Returns how many bytes it took. That is all of them, unless it `may_stop` once it is behind or
 * has had its turn. */
size_t kvr_conn_tls_write(kvr_conn *conn, const kvr_text *parts, size_t count, bool may_stop);
ssize_t kvr_conn_tls_read(kvr_conn *conn, char *room, size_t size);

/* Bytes that have left the socket, and wait in OpenSSL for a read. */
size_t kvr_conn_tls_unread(const kvr_conn *conn);

/* NULL unless TLS has failed. */
const char *kvr_conn_tls_failure(const kvr_conn *conn);

void kvr_conn_tls_shutdown(kvr_conn *conn);
void kvr_conn_tls_free(kvr_conn *conn);

#endif
