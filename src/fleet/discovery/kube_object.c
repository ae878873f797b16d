#include "fleet/discovery/kube_object.h"

#include <stdlib.h>

#include "core/base/text.h"

typedef struct {
    kvr_json *json;
    kvr_kube_object *object;
    kvr_buf storage;
} reader;

static void require_memory(reader *self, bool ok) {
    if (!ok) {
        kvr_json_reject(self->json, "out of memory");
    }
}

static kvr_text keep(reader *self, kvr_text text) {
    char *copy = kvr_text_dup(text);
    if (!copy || !KVR_PUSH(self->object->strings, copy)) {
        free(copy);
        require_memory(self, false);
        return (kvr_text){0};
    }
    return kvr_text_of(copy);
}

static kvr_text read_text(reader *self) {
    return keep(self, kvr_json_text(self->json, &self->storage));
}

/* Reads an object for one string. */
static kvr_text read_member(reader *self, const char *wanted) {
    kvr_text value = {0};
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        if (kvr_text_is(name, wanted)) {
            value = read_text(self);
        } else {
            kvr_json_skip(self->json);
        }
    }
    return value;
}

static void read_labels(reader *self, kvr_kube_labels *labels) {
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        kvr_pair label = {.name = keep(self, name)};
        label.value = read_text(self);
        require_memory(self, KVR_PUSH(*labels, label));
    }
}

static void read_annotations(reader *self) {
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        if (kvr_text_is(name, "llm-d.ai/active-ports") ||
            (kvr_text_is(name, "inference.networking.k8s.io/active-ports") &&
             !self->object->active_ports.data)) {
            self->object->active_ports = read_text(self);
        } else {
            kvr_json_skip(self->json);
        }
    }
}

static void read_metadata(reader *self) {
    kvr_kube_object *object = self->object;
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        kvr_text *field = kvr_text_is(name, "uid")                 ? &object->pod.uid
                          : kvr_text_is(name, "name")              ? &object->pod.name
                          : kvr_text_is(name, "resourceVersion")   ? &object->version
                          : kvr_text_is(name, "creationTimestamp") ? &object->created
                          : kvr_text_is(name, "continue")          ? &object->next_page
                                                                   : NULL;
        if (field) {
            *field = read_text(self);
        } else if (kvr_text_is(name, "labels")) {
            read_labels(self, &object->labels);
        } else if (kvr_text_is(name, "annotations")) {
            read_annotations(self);
        } else {
            object->pod.is_terminating |= kvr_text_is(name, "deletionTimestamp");
            kvr_json_skip(self->json);
        }
    }
}

static bool read_is_ready_condition(reader *self) {
    bool is_ready = false;
    bool is_true = false;
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        if (kvr_text_is(name, "type")) {
            is_ready = kvr_text_is(kvr_json_raw_text(self->json), "Ready");
        } else if (kvr_text_is(name, "status")) {
            is_true = kvr_text_is(kvr_json_raw_text(self->json), "True");
        } else {
            kvr_json_skip(self->json);
        }
    }
    return is_ready && is_true;
}

static void read_status(reader *self) {
    kvr_kube_pod *pod = &self->object->pod;
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        if (kvr_text_is(name, "podIP")) {
            pod->ip = read_text(self);
        } else if (kvr_text_is(name, "conditions")) {
            for (kvr_json_array(self->json); kvr_json_element(self->json);) {
                pod->is_ready |= read_is_ready_condition(self);
            }
        } else {
            kvr_json_skip(self->json);
        }
    }
}

static void read_port(reader *self) {
    kvr_kube_port port = {0};
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        if (kvr_text_is(name, "port") || kvr_text_is(name, "number")) {
            port.number = kvr_json_u32(self->json);
        } else if (kvr_text_is(name, "name")) {
            port.name = read_text(self);
        } else {
            kvr_json_skip(self->json);
        }
    }
    require_memory(self, port.number == 0 || KVR_PUSH(self->object->ports, port));
}

static void read_selector(reader *self) {
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        if (kvr_text_is(name, "matchLabels")) {
            read_labels(self, &self->object->selector);
        } else {
            kvr_json_skip(self->json);
        }
    }
}

