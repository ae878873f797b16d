/* kvroute.h: the C API of libkvroute.
 *
 * The library opens no socket and reads no clock: callers hand it messages and the time. Use each
 * object, and everything that it returned, from one thread at a time. Every `_free` accepts NULL.
 * Zero is the default of every field in the structs that callers fill. Without its preprocessor
 * lines this file is valid input to LuaJIT's `ffi.cdef`. */
#ifndef KVROUTE_H
#define KVROUTE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Basics ------------------------------------------------------------------------------- */

typedef enum {
    KVR_OK = 0,
    KVR_ENOMEM = -1,
    KVR_EINVAL = -2,
    KVR_ENOTFOUND = -3,
    KVR_EEXIST = -4,
    KVR_ELIMIT = -5,       /* past one of the limits in docs/limits.md */
    KVR_EMEDIUM = -6,      /* an unknown medium */
    KVR_EREFUSED = -7,     /* the policy chose no worker */
    KVR_EUNAVAILABLE = -8, /* every worker is down or draining */
    KVR_EIO = -9
} kvr_status;

/* Borrowed bytes, with no terminator. `data` is NULL when the value is absent. */
typedef struct {
    const char *data;
    size_t size;
} kvr_text;

/* Filled on failure by the functions that take one. They all accept NULL. */
typedef struct {
    char message[512];
} kvr_error;

typedef enum { KVR_LOG_INFO, KVR_LOG_WARN, KVR_LOG_ERROR } kvr_log_level;

/* `message` can hold users' text, control characters included. */
typedef void (*kvr_log_fn)(void *context, kvr_log_level level, const char *message);

const char *kvr_version(void);
const char *kvr_status_name(kvr_status status);

/* Redirects the whole process's log. NULL restores the default, standard error. */
void kvr_log_set_sink(kvr_log_fn sink, void *context);

/* ---- Events ------------------------------------------------------------------------------- */

typedef enum {
    KVR_TIER_GPU,
    KVR_TIER_CPU,
    KVR_TIER_DISK,
    KVR_TIER_EXTERNAL,
    KVR_TIER_COUNT
} kvr_tier;

/* "gpu", "cpu", "disk" or "external". */
const char *kvr_tier_name(kvr_tier tier);

/* Looks `medium` up in the built-in table. An absent or empty one is the GPU. */
bool kvr_medium_tier(kvr_text medium, kvr_tier *tier);

typedef enum {
    KVR_EVENT_STORED,
    KVR_EVENT_REMOVED,
    KVR_EVENT_CLEARED,
    KVR_EVENT_UNKNOWN
} kvr_event_type;

/* One engine event, with every producer's form brought to the same shape. */
typedef struct {
    kvr_event_type type;
    uint32_t hash_count;
    const uint64_t *hashes;
    /* Static text that names what could not be read. If set, trust only `type` and `medium`. */
    const char *fault;
    kvr_text medium;
    kvr_text locality;
    kvr_text ownership;
    uint32_t group_idx;
    bool has_group;

    /* The rest is for stores. */
    bool has_parent;
    bool has_lora_id;
    bool paired; /* the wire had EAGLE's pairs; they are now `tokens` and `lookahead` */
    uint64_t parent;
    int64_t lora_id;
    const uint32_t *tokens;
    uint32_t token_count;
    uint32_t block_size;
    uint32_t sliding_window;
    /* How many of the last hashes cover more than text, such as an image, and match no prompt. */
    uint32_t opaque_count;
    /* NULL, or per hash the end of its share of `lookahead`: later tokens that it also covers. */
    const uint32_t *lookahead_ends;
    const uint32_t *lookahead;
    const uint64_t *wide_tokens; /* all the tokens again, only if some need over 32 bits */
    kvr_text lora_name;
    kvr_text cache_salt; /* from whichever field carried it */
    kvr_text kind;
    kvr_text session_id;
    kvr_text extra_keys; /* as msgpack */
} kvr_event;

