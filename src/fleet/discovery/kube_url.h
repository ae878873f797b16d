/* kube_url.h: reading "kubernetes://KIND[:PORT]/NAME[?namespace=NS][&scheme=https]". */
#ifndef KVR_FLEET_DISCOVERY_KUBE_URL_H
#define KVR_FLEET_DISCOVERY_KUBE_URL_H

#include "kvroute.h"

typedef enum { KVR_KUBE_POOL, KVR_KUBE_PODS, KVR_KUBE_SERVICE } kvr_kube_kind;

typedef struct {
    kvr_kube_kind kind;
    char name[1024];         /* for KVR_KUBE_PODS, a label selector */
    char namespace_name[64]; /* empty for the service account's */
    char port_name[64];      /* of a Service's port */
    uint32_t port;           /* 0 unless given as a number */
    bool is_https;
} kvr_kube_url;

/* Accepts NULL. */
bool kvr_is_kube_url(const char *text);

kvr_status kvr_kube_url_parse(const char *text, kvr_kube_url *url, kvr_error *error);

#endif
