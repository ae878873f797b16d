/* address.h: reading HOST:PORT and http:// URLs. */
#ifndef KVR_HTTP_ADDRESS_H
#define KVR_HTTP_ADDRESS_H

#include "core/base/buf.h"

typedef struct {
    char host[256]; /* a name or a number; IPv6 has no brackets here */
    uint16_t port;
} kvr_address;

typedef struct {
    kvr_address address;
    char prefix[256]; /* the URL's path without a final slash, so often empty */
} kvr_url;

/* Reads "HOST:PORT" or "[IPV6]:PORT". Port 0 is allowed, for listeners. */
kvr_status kvr_address_parse(kvr_text text, kvr_address *address, kvr_error *error);

/* Reads "http://HOST[:PORT][/PREFIX]". The error for https:// says what to do instead. */
kvr_status kvr_url_parse(kvr_text text, kvr_url *url, kvr_error *error);

/* True for "localhost", 127.0.0.0/8 and ::1. It resolves no name. */
bool kvr_address_is_loopback(const kvr_address *address);

/* Appends "HOST:PORT", with brackets if the host needs them. */
void kvr_address_write(kvr_buf *out, const kvr_address *address);

#endif