typedef struct {
    double timestamp_s;
    const kvr_event *events;
    uint32_t event_count;
    uint32_t dp_rank;
    bool has_rank;
} kvr_batch;

typedef struct kvr_decoder kvr_decoder;

/* Every `_new` returns NULL if memory ran out. */
kvr_decoder *kvr_decoder_new(void);
void kvr_decoder_free(kvr_decoder *decoder);

/* Reads one message's payload. `batch` borrows from `payload` and from the decoder, until its
 * next use. A bad event is no failure: it has a `fault`, or the type KVR_EVENT_UNKNOWN. */
kvr_status kvr_decoder_decode(kvr_decoder *decoder, const void *payload, size_t size,
                              kvr_batch *batch, kvr_error *error);

typedef enum { KVR_ENCODING_MAP, KVR_ENCODING_ARRAY } kvr_encoding;
typedef struct kvr_encoder kvr_encoder;

kvr_encoder *kvr_encoder_new(kvr_encoding encoding);
void kvr_encoder_free(kvr_encoder *encoder);

/* Writes `batch` as vLLM would. `payload` lasts until the encoder's next use. */
kvr_status kvr_encoder_encode(kvr_encoder *encoder, const kvr_batch *batch, kvr_text *payload);

/* What admission made of one event. */
typedef struct {
    const char *reason; /* NULL if admitted; else a short name such as "unknown_medium" */
    uint64_t id;        /* if admitted: counts its source's admitted events from 0 */
    kvr_tier tier;      /* if the medium is known */
} kvr_verdict;

/* How many events were refused for one reason. */
typedef struct {
    const char *reason;
    uint64_t count;
} kvr_refusal;

/* ---- The index, for callers that need no policy -------------------------------------------- */

typedef struct kvr_index kvr_index;
typedef struct kvr_rank kvr_rank; /* one engine rank's cache */

/* What a cache group must hold for a hit to end at some length. */
typedef enum {
    KVR_GROUP_PREFIX, /* every block up to there */
    KVR_GROUP_WINDOW, /* the sliding window that ends there */
    KVR_GROUP_STATE,  /* the block that ends there */
    KVR_GROUP_IGNORE  /* nothing */
} kvr_group_rule;

/* What an engine's events do not say. docs/engines.md tells when each is needed. */
typedef struct {
    bool copies_as_set;
    bool clear_gpu_only;
    bool lookahead;
    uint32_t offload_chunk_tokens;
    double expiry_s[4]; /* by tier: how long a store counts. 0 is until its removal */
} kvr_rank_options;

/* A prompt: `tokens` with their adapter and salt, or else Dynamo's hashes of its blocks. */
typedef struct {
    const uint32_t *tokens;
    const uint64_t *block_hashes;
    uint32_t token_count;
    uint32_t hash_count;
    kvr_text lora_name;
    kvr_text cache_salt;
} kvr_prompt;

/* The prefix that a rank can reuse. Each tier's figure includes the faster tiers. */
typedef struct {
    kvr_rank *rank;
    uint32_t tokens[4];
} kvr_hit;

typedef struct {
    uint64_t blocks[4]; /* by tier, once for each rank and group that holds a block */
    uint64_t runs;      /* nodes of the tree */
    uint64_t bytes;
    uint64_t shed_blocks; /* not indexed, for lack of memory */
} kvr_index_stats;

/* `max_bytes` of 0 sets no limit. */
kvr_index *kvr_index_new(uint64_t max_bytes);
void kvr_index_free(kvr_index *index);

/* Adds an empty rank. The index owns it. `options` may be NULL. */
kvr_rank *kvr_index_add_rank(kvr_index *index, kvr_text model, const kvr_rank_options *options);
void kvr_index_remove_rank(kvr_index *index, kvr_rank *rank);

/* Each applies one event with no gate. An unknown medium gets KVR_EMEDIUM and a rate-limited
 * warning, and changes nothing. */
