#include "fleet/discovery/kube_watch.h"

#include <ctype.h>
#include <stdlib.h>

#include "core/base/cut.h"
#include "core/base/log.h"
#include "core/base/sorted.h"
#include "core/base/status.h"
#include "core/base/timer.h"
#include "io/http/client.h"

enum {
    PAGE_OBJECTS = 500,
    LIST_TIMEOUT_S = 60,
    WATCH_S = 300,
    WATCH_GRACE_S = 30,
    MAX_EVENT_BYTES = 16 << 20,
    MAX_ACCOUNT_FILE_BYTES = 32 << 10,
    MAX_OBJECTS = 1 << 17
};

static const double FIRST_RETRY_S = 0.2;
static const double LONGEST_RETRY_S = 10;
static const double OPTIONAL_RETRY_S = 60;

struct kvr_kube_watch {
    kvr_kube_watch_options options;
    kvr_buf path; /* it ends with '?' or '&' */
    kvr_kube_watch_state state;
    kvr_kube_objects objects;
    kvr_kube_objects listed; /* the pages so far */
    kvr_buf next_page;
    kvr_buf version; /* to watch from; empty if the objects must be listed */
    kvr_http_client *client;
    kvr_http_fetch *fetch;
    int status;
    kvr_buf unread; /* an incomplete event, or an error's body */
    double started_s;
    double retry_s;
    struct event *timer;
    bool is_failing;
    kvr_limiter limiters[KVR_KUBE_RESULT_COUNT];
};

/* ---- The pod's environment ---- */

kvr_status kvr_kube_server(kvr_url *url, kvr_error *error) {
    const char *host = getenv("KUBERNETES_SERVICE_HOST");
    const char *port = getenv("KUBERNETES_SERVICE_PORT");
    if (!host || !port) {
        return kvr_fail(error, KVR_ENOTFOUND,
                        "kubernetes:// needs KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT, "
                        "as a pod has them");
    }
    kvr_buf text = {0};
    kvr_buf_printf(&text, strchr(host, ':') ? "https://[%s]:%s" : "https://%s:%s", host, port);
    kvr_status status = kvr_url_parse(kvr_buf_text(&text), url, error);
    kvr_buf_free(&text);
    return status;
}

kvr_status kvr_kube_read_account(const kvr_discovery_context *context, const char *name,
                                 kvr_buf *content, kvr_error *error) {
    kvr_buf path = {0};
    kvr_buf_printf(&path, "%s/%s", context->account, name);
    kvr_status status =
        kvr_buf_read_file(content, kvr_buf_string(&path), MAX_ACCOUNT_FILE_BYTES, error);
    while (content->size > 0 && isspace((unsigned char)content->data[content->size - 1])) {
        content->size--;
    }
    kvr_buf_free(&path);
    return status;
}

/* ---- The objects ---- */

