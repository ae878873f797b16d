/* kube_object.h: the few fields that discovery reads of a Pod, an EndpointSlice, an InferencePool,
 * an InferenceObjective, a list of those, or the Status of an error. Their names do not clash, so
 * one struct and one reader serve all. */
#ifndef KVR_FLEET_DISCOVERY_KUBE_OBJECT_H
#define KVR_FLEET_DISCOVERY_KUBE_OBJECT_H

#include "io/json/reader.h"

/* Its texts are terminated, or absent. */
typedef struct {
    kvr_text uid;
    kvr_text name;
    kvr_text ip;
    kvr_text zone;
    bool is_ready;
    bool is_terminating;
} kvr_kube_pod;

typedef struct {
    kvr_text name;
    uint32_t number;
} kvr_kube_port;

typedef KVR_ARRAY(kvr_pair) kvr_kube_labels;

typedef struct {
    KVR_ARRAY(char *) strings; /* behind its texts */
    kvr_kube_pod pod;          /* for any other kind, only its `uid` and `name` */
    kvr_text version;
    kvr_text created; /* sorts by time */
    kvr_kube_labels labels;
    kvr_text active_ports;             /* a Pod's annotation */
    KVR_ARRAY(kvr_kube_port) ports;    /* of an EndpointSlice or an InferencePool */
    KVR_ARRAY(kvr_kube_pod) endpoints; /* of an EndpointSlice */
    kvr_text address_type;
    kvr_kube_labels selector; /* of an InferencePool */
    kvr_text pool;            /* of an InferenceObjective */
    int64_t priority;
    kvr_text next_page; /* of a list */
    uint32_t code;      /* of a Status */
    kvr_text message;
} kvr_kube_object;

/* Reads the next value of `json`, which keeps any error. Given `on_item`, it passes that each of a
 * list's items to own. NULL if memory ran out. */
kvr_kube_object *kvr_kube_object_read(kvr_json *json,
                                      bool (*on_item)(void *context, kvr_kube_object *item),
                                      void *context);

/* Accepts NULL. */
void kvr_kube_object_free(kvr_kube_object *object);

#endif