kvr_status kvr_index_store(kvr_index *index, kvr_rank *rank, const kvr_event *event,
                           kvr_group_rule rule);
kvr_status kvr_index_remove(kvr_index *index, kvr_rank *rank, const kvr_event *event);

/* Drops the rank's copies on every tier. */
void kvr_index_empty(kvr_index *index, kvr_rank *rank);

/* Lists the model's ranks that have a hit. `hits` lasts until the index's next use. */
kvr_status kvr_index_match(kvr_index *index, kvr_text model, const kvr_prompt *prompt,
                           const kvr_hit **hits, uint32_t *count);

/* Sets the time, expires what is due and frees one slice of what was dropped.
 * Returns true while more is left to free. */
bool kvr_index_tick(kvr_index *index, double now_s);

void kvr_index_get_stats(const kvr_index *index, kvr_index_stats *stats);

/* ---- Policies ----------------------------------------------------------------------------- */

typedef struct kvr_policy kvr_policy;

typedef enum {
    KVR_HOOK_GATE,
    KVR_HOOK_KEY,
    KVR_HOOK_GROUP,
    KVR_HOOK_WEIGHT,
    KVR_HOOK_SCORE,
    KVR_HOOK_PICK,
    KVR_HOOK_FINISH,
    KVR_HOOK_COUNT
} kvr_hook;

typedef struct {
    uint64_t seed;         /* of the policy's random source, and of ties */
    uint64_t memory_bytes; /* 0 is 64 MiB */
    double time_limit_s;   /* for one call; 0 is 50 ms */
} kvr_policy_options;

/* A counter that a policy keeps for itself. */
typedef struct {
    const char *name;
    double value;
} kvr_policy_counter;

/* Its pointers last until the policy's next use. */
typedef struct {
    const char *version;    /* a digest of its files */
    const char *last_error; /* NULL, or "file:line: what" */
    uint64_t errors[7];     /* by hook */
    bool defined[7];        /* by the directory, not by the shipped default */
    bool set_aside[7];
    uint64_t memory_bytes;
    const kvr_policy_counter *counters;
    uint32_t counter_count;
} kvr_policy_info;

const char *kvr_hook_name(kvr_hook hook);

/* Loads and exercises a policy directory; or "library:NAME", a built-in alternative; or with NULL
 * the shipped default. On a mistake it returns NULL, and `error` names the file and line.
 * `options` may be NULL. */
kvr_policy *kvr_policy_load(const char *directory, const kvr_policy_options *options,
                            kvr_error *error);
void kvr_policy_free(kvr_policy *policy);
void kvr_policy_get_info(kvr_policy *policy, kvr_policy_info *info);

/* ---- The router --------------------------------------------------------------------------- */

typedef struct kvr_router kvr_router;
typedef struct kvr_worker kvr_worker; /* one rank of one engine */

typedef struct {
    uint64_t index_bytes;   /* past it the index sheds new blocks; 0 is 8 GiB */
    uint64_t guess_bytes;   /* past it the oldest guesses go; 0 is 32 MiB */
    double reservation_s;   /* how long a reservation lasts unreleased; 0 is 600 */
    double guess_s;         /* how long a guess that events cannot confirm lasts; 0 is 600 */
    double confirm_s;       /* how long any other outlasts its prefill; 0 is 2 */
    double engine_report_s; /* when an engine's own figures become unknown; 0 is 5 */
    /* Reservation ids count up from here. A random start keeps two routers' ids apart. */
    uint64_t reservation_base;
    uint32_t max_reservations; /* open at once; 0 is 1,048,576 */
} kvr_router_options;

/* A label or a header. */
typedef struct {
    kvr_text name;
    kvr_text value;
} kvr_pair;

typedef struct {
    uint64_t instance_id;
    uint32_t dp_rank;
    bool eventless; /* no event will come, so all that is known of it is guessed */
    kvr_text model;
    kvr_text routing_group; /* absent is "default" */
    const kvr_pair *labels;
    uint32_t label_count;
    uint64_t capacity_tokens; /* 0 if unknown */
    kvr_rank_options options;
    void *context; /* the caller's own; see kvr_worker_context */
} kvr_worker_config;