static void read_spec(reader *self) {
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        if (kvr_text_is(name, "selector")) {
            read_selector(self);
        } else if (kvr_text_is(name, "targetPorts")) {
            for (kvr_json_array(self->json); kvr_json_element(self->json);) {
                read_port(self);
            }
        } else if (kvr_text_is(name, "poolRef")) {
            self->object->pool = read_member(self, "name");
        } else if (kvr_text_is(name, "priority")) {
            self->object->priority = kvr_json_i64(self->json);
        } else {
            kvr_json_skip(self->json);
        }
    }
}

/* The members of an endpoint's `conditions` and of its `targetRef`. */
static void read_endpoint_part(reader *self, kvr_kube_pod *pod) {
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        if (kvr_text_is(name, "ready")) {
            pod->is_ready = kvr_json_bool(self->json);
        } else if (kvr_text_is(name, "terminating")) {
            pod->is_terminating = kvr_json_bool(self->json);
        } else if (kvr_text_is(name, "uid")) {
            pod->uid = read_text(self);
        } else if (kvr_text_is(name, "name")) {
            pod->name = read_text(self);
        } else {
            kvr_json_skip(self->json);
        }
    }
}

static void read_endpoint(reader *self) {
    kvr_kube_pod pod = {.is_ready = true};
    kvr_json_object(self->json);
    for (kvr_text name; kvr_json_given_member(self->json, &name);) {
        if (kvr_text_is(name, "addresses")) {
            for (kvr_json_array(self->json); kvr_json_element(self->json);) {
                kvr_text address = read_text(self);
                pod.ip = pod.ip.data ? pod.ip : address;
            }
        } else if (kvr_text_is(name, "zone")) {
            pod.zone = read_text(self);
        } else if (kvr_text_is(name, "conditions") || kvr_text_is(name, "targetRef")) {
            read_endpoint_part(self, &pod);
        } else {
            kvr_json_skip(self->json);
        }
    }
    require_memory(self, KVR_PUSH(self->object->endpoints, pod));
}

static void read_field(reader *self, kvr_text name) {
    if (kvr_text_is(name, "metadata")) {
        read_metadata(self);
    } else if (kvr_text_is(name, "spec")) {
        read_spec(self);
    } else if (kvr_text_is(name, "status") && kvr_json_peek(self->json) == KVR_JSON_OBJECT) {
        read_status(self);
    } else if (kvr_text_is(name, "ports")) {
        for (kvr_json_array(self->json); kvr_json_element(self->json);) {
            read_port(self);
        }
    } else if (kvr_text_is(name, "endpoints")) {
        for (kvr_json_array(self->json); kvr_json_element(self->json);) {
            read_endpoint(self);
        }
    } else if (kvr_text_is(name, "addressType")) {
        self->object->address_type = read_text(self);
    } else if (kvr_text_is(name, "code")) {
        self->object->code = kvr_json_u32(self->json);
    } else if (kvr_text_is(name, "message")) {
        self->object->message = read_text(self);
    } else {
        kvr_json_skip(self->json);
    }
}

kvr_kube_object *kvr_kube_object_read(kvr_json *json,
                                      bool (*on_item)(void *context, kvr_kube_object *item),
                                      void *context) {
    reader self = {.json = json, .object = calloc(1, sizeof *self.object)};
    if (!self.object) {
        require_memory(&self, false);
        return NULL;
    }
    kvr_json_object(json);
    for (kvr_text name; kvr_json_given_member(json, &name);) {
        if (!on_item || !kvr_text_is(name, "items")) {
            read_field(&self, name);
            continue;
        }
        for (kvr_json_array(json); kvr_json_element(json);) {
            kvr_kube_object *item = kvr_kube_object_read(json, NULL, NULL);
            require_memory(&self, item && on_item(context, item));
        }
    }
    kvr_buf_free(&self.storage);
    return self.object;
}

void kvr_kube_object_free(kvr_kube_object *object) {
    if (!object) {
        return;
    }
    for (size_t i = 0; i < object->strings.count; i++) {
        free(object->strings.items[i]);
    }
    free(object->strings.items);
    free(object->labels.items);
    free(object->ports.items);
    free(object->endpoints.items);
    free(object->selector.items);
    free(object);
}
