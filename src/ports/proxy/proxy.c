#include "ports/proxy/proxy.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "dispatch/errors.h"
#include "io/loop/cpus.h"
#include "ports/proxy/call.h"

enum { SWEEP_S = 30, DEFAULT_PREAMBLE_S = 5, MOST_DEFAULT_THREADS = 16 };

static void on_request(void *context, kvr_http_call *http, const kvr_http_request *request) {
    if (kvr_text_is(request->path, "/health") && kvr_request_only_reads(request)) {
        kvr_http_respond(http, &(kvr_http_reply){.status = 200,
                                                 .content_type = "application/json",
                                                 .body = kvr_text_of("{\"status\":\"ok\"}")});
    } else {
        kvr_proxy_call_start(context, http, request);
    }
}

static void write_error(kvr_buf *out, int status, const char *message) {
    kvr_error_body_write(out, status, NULL, message);
}

static void on_sweep(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_io_thread *thread = context;
    kvr_client_pool_sweep(&thread->pool);
    kvr_timer_set(thread->sweeper, SWEEP_S);
}

static void set_up(void *context) {
    kvr_io_thread *thread = context;
    /* Threads that share a CPU would otherwise preempt each other for every chunk. */
    if (thread->proxy->options.io_threads > kvr_usable_cpus()) {
        pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
    }
    thread->sweeper = evtimer_new(thread->pool.base, on_sweep, thread);
    if (thread->sweeper) {
        kvr_timer_set(thread->sweeper, SWEEP_S);
    }
}

static void tear_down(void *context) {
    kvr_io_thread *thread = context;
    kvr_client_pool_free(&thread->pool);
    kvr_event_free(thread->sweeper);
}

static void run_on(kvr_io_thread *thread, void (*function)(void *thread)) {
    if (thread->mailbox) {
        kvr_mailbox_call(thread->mailbox, function, thread);
    } else {
        function(thread);
    }
}

/* The router keeps a CPU for itself, once there are enough for a hand-off to pay. Under a low
 * `ulimit -n`, the threads' own descriptors must leave most to the clients. */
static uint32_t default_threads(void) {
    uint64_t most = KVR_MIN(kvr_descriptors_limit() / 64, (uint64_t)MOST_DEFAULT_THREADS);
    uint64_t spare_cpus = kvr_usable_cpus() - 1;
    return (uint32_t)KVR_MAX(KVR_MIN(spare_cpus, most), 1);
}

static bool start_thread(kvr_proxy *proxy, uint32_t index) {
    kvr_io_thread *thread = &proxy->threads[index];
    thread->proxy = proxy;
    thread->pool.base = proxy->options.base;
    if (proxy->mailbox) {
        char name[16];
        snprintf(name, sizeof name, "kvr-io-%u", index);
        thread->mailbox = kvr_mailbox_new_thread(name);
        if (!thread->mailbox) {
            return false;
        }
        thread->pool.base = kvr_mailbox_base(thread->mailbox);
    }
    run_on(thread, set_up);
    return thread->sweeper;
}

static bool start(kvr_proxy *proxy, kvr_error *error) {
    const kvr_proxy_options *options = &proxy->options;
    kvr_http_thread threads[KVR_MAX_IO_THREADS];
    proxy->mailbox = options->io_threads > 1 ? kvr_mailbox_new(options->base) : NULL;
    for (uint32_t i = 0; i < options->io_threads; i++) {
        if ((options->io_threads > 1 && !proxy->mailbox) || !start_thread(proxy, i)) {
            kvr_error_set(error,
                          "cannot start %u I/O threads: threads, descriptors or memory ran out",
                          options->io_threads);
            return false;
        }
        threads[i] = (kvr_http_thread){proxy->threads[i].mailbox, &proxy->threads[i]};
    }
    kvr_http_server_options http = options->http;
    http.handler = on_request;
    http.write_error = write_error;
    http.threads = threads;
    http.thread_count = options->io_threads;
    proxy->server = kvr_http_server_new(options->base, &http, error);
    return proxy->server;
}

kvr_proxy *kvr_proxy_new(const kvr_proxy_options *options, kvr_error *error) {
    uint32_t count = options->io_threads > 0 ? options->io_threads : default_threads();
    count = KVR_MIN(count, (uint32_t)KVR_MAX_IO_THREADS);
    kvr_proxy *proxy = calloc(1, sizeof *proxy + count * sizeof *proxy->threads);
    if (!proxy) {
        kvr_error_set(error, "out of memory");
        return NULL;
    }
    proxy->options = *options;
    proxy->options.io_threads = count;
    proxy->options.preamble_s = options->preamble_s > 0 ? options->preamble_s : DEFAULT_PREAMBLE_S;
    if (!start(proxy, error)) {
        kvr_proxy_free(proxy);
        return NULL;
    }
    return proxy;
}

static void do_nothing(void *context) {
    (void)context;
}

void kvr_proxy_free(kvr_proxy *proxy) {
    if (!proxy) {
        return;
    }
    if (proxy->server) {
        kvr_http_server_close(proxy->server);
    }
    if (proxy->mailbox) { /* dispatch hears that every client has left, and ends their calls */
        kvr_mailbox_call(proxy->mailbox, do_nothing, NULL);
    }
    for (uint32_t i = 0; i < proxy->options.io_threads; i++) {
        run_on(&proxy->threads[i], tear_down);
    }
    kvr_http_server_free(proxy->server);
    kvr_mailbox_free(proxy->mailbox);
    for (uint32_t i = 0; i < proxy->options.io_threads; i++) {
        kvr_mailbox_free(proxy->threads[i].mailbox);
    }
    free(proxy);
}

uint32_t kvr_proxy_io_threads(const kvr_proxy *proxy) {
    return proxy->options.io_threads;
}

kvr_http_server *kvr_proxy_server(const kvr_proxy *proxy) {
    return proxy->server;
}