typedef enum { KVR_WORKER_UP, KVR_WORKER_DRAINING, KVR_WORKER_DOWN } kvr_worker_state;

typedef struct {
    uint64_t active_requests;
    uint64_t active_tokens;
    uint64_t pending_prefill_tokens;
} kvr_load;

/* A worker as a policy sees it: every input to its score, and the score. NaN means unknown. */
typedef struct {
    kvr_worker *worker;
    uint64_t serial; /* never reused, and new whenever `labels` change */
    uint64_t instance_id;
    const kvr_pair *labels;
    uint32_t label_count;
    uint32_t dp_rank;
    double gpu_tokens; /* each matched token counts once, in its fastest tier */
    double cpu_tokens;
    double disk_tokens;
    double external_tokens;
    double cached_tokens;  /* their sum */
    double guessed_tokens; /* beyond those */
    double credit_tokens;  /* their weighted sum, with a guess worth a GPU token */
    double active_requests;
    double active_tokens;
    double pending_prefill_tokens;
    double resident_tokens;
    double capacity_tokens;
    double evicted_age_s; /* how long ago the GPU block that it last evicted had been stored */
    double engine_running;
    double engine_waiting;
    double engine_kv_usage;
    double engine_age_s;
    double score; /* NaN if the policy excluded it */
} kvr_candidate;

typedef struct {
    kvr_text model;
    kvr_text routing_group;
    kvr_prompt prompt;
    /* The prompt as text, such as one piece per message. It places a request that has no tokens,
     * and any request on a worker whose events tell too little. */
    const kvr_text *texts;
    uint32_t text_count;
    uint32_t max_tokens; /* 0 if not given */
    kvr_text session;
    const kvr_pair *headers; /* names in any case */
    uint32_t header_count;
    uint32_t among_count;
    kvr_worker *const *among; /* if set, no other worker is a candidate */
    bool reserve;             /* book the load, and leave a guess */
    bool no_expiry;           /* the caller is sure to finish the reservation */
} kvr_request;

/* Its pointers last until the router's next use. */
typedef struct {
    const kvr_candidate *chosen; /* NULL on a refusal */
    const kvr_candidate *candidates;
    uint32_t candidate_count;
    uint32_t prompt_tokens; /* estimated, if the request had only text */
    uint32_t common_tokens;
    uint64_t reservation_id; /* 0 unless reserved */
    const char *refusal;     /* the policy's reason */
    const char *policy_version;
} kvr_decision;

/* How a request ended. Set what is unknown to NaN. */
typedef struct {
    bool ok;
    double cached_tokens; /* as the engine reported */
    double output_tokens;
} kvr_outcome;

/* One worker's part of a query's answer. */
typedef struct {
    kvr_worker *worker;
    uint64_t instance_id;
    uint32_t dp_rank;
    uint32_t tokens[4]; /* as in kvr_hit */
} kvr_overlap;

typedef struct {
    uint32_t group_idx;
    kvr_group_rule rule;
    uint32_t block_size;
    uint32_t sliding_window;
    char kind[32]; /* as the engine named it, or empty */
} kvr_group_info;

/* Its pointers last until the router's next use. */
typedef struct {
    uint64_t instance_id;
    uint32_t dp_rank;
    kvr_worker_state state;
    kvr_load load; /* booked through this router */
    uint64_t blocks[4];
    uint32_t block_size;      /* 0 until learned */
    uint32_t chunk_tokens[4]; /* by tier; 0 until settled */
    const kvr_group_info *groups;
    uint32_t group_count;
    bool blind;              /* it has no events, or its recent stores were mostly orphans */
    uint64_t events_applied; /* also the next event's id */
    uint64_t events_filtered;
    uint64_t stores;
    uint64_t orphan_stores; /* whose parent was unknown */
    uint64_t bad_messages;
    const kvr_refusal *refusals;
    uint32_t refusal_count;
    double last_event_s; /* NaN before any */
} kvr_worker_info;

