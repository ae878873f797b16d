/* exchange.h: one request's way through the proxy, and what the files along it share.
 *
 *   proxy.c ─▶ exchange.c ─▶ tokenize.c ─▶ place.c ─▶ forward.c ─▶ exchange.c
 *   the route   the body      its tokens    a worker   the reply     the end
 *                               │ ▲            ▲           │
 *              an unknown model ▼ │            └───────────┘ another try, until output begins
 *                             await.c
 *
 * Each step hands the exchange on, and the next may free it before returning. */
#ifndef KVR_PROXY_EXCHANGE_H
#define KVR_PROXY_EXCHANGE_H

#include "dispatch/catalog.h"
#include "dispatch/memo.h"
#include "dispatch/usage.h"
#include "ports/proxy/backend.h"
#include "ports/proxy/errors.h"
#include "ports/proxy/order.h"
#include "ports/proxy/recorder.h"

enum {
    KVR_MAX_TRIES = 16,
    /* Of those, how many engines may take a request and fail it: it could be what kills them. */
    KVR_MAX_FAILED_TRIES = 3
};

/* Why a request was placed without its tokens. */
typedef enum {
    KVR_SIGHTED,
    KVR_BLIND_ONE_WORKER,
    KVR_BLIND_PINNED,
    KVR_BLIND_NO_EVENTS,
    KVR_BLIND_MEDIA,
    KVR_BLIND_EXTRA_KEY,
    KVR_BLIND_UNREADABLE_BODY,
    KVR_BLIND_NO_TOKENIZER,
    KVR_BLIND_NEEDS_RENDER,
    KVR_BLIND_TOKENIZER_BUSY,
    KVR_BLIND_TOKENIZER_TIMEOUT,
    KVR_BLIND_TOKENIZER_FAILED,
    KVR_BLIND_COUNT
} kvr_blindness;

typedef enum {
    KVR_FROM_RENDER,
    KVR_FROM_TOKENIZE,
    KVR_FROM_MEMORY,
    KVR_FROM_COUNT
} kvr_token_source;

struct kvr_proxy {
    kvr_proxy_options options;
    char *routing_group;
    kvr_http_server *server;
    kvr_fleet_observer observer;
    struct event *upkeep;
    kvr_catalog catalog;
    kvr_memo tokens;    /* by the digest of a request */
    kvr_memo responses; /* the kvr_home of each response id */
    kvr_recorder *recorder;
    kvr_list exchanges;
    kvr_list waiting; /* those of them whose model no engine has listed */
    struct event *await_timer;
    uint64_t seed;
    size_t tokenizer_turn;
    KVR_ARRAY(kvr_worker *) among; /* scratch */
    kvr_buf lines;                 /* scratch, for headers */

    uint64_t exchange_count;
    uint64_t retries;
    uint64_t faults[KVR_FAULT_COUNT];
    uint64_t blind[KVR_BLIND_COUNT];
    uint64_t tokenizations[KVR_FROM_COUNT];
    kvr_proxy_hits hits;
    kvr_limiter fault_limiters[KVR_FAULT_COUNT];
    kvr_limiter blind_limiters[KVR_BLIND_COUNT];
};

typedef struct {
    uint64_t instance_id;
    uint64_t dp_rank;
} kvr_home;

/* One try at one engine, for tokens or for the reply. Zeroed, none is running. */
typedef struct {
    kvr_backend *backend;
    kvr_http_fetch *fetch;
    kvr_token_source source; /* while it is for tokens */
    bool for_tokens;

    uint64_t reservation_id;
    uint64_t decision_id;
    kvr_home home;
    bool is_estimate; /* the prompt's length came from its text */
    bool is_comparable;
    kvr_hit_report expected;
    int status;
    uint64_t length;
    kvr_buf head; /* the engine's headers, until output begins */
    bool is_stream;
    bool has_begun;  /* the client has had part of the reply */
    bool has_failed; /* its stream opened with an error */
    bool is_eased;
    bool is_paused;
    double down_since_s; /* 0 unless the engine is down, and has sent nothing since */
    kvr_usage_scan usage;
} kvr_attempt;

typedef struct {
    kvr_link link;
    kvr_proxy *proxy;
    kvr_http_call *call;
    const kvr_path *path;
    double arrived_s;

    /* These go when output begins. */
    const kvr_http_request *request;
    kvr_order order;

    kvr_link of_waiting;
    bool is_waiting;
    bool has_waited;
    kvr_blindness blindness;
    uint64_t digest; /* under which its tokens are remembered */
    unsigned failed_tokenizations;
    uint64_t tried[KVR_MAX_TRIES]; /* instances */
    unsigned try_count;
    unsigned failed_tries;
    kvr_attempt attempt;
    kvr_buf trace_line;
} kvr_exchange;

/* ---- exchange.c ---- */

void kvr_exchange_start(kvr_proxy *proxy, kvr_http_call *call, const kvr_http_request *request,
                        const kvr_path *path, kvr_text response_id);

/* Stops the attempt, if there is one, and releases its load. */
void kvr_attempt_end(kvr_exchange *exchange, kvr_try outcome);

/* For an exchange whose call is finished and whose attempt has ended. */
void kvr_exchange_free(kvr_exchange *exchange);

/* Answers with an error, counts and logs it, and frees the exchange. */
void kvr_exchange_fail(kvr_exchange *exchange, kvr_fault fault, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* The same for a call that has no exchange. `headers` are further lines. */
void kvr_proxy_refuse(kvr_proxy *proxy, kvr_http_call *call, kvr_fault fault, kvr_text headers,
                      const char *message);

/* Appends the headers that name the decision. */
void kvr_exchange_put_ids(const kvr_exchange *exchange, uint64_t decision_id, kvr_buf *lines);

/* ---- await.c ---- */

/* Has the engines list their models again, and goes on to kvr_tokenize. */
void kvr_await(kvr_exchange *exchange);

/* Does nothing unless it is waiting. */
void kvr_await_end(kvr_exchange *exchange);

/* The callback of `await_timer`. */
void kvr_await_poll(int fd, short what, void *context);

/* ---- tokenize.c ---- */

/* Gets the tokens if that is possible and worth it, and goes on to kvr_place. */
void kvr_tokenize(kvr_exchange *exchange);

/* NULL for KVR_SIGHTED. */
const char *kvr_blindness_name(kvr_blindness blindness);

/* ---- place.c ---- */

/* The workers that serve the request. If there is none it returns NULL, having failed the exchange
 * or handed it to kvr_await. */
const kvr_offer *kvr_place_offer(kvr_exchange *exchange, kvr_text *lora_name);

/* The worker that holds the response that the request needs, or NULL if that is unknown. */
kvr_member *kvr_place_home(const kvr_exchange *exchange);

/* Whether another try could go anywhere. */
bool kvr_place_has_another(kvr_exchange *exchange);

/* Lets the policy choose a worker that has not been tried, and goes on to kvr_forward. */
void kvr_place(kvr_exchange *exchange);

/* ---- forward.c ---- */

void kvr_forward(kvr_exchange *exchange, const kvr_member *member);

/* The client has caught up. */
void kvr_forward_resume(kvr_exchange *exchange);

/* Gives up on an engine that has been found down, and sends nothing. */
void kvr_forward_check(kvr_exchange *exchange, double now_s);

#endif