static int compare_names(kvr_text a, kvr_text b) {
    int order = a.size && b.size ? memcmp(a.data, b.data, KVR_MIN(a.size, b.size)) : 0;
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static size_t position_of(const kvr_kube_objects *objects, kvr_text name) {
    KVR_LOWER_BOUND(at, objects->count, compare_names(objects->items[at]->pod.name, name) < 0);
    return at;
}

static bool is_at(const kvr_kube_objects *objects, size_t at, kvr_text name) {
    return at < objects->count && kvr_text_equal(objects->items[at]->pod.name, name);
}

static void remove_object(kvr_kube_objects *objects, kvr_text name) {
    size_t at = position_of(objects, name);
    if (is_at(objects, at, name)) {
        kvr_kube_object_free(objects->items[at]);
        KVR_ERASE(*objects, at);
    }
}

/* Takes `object` over, even if it fails. */
static bool put_object(void *context, kvr_kube_object *object) {
    kvr_kube_objects *objects = context;
    remove_object(objects, object->pod.name);
    if (objects->count >= MAX_OBJECTS || !KVR_RESERVE(*objects, objects->count + 1)) {
        kvr_kube_object_free(object);
        return false;
    }
    KVR_INSERT(*objects, position_of(objects, object->pod.name), object);
    return true;
}

static void free_objects(kvr_kube_objects *objects) {
    for (size_t i = 0; i < objects->count; i++) {
        kvr_kube_object_free(objects->items[i]);
    }
    free(objects->items);
    *objects = (kvr_kube_objects){0};
}

/* ---- Ends of requests ---- */

static void put_escaped(kvr_buf *out, kvr_text text) {
    for (size_t i = 0; i < text.size; i++) {
        unsigned char byte = (unsigned char)text.data[i];
        kvr_buf_printf(out, isalnum(byte) || byte == '-' || byte == '.' ? "%c" : "%%%02X", byte);
    }
}

static void set_escaped(kvr_buf *out, kvr_text text) {
    kvr_buf_clear(out);
    put_escaped(out, text);
}

/* The pause is spread at random, so that replicas do not all come back at once. */
static void back_off(kvr_kube_watch *watch, double pause_s) {
    uint16_t random;
    evutil_secure_rng_get_bytes(&random, sizeof random);
    kvr_timer_set(watch->timer, pause_s * (0.5 + 0.5 * random / UINT16_MAX));
    watch->retry_s = KVR_MIN(2 * watch->retry_s, LONGEST_RETRY_S);
}

static kvr_kube_result result_of(uint32_t status) {
    return status == 401   ? KVR_KUBE_UNAUTHORIZED
           : status == 403 ? KVR_KUBE_FORBIDDEN
           : status == 404 ? KVR_KUBE_NOT_FOUND
           : status == 410 ? KVR_KUBE_EXPIRED
                           : KVR_KUBE_FAILED;
}

static void log_failure(kvr_kube_watch *watch, kvr_kube_result result, kvr_text cause) {
    static const char *const advice[KVR_KUBE_RESULT_COUNT] = {
        [KVR_KUBE_EXPIRED] = "listing them again",
        [KVR_KUBE_UNAUTHORIZED] = "check the service account's token",
        [KVR_KUBE_FORBIDDEN] = "give the service account's Role list and watch on them",
        [KVR_KUBE_NOT_FOUND] = "install their CustomResourceDefinition",
        [KVR_KUBE_FAILED] = "check the API server"};
    kvr_log_limited(&watch->limiters[result], kvr_now_s(),
                    result == KVR_KUBE_EXPIRED ? KVR_LOG_INFO : KVR_LOG_WARN,
                    "cannot follow Kubernetes' %s, so the workers stay as they are (%.*s); %s",
                    watch->options.resource, KVR_TEXT_ARG(cause), advice[result]);
}

/* The next request gets a new client, which reads ca.crt again. */
static void fail(kvr_kube_watch *watch, kvr_kube_result result, kvr_text cause) {
    bool is_absent = watch->options.is_optional &&
                     (result == KVR_KUBE_FORBIDDEN || result == KVR_KUBE_NOT_FOUND);
    if (!is_absent) {
        watch->options.context->kube_requests[result]++;
        log_failure(watch, result, cause);
    } else if (!watch->is_failing) {
        kvr_log(KVR_LOG_INFO, "going without the %s of %s, which are %s", watch->options.resource,
                watch->options.api, result == KVR_KUBE_FORBIDDEN ? "forbidden" : "not installed");
    }
    watch->is_failing = true;
    kvr_http_client_free(watch->client);
    watch->client = NULL;
    watch->fetch = NULL;
    free_objects(&watch->listed);
    kvr_buf_clear(&watch->next_page);
    back_off(watch, is_absent ? OPTIONAL_RETRY_S : watch->retry_s);
    if (watch->state == KVR_WATCH_STARTING) {
        watch->state = KVR_WATCH_FAILING;
        watch->options.on_change(watch->options.owner);
    }
}

static void list_again(kvr_kube_watch *watch, kvr_kube_result result, kvr_text cause) {
    kvr_buf_clear(&watch->version);
    fail(watch, result, cause);
}

/* The body is a Status, unless the resource is unknown. */
static void fail_with_status(kvr_kube_watch *watch, int status, kvr_text body) {
    kvr_json json;
    kvr_json_start(&json, body);
    kvr_kube_object *object = kvr_kube_object_read(&json, NULL, NULL);
    kvr_error cause;
    kvr_error_set(&cause, "HTTP %d %s", status,
                  object && object->message.data ? object->message.data : "");
    kvr_kube_object_free(object);
    /* A refusal of the account says nothing against the version to watch from. */
    if (status != 401 && status != 403) {
        kvr_buf_clear(&watch->version);
    }
    fail(watch, result_of((uint32_t)status), kvr_text_of(cause.message));
}

/* ---- Listing ---- */

static void finish_list(kvr_kube_watch *watch, kvr_text version) {
    set_escaped(&watch->version, version);
    free_objects(&watch->objects);
    watch->objects = watch->listed;
    watch->listed = (kvr_kube_objects){0};
    watch->state = KVR_WATCH_LISTED;
    watch->options.on_change(watch->options.owner);
}

static void on_page(void *context, const kvr_http_response *response) {
    kvr_kube_watch *watch = context;
    watch->fetch = NULL;
    if (response->failure) {
        fail(watch, KVR_KUBE_FAILED, kvr_text_of(response->failure));
        return;
    }
    if (response->status != 200) {
        fail_with_status(watch, response->status, response->body);
        return;
    }
    kvr_json json;
    kvr_json_start(&json, response->body);
    kvr_kube_object *page = kvr_kube_object_read(&json, put_object, &watch->listed);
    kvr_error error = {"the list has no resourceVersion"};
    if (kvr_json_finish(&json, &error) != KVR_OK || !page || page->version.size == 0) {
        fail(watch, KVR_KUBE_FAILED, kvr_text_of(error.message));
    } else {
        watch->options.context->kube_requests[KVR_KUBE_OK]++;
        set_escaped(&watch->next_page, page->next_page);
        kvr_timer_set(watch->timer, 0);
        if (page->next_page.size == 0) {
            finish_list(watch, page->version);
        }
    }
    kvr_kube_object_free(page);
}

/* ---- Watching ---- */

/* Takes `object` over. False if the watch has failed. */
static bool apply_event(kvr_kube_watch *watch, kvr_text type, kvr_kube_object *object) {
    if (kvr_text_is(type, "ERROR")) {
        list_again(watch, result_of(object->code), object->message);
        kvr_kube_object_free(object);
        return false;
    }
    set_escaped(&watch->version, object->version);
    if (kvr_text_is(type, "DELETED")) {
        remove_object(&watch->objects, object->pod.name);
    }
    if (!kvr_text_is(type, "ADDED") && !kvr_text_is(type, "MODIFIED")) {
        kvr_kube_object_free(object);
    } else if (!put_object(&watch->objects, object)) {
        list_again(watch, KVR_KUBE_FAILED, kvr_text_of("out of memory"));
        return false;
    }
    watch->options.on_change(watch->options.owner);
    return true;
}

static bool read_event(kvr_kube_watch *watch, kvr_text line) {
    kvr_text type = {0};
    kvr_kube_object *object = NULL;
    kvr_json json;
    kvr_json_start(&json, line);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name);) {
        if (kvr_text_is(name, "type")) {
            type = kvr_json_raw_text(&json);
        } else if (kvr_text_is(name, "object") && !object) {
            object = kvr_kube_object_read(&json, NULL, NULL);
        } else {
            kvr_json_skip(&json);
        }
    }
    kvr_error error = {"an event has no object"};
    if (kvr_json_finish(&json, &error) != KVR_OK || !object) {
        kvr_kube_object_free(object);
        list_again(watch, KVR_KUBE_FAILED, kvr_text_of(error.message));
        return false;
    }
    return apply_event(watch, type, object);
}