/* Totals since the router began. Its pointers last until the router's next use. */
typedef struct {
    kvr_index_stats index;
    uint64_t events_applied;
    uint64_t events_filtered;
    const kvr_refusal *refusals;
    uint32_t refusal_count;
    uint32_t worker_count;
    uint64_t bad_messages;
    uint64_t orphan_stores;
    uint64_t policy_errors[7]; /* by hook, across reloads */
    uint64_t decisions;
    uint64_t refused_decisions;
    uint64_t reservations; /* open now */
    uint64_t reservations_expired;
    uint64_t guesses; /* held now */
    uint64_t guess_bytes;
    uint64_t shadow_decisions;
    uint64_t shadow_disagreements;
    uint64_t shadow_cached_tokens;      /* that the shadow's choices would have had */
    uint64_t shadow_live_cached_tokens; /* that the live choices had, on the same requests */
} kvr_router_stats;

/* Starts with the shipped policy, at time 0. `options` may be NULL. */
kvr_router *kvr_router_new(const kvr_router_options *options);
void kvr_router_free(kvr_router *router);

/* Takes `policy` over and frees the one before. The index and the load stay as they are. */
void kvr_router_set_policy(kvr_router *router, kvr_policy *policy);
kvr_policy *kvr_router_policy(kvr_router *router);

/* Likewise for a policy that scores every request but decides nothing. NULL ends the trial. */
void kvr_router_set_shadow(kvr_router *router, kvr_policy *policy);
kvr_policy *kvr_router_shadow(kvr_router *router);

/* Admits one more medium. The built-in ones cannot be moved. */
kvr_status kvr_router_map_medium(kvr_router *router, kvr_text medium, kvr_tier tier,
                                 kvr_error *error);

/* Sets the time, in seconds on any clock that never goes back. It costs next to nothing. */
void kvr_router_set_time(kvr_router *router, double now_s);

/* Sets the time, expires what is due and does one slice of deferred work, well under a
 * millisecond. Call it several times a second, and again soon while it returns true. */
bool kvr_router_tick(kvr_router *router, double now_s);

/* Copies `config`. KVR_EEXIST if the rank is there, or its instance serves another model or
 * routing group. The router owns the worker. */
kvr_status kvr_router_add_worker(kvr_router *router, const kvr_worker_config *config,
                                 kvr_worker **worker, kvr_error *error);

/* Its blocks, guesses and reservations go with it. */
void kvr_router_remove_worker(kvr_router *router, kvr_worker *worker);

/* Lists the workers that hold some of the prompt, by instance and then by rank, until the
 * router's next use. It reads `model`, `routing_group` and `prompt`, and reports no guess.
 * KVR_ENOTFOUND if the model and group have no worker. */
kvr_status kvr_router_query(kvr_router *router, const kvr_request *request,
                            const kvr_overlap **overlaps, uint32_t *count);

/* Lets the policy choose among the workers that are up. Fails with KVR_ENOTFOUND as a query does,
 * or with KVR_EUNAVAILABLE, KVR_ELIMIT or KVR_EREFUSED; the last still fills `decision`. */
kvr_status kvr_router_route(kvr_router *router, const kvr_request *request, kvr_decision *decision);

/* Eases a reservation's load at its first output. Repeating it is harmless. */
kvr_status kvr_router_prefill_complete(kvr_router *router, uint64_t reservation_id);

/* Releases a reservation. KVR_ENOTFOUND if it is gone. `outcome` may be NULL, for a success. */
kvr_status kvr_router_finish(kvr_router *router, uint64_t reservation_id,
                             const kvr_outcome *outcome);

/* Runs inside the call that changed the load, so it may only read the worker. */
typedef void (*kvr_load_fn)(void *context, kvr_worker *worker);

