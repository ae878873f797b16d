/* process.h: ext_proc's Process method. Each stream follows one HTTP request through the gateway,
 * and holds its ticket. */
#ifndef KVR_PORTS_PICKER_PROCESS_H
#define KVR_PORTS_PICKER_PROCESS_H

#include "ports/gateway/gateway.h"
#include "ports/picker/grpc.h"

#define KVR_EXT_PROC_SERVICE "envoy.service.ext_proc.v3.ExternalProcessor"

/* What all streams share, and the context of kvr_process_method. */
typedef struct {
    kvr_gateway gateway;
    kvr_grpc_service *service;
    kvr_port port;
    size_t max_body_bytes;
    double slow_s;
    kvr_list arriving; /* the streams whose request is incomplete */
    uint32_t open_streams;
    uint64_t total_streams;
    uint64_t fallbacks_served; /* requests that another engine served than the first choice */
    uint64_t unseen_bodies;    /* requests whose body mode hides their body until too late */
    kvr_limiter limiter;
    kvr_buf lines;
} kvr_processor;

extern const kvr_grpc_method kvr_process_method;

/* A port that gives a list of up to that many endpoints. */
kvr_port kvr_process_port(uint32_t endpoint_count);

/* Refuses the requests that are taking too long to arrive. */
void kvr_processor_sweep(kvr_processor *processor, double now_s);

#endif
