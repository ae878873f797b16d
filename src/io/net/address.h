/* address.h: reading HOST:PORT and HTTP URLs. */
#ifndef KVR_IO_NET_ADDRESS_H
#define KVR_IO_NET_ADDRESS_H

#include "core/base/buf.h"

typedef struct {
    char host[256]; /* a name or a number; IPv6 has no brackets here */
    uint16_t port;
} kvr_address;

typedef struct {
    kvr_address address;
    char prefix[256]; /* the URL's path without a final slash, so often empty */
    bool tls;
    char ca_file[256]; /* who may vouch for the server; empty means the system's authorities */
} kvr_url;

/* Reads "HOST:PORT" or "[IPV6]:PORT". Port 0 is allowed, for listeners. */
kvr_status kvr_address_parse(kvr_text text, kvr_address *address, kvr_error *error);

/* Reads "http[s]://HOST[:PORT][/PREFIX]". */
kvr_status kvr_url_parse(kvr_text text, kvr_url *url, kvr_error *error);

/* Sets `ca_file`, unless `path` is NULL or empty. Fails unless the URL is https:// and the file
 * holds certificates now. Clients follow later changes to it. */
kvr_status kvr_url_set_ca_file(kvr_url *url, const char *path, kvr_error *error);

/* True for "localhost", 127.0.0.0/8 and ::1. It resolves no name. */
bool kvr_address_is_loopback(const kvr_address *address);

/* Appends "HOST:PORT", with brackets if the host needs them. */
void kvr_address_write(kvr_buf *out, const kvr_address *address);

/* Undoes %XX, and in a query also reads + as a space. The result is in `storage`, and is absent if
 * memory ran out. */
kvr_text kvr_url_decode(kvr_text text, bool is_query, kvr_buf *storage);

#endif