/* Reports each change in the load that this router has booked. NULL stops the reports. */
void kvr_router_watch_load(kvr_router *router, kvr_load_fn changed, void *context);

void kvr_router_get_stats(kvr_router *router, kvr_router_stats *stats);

/* Decodes, admits and applies the next message of the worker's stream. One that cannot be read
 * may have held a removal, so it empties the worker; it is logged and counted too. */
kvr_status kvr_worker_ingest(kvr_worker *worker, const void *payload, size_t size);

/* The same for a decoded batch. `verdicts`, unless NULL, gets one entry per event; their reasons
 * last as long as the router. */
kvr_status kvr_worker_apply(kvr_worker *worker, const kvr_batch *batch, kvr_verdict *verdicts);

/* Events were lost: drops the copies of every rank that this worker's stream has fed. */
void kvr_worker_empty(kvr_worker *worker);

/* The engine restarted: also forgets its guesses, and the groups and sizes that were learned. */
void kvr_worker_restart(kvr_worker *worker);

void kvr_worker_set_state(kvr_worker *worker, kvr_worker_state state);
void kvr_worker_set_eventless(kvr_worker *worker, bool eventless);
void kvr_worker_set_capacity(kvr_worker *worker, uint64_t tokens);

/* Copies `labels`. A failure leaves the old ones. */
kvr_status kvr_worker_set_labels(kvr_worker *worker, const kvr_pair *labels, uint32_t count);

/* While hidden, what its stream has taught earns no credit, though events still apply. This is for
 * a restored worker, until the stream is known to have gone on unbroken. Hiding it also voids the
 * guesses that it has. */
void kvr_worker_set_hidden(kvr_worker *worker, bool hidden);

/* Load that was booked elsewhere, such as by other replicas. Policies see the sum. */
void kvr_worker_set_outside_load(kvr_worker *worker, const kvr_load *load);

/* The engine's own figures as of now. Set what is unknown to NaN. */
void kvr_worker_report(kvr_worker *worker, double running, double waiting, double kv_usage);

/* NULL for a rank that is known only from batches. */
void *kvr_worker_context(const kvr_worker *worker);
void kvr_worker_get_info(kvr_worker *worker, kvr_worker_info *info);

/* Takes the next piece of a saved worker. Returns false to give up. */
typedef bool (*kvr_write_fn)(void *context, const void *data, size_t size);

/* Writes, in a versioned form, what the worker's stream has taught the index, salts included. */
kvr_status kvr_worker_save(kvr_worker *worker, kvr_write_fn write, void *context);

/* Replaces that knowledge with what was saved `age_s` ago; the age matters to tiers that expire.
 * On failure the worker is left as after a restart. */
kvr_status kvr_worker_restore(kvr_worker *worker, const void *data, size_t size, double age_s,
                              kvr_error *error);

/* ---- The relay ---------------------------------------------------------------------------- */

/* Merges the streams of one engine into one that has GPU events alone, a store for a block's first
 * copy and a removal for its last. */
typedef struct kvr_relay kvr_relay;

typedef struct {
    uint64_t blocks;
    uint64_t events_admitted;
    uint64_t events_dropped;
    const kvr_refusal *refusals; /* until the relay's next use */
    uint32_t refusal_count;
} kvr_relay_stats;

kvr_relay *kvr_relay_new(uint32_t input_count);
void kvr_relay_free(kvr_relay *relay);

/* Applies a batch from one input, and fills `out` with what to publish, which may be no event.
 * `out` borrows from `batch` and from the relay, until its next use. `verdicts` is as for
 * kvr_worker_apply. */
kvr_status kvr_relay_apply(kvr_relay *relay, uint32_t input, const kvr_batch *batch,
                           kvr_verdict *verdicts, kvr_batch *out);

/* An input restarted or lost events: `out` removes the blocks that it alone held. */
kvr_status kvr_relay_empty(kvr_relay *relay, uint32_t input, kvr_batch *out);

void kvr_relay_get_stats(const kvr_relay *relay, kvr_relay_stats *stats);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
