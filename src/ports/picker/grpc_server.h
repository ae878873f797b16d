/* grpc_server.h: a port that serves gRPC, with or without TLS. */
#ifndef KVR_PORTS_PICKER_GRPC_SERVER_H
#define KVR_PORTS_PICKER_GRPC_SERVER_H

#include "io/net/acceptor.h"
#include "io/net/tls.h"
#include "ports/picker/grpc.h"

typedef struct kvr_grpc_server kvr_grpc_server;

/* What it points to outlives the server. */
typedef struct {
    struct event_base *base;
    kvr_grpc_service *service;
    kvr_address address;
    kvr_descriptor_use descriptors;
    kvr_certificate *certificate; /* NULL for plaintext */
    uint32_t max_connections;
    double slow_s; /* for a client to greet, and to read any of the output that waits */
} kvr_grpc_server_options;

/* Listens at once. NULL on failure. */
kvr_grpc_server *kvr_grpc_server_new(const kvr_grpc_server_options *options, kvr_error *error);

/* Drops every connection. Accepts NULL. */
void kvr_grpc_server_free(kvr_grpc_server *server);

/* With the port that was bound. */
const kvr_address *kvr_grpc_server_address(const kvr_grpc_server *server);

uint32_t kvr_grpc_server_connections(const kvr_grpc_server *server);

/* kvr_grpc_ask_to_reconnect, on the connections that are open now. */
void kvr_grpc_server_ask_to_reconnect(kvr_grpc_server *server);

/* Drops the connections that have been slow for too long. */
void kvr_grpc_server_sweep(kvr_grpc_server *server, double now_s);

#endif