/* Reads the whole lines of `unread`. False if the watch has failed. */
static bool read_events(kvr_kube_watch *watch) {
    kvr_text rest = kvr_buf_text(&watch->unread);
    while (rest.size > 0 && memchr(rest.data, '\n', rest.size)) {
        kvr_text line = kvr_text_cut(&rest, '\n');
        if (line.size > 0 && !read_event(watch, line)) {
            return false;
        }
    }
    if (rest.data && rest.size < watch->unread.size) {
        memmove(watch->unread.data, rest.data, rest.size);
        watch->unread.size = rest.size;
    }
    return true;
}

static void on_events(void *context, const kvr_http_response *response) {
    kvr_kube_watch *watch = context;
    if (kvr_now_s() > watch->started_s + LONGEST_RETRY_S) { /* it has been working */
        watch->retry_s = FIRST_RETRY_S;
    }
    if (response->failure) {
        fail(watch, KVR_KUBE_FAILED, kvr_text_of(response->failure));
        return;
    }
    watch->status = response->first ? response->status : watch->status;
    if (watch->status == 200 && watch->is_failing) {
        watch->is_failing = false;
        kvr_log(KVR_LOG_INFO, "following Kubernetes' %s again", watch->options.resource);
    }
    kvr_buf_add(&watch->unread, response->body.data, response->body.size);
    if (watch->unread.failed || watch->unread.size > MAX_EVENT_BYTES) {
        list_again(watch, KVR_KUBE_FAILED, kvr_text_of("an event is too large"));
    } else if (watch->status != 200) {
        if (response->last) {
            fail_with_status(watch, watch->status, kvr_buf_text(&watch->unread));
        }
    } else if (read_events(watch) && response->last) {
        watch->fetch = NULL;
        watch->options.context->kube_requests[KVR_KUBE_OK]++;
        back_off(watch, watch->retry_s);
    }
}

/* ---- Requests ---- */

static kvr_status connect_client(kvr_kube_watch *watch, kvr_error *error) {
    kvr_url url;
    kvr_status status = kvr_kube_server(&url, error);
    if (status != KVR_OK || watch->client) {
        return status;
    }
    const kvr_discovery_context *context = watch->options.context;
    kvr_buf ca_file = {0};
    kvr_buf_printf(&ca_file, "%s/ca.crt", context->account);
    status =
        ca_file.failed ? KVR_ENOMEM : kvr_url_set_ca_file(&url, kvr_buf_string(&ca_file), error);
    kvr_buf_free(&ca_file);
    watch->client = status == KVR_OK ? kvr_http_client_new(context->base, &url) : NULL;
    return watch->client ? KVR_OK : KVR_EIO;
}

/* The kubelet replaces the token before it expires, so each request reads it anew. */
static kvr_status write_authorization(const kvr_kube_watch *watch, kvr_buf *lines,
                                      kvr_error *error) {
    kvr_buf value = {0};
    kvr_buf_puts(&value, "Bearer ");
    kvr_status status = kvr_kube_read_account(watch->options.context, "token", &value, error);
    kvr_http_put_header(lines, "Authorization", kvr_buf_text(&value));
    kvr_buf_free(&value);
    return status;
}

static void start_fetch(kvr_kube_watch *watch, kvr_text headers) {
    bool is_list = watch->version.size == 0;
    kvr_buf path = {0};
    kvr_buf_add(&path, watch->path.data, watch->path.size);
    if (is_list) {
        kvr_buf_printf(&path, "limit=%d&continue=%s", PAGE_OBJECTS,
                       kvr_buf_string(&watch->next_page));
    } else {
        kvr_buf_printf(&path,
                       "watch=1&allowWatchBookmarks=true&timeoutSeconds=%d&resourceVersion=%s",
                       WATCH_S, kvr_buf_string(&watch->version));
    }
    kvr_http_fetch_options options = {.path = kvr_buf_text(&path),
                                      .headers = headers,
                                      .timeout_s =
                                          is_list ? LIST_TIMEOUT_S : WATCH_S + WATCH_GRACE_S,
                                      .streamed = !is_list,
                                      .callback = is_list ? on_page : on_events,
                                      .context = watch};
    kvr_buf_free(&watch->unread);
    watch->started_s = kvr_now_s();
    watch->fetch = path.failed ? NULL : kvr_http_fetch_start(watch->client, &options);
    kvr_buf_free(&path);
}

static void on_timer(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_kube_watch *watch = context;
    kvr_error error = {"out of memory"};
    kvr_buf headers = {0};
    if (connect_client(watch, &error) == KVR_OK &&
        write_authorization(watch, &headers, &error) == KVR_OK && !headers.failed) {
        start_fetch(watch, kvr_buf_text(&headers));
    }
    if (!watch->fetch) {
        fail(watch, KVR_KUBE_FAILED, kvr_text_of(error.message));
    }
    kvr_buf_free(&headers);
}

/* ---- Life ---- */

kvr_kube_watch *kvr_kube_watch_new(const kvr_kube_watch_options *options) {
    kvr_kube_watch *watch = calloc(1, sizeof *watch);
    if (!watch) {
        return NULL;
    }
    watch->options = *options;
    watch->retry_s = FIRST_RETRY_S;
    kvr_buf_printf(&watch->path, "%s/namespaces/", options->api);
    put_escaped(&watch->path, kvr_text_of(options->namespace_name));
    kvr_buf_printf(&watch->path, "/%s?", options->resource);
    if (options->filter) {
        kvr_buf_printf(&watch->path, "%s=", options->filter);
        put_escaped(&watch->path, kvr_text_of(options->selector));
        kvr_buf_puts(&watch->path, "&");
    }
    watch->timer = evtimer_new(options->context->base, on_timer, watch);
    if (!watch->timer || watch->path.failed) {
        kvr_kube_watch_free(watch);
        return NULL;
    }
    kvr_timer_set(watch->timer, 0);
    return watch;
}

void kvr_kube_watch_free(kvr_kube_watch *watch) {
    if (!watch) {
        return;
    }
    kvr_http_client_free(watch->client);
    kvr_event_free(watch->timer);
    free_objects(&watch->objects);
    free_objects(&watch->listed);
    kvr_buf_free(&watch->path);
    kvr_buf_free(&watch->next_page);
    kvr_buf_free(&watch->version);
    kvr_buf_free(&watch->unread);
    free(watch);
}

kvr_kube_watch_state kvr_kube_watch_get_state(const kvr_kube_watch *watch) {
    return watch->state;
}

const kvr_kube_objects *kvr_kube_watch_objects(const kvr_kube_watch *watch) {
    return &watch->objects;
}

const kvr_kube_object *kvr_kube_watch_find(const kvr_kube_watch *watch, kvr_text name) {
    size_t at = position_of(&watch->objects, name);
    return is_at(&watch->objects, at, name) ? watch->objects.items[at] : NULL;
}
