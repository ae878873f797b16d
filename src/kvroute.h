/* kvroute.h: the C API of libkvroute.
 *
 * The library opens no socket and reads no clock: callers hand it messages and the time. Use each
 * object, and everything that it returned, from one thread at a time. Every `_free` accepts NULL.
 * Zero is the default of every field in the structs that callers fill, except that a leading `size`
 * must be set to the struct's sizeof. Without its preprocessor lines this file is valid input to
 * LuaJIT's `ffi.cdef`. */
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

/* Finds a batch's rank without reading its events. False if it names none, or is no batch. */
bool kvr_payload_rank(kvr_text payload, uint32_t *dp_rank);

/* The same from its last few bytes, for the usual form of batch alone. It takes no time, but can be
 * fooled by a payload that is no batch. */
bool kvr_payload_rank_hint(kvr_text payload, uint32_t *dp_rank);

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

/* The first seven hooks. kvr_policy_get_hook lists them all, these under the same numbers. */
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
 * the shipped default. On failure it returns NULL, and `error` names the file and line.
 * `options` may be NULL. */
kvr_policy *kvr_policy_load(const char *directory, const kvr_policy_options *options,
                            kvr_error *error);
void kvr_policy_free(kvr_policy *policy);
void kvr_policy_get_info(kvr_policy *policy, kvr_policy_info *info);

/* Its pointers last as long as the policy. */
typedef struct {
    const char *name;
    const char *file; /* that may define it, such as "score.lua" */
    uint64_t errors;
    bool defined;   /* by the directory, not by the shipped default */
    bool set_aside; /* disabled, after it ran past a limit too often */
} kvr_hook_info;

/* Describes the hook with this number, counting from 0. Returns false past the last hook. */
bool kvr_policy_get_hook(const kvr_policy *policy, uint32_t hook, kvr_hook_info *info);

/* Starts a timer that stops runaway hooks on the calling thread, which lets them run compiled.
 * Without it they are interpreted under an instruction count, about a hundred times slower.
 *
 * It installs a handler for SIGVTALRM, which goes to this thread alone, and only while it uses the
 * CPU. Repeating the call is harmless. If the system has no timer to give, it logs a warning and
 * returns false. A forked child must run no policy. */
bool kvr_watchdog_arm(void);

/* Call before an armed thread ends. */
void kvr_watchdog_disarm(void);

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

/* As kvr_router_set_policy and _set_shadow, but they return the previous policy, or NULL, for the
 * caller to free. Freeing a large policy takes milliseconds, and may be done on another thread. */
kvr_policy *kvr_router_swap_policy(kvr_router *router, kvr_policy *policy);
kvr_policy *kvr_router_swap_shadow(kvr_router *router, kvr_policy *policy);

/* A hook's errors under every live policy so far. `hook` is as for kvr_policy_get_hook. */
uint64_t kvr_router_hook_errors(const kvr_router *router, uint32_t hook);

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

/* Its blocks, guesses and reservations go with it. Each try that was sent finishes as cancelled. */
void kvr_router_remove_worker(kvr_router *router, kvr_worker *worker);

/* Lists the workers that hold some of the prompt, by instance and then by rank, until the
 * router's next use. It reads `model`, `routing_group` and `prompt`, and reports no guess.
 * KVR_ENOTFOUND if the model and group have no worker. */
kvr_status kvr_router_query(kvr_router *router, const kvr_request *request,
                            const kvr_overlap **overlaps, uint32_t *count);

/* Lets the policy choose among the workers that are up. Fails with KVR_ENOTFOUND as a query does,
 * or with KVR_EUNAVAILABLE, KVR_ELIMIT or KVR_EREFUSED; the last still fills `decision`.
 * A reservation counts as sent. The hooks of request.lua and queue.lua run only for a kvr_job. */
kvr_status kvr_router_route(kvr_router *router, const kvr_request *request, kvr_decision *decision);

/* Call at the first output token. The request leaves `pending_prefill_tokens`, and stays active
 * until it finishes. Repeating the call is harmless. */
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

/* The adapter was reloaded under its name, so the blocks that the worker has for it are of no use.
 * It reads every block of the worker's once, and also voids the worker's guesses. */
void kvr_worker_forget_adapter(kvr_worker *worker, kvr_text lora_name);

/* Workers of one model that name the same store share it: what any of them announces on `tier`
 * credits them all. An empty name leaves the store. KVR_EINVAL for the GPU tier. */
kvr_status kvr_worker_set_store(kvr_worker *worker, kvr_text name, kvr_tier tier);

void kvr_worker_set_state(kvr_worker *worker, kvr_worker_state state);
void kvr_worker_set_eventless(kvr_worker *worker, bool eventless);
void kvr_worker_set_capacity(kvr_worker *worker, uint64_t tokens);

/* Copies `labels`. A failure leaves the old ones. */
kvr_status kvr_worker_set_labels(kvr_worker *worker, const kvr_pair *labels, uint32_t count);

/* While hidden, the worker matches no prompt. Events still update its index. Hide a restored worker
 * until its event stream is known to have no gap. Hiding also drops its guesses. */
void kvr_worker_set_hidden(kvr_worker *worker, bool hidden);

/* Load that was booked elsewhere, such as by other replicas. Policies see the sum. */
void kvr_worker_set_outside_load(kvr_worker *worker, const kvr_load *load);

/* The engine's own figures, read at some time since the previous call. Set what is unknown to NaN.
 * Policies compare them with `engine_booked`, the peak of `active_requests` over that time. */
void kvr_worker_report(kvr_worker *worker, double running, double waiting, double kv_usage);

/* One of the engine's own series, for `worker.metrics`. NaN is unknown, as the value also becomes
 * after `engine_report_s`. Copies `name`. KVR_ELIMIT past 64 names on one worker. */
kvr_status kvr_worker_set_metric(kvr_worker *worker, kvr_text name, double value);

typedef enum { KVR_ROLE_BOTH, KVR_ROLE_PREFILL, KVR_ROLE_DECODE } kvr_role;

/* What outlier detection makes of a worker that is up. A resting or unresponsive one is a candidate
 * only for a request that has no other. */
typedef enum {
    KVR_CONDITION_HEALTHY,
    KVR_CONDITION_PROBING,
    KVR_CONDITION_RESTING,
    KVR_CONDITION_UNRESPONSIVE
} kvr_worker_condition;

/* What policies see of a worker besides its kvr_candidate. NaN means unknown. */
typedef struct {
    kvr_role role;
    kvr_worker_condition condition;
    double failures; /* consecutive failed tries */
    double max_model_len;
    double engine_booked;
} kvr_worker_traits;

void kvr_worker_set_role(kvr_worker *worker, kvr_role role);
void kvr_worker_set_max_model_len(kvr_worker *worker, uint64_t tokens); /* 0 if unknown */
void kvr_worker_set_condition(kvr_worker *worker, kvr_worker_condition condition,
                              uint32_t failures);
void kvr_worker_get_traits(const kvr_worker *worker, kvr_worker_traits *traits);

/* NULL for a rank that is known only from batches. */
void *kvr_worker_context(const kvr_worker *worker);
void kvr_worker_get_info(kvr_worker *worker, kvr_worker_info *info);

/* Takes the next piece of a saved worker. Returns false to give up. */
typedef bool (*kvr_write_fn)(void *context, const void *data, size_t size);

/* Writes, in a versioned form, the blocks that the worker's events stored, salts included. */
kvr_status kvr_worker_save(kvr_worker *worker, kvr_write_fn write, void *context);

/* Replaces those blocks with what was saved `age_s` ago; the age matters to tiers that expire.
 * On failure the worker is left as after a restart. */
kvr_status kvr_worker_restore(kvr_worker *worker, const void *data, size_t size, double age_s,
                              kvr_error *error);

/* ---- Saving and restoring in steps --------------------------------------------------------- */

/* For a caller whose loop must go on: each step takes well under a millisecond. Free each of these
 * before its router. */
typedef struct kvr_saving kvr_saving;
typedef struct kvr_restoring kvr_restoring;

/* Gives what kvr_worker_save would give now, whatever events come between the steps. If the worker
 * is emptied or removed meanwhile, it gives a part of that. */
kvr_saving *kvr_saving_new(kvr_worker *worker);

/* Gives all that the router has learned of texts. */
kvr_saving *kvr_saving_new_learned(kvr_router *router);

/* `piece` may be empty, and lasts until the next step. Stop once `more` is false. */
kvr_status kvr_saving_next(kvr_saving *saving, kvr_text *piece, bool *more);
void kvr_saving_free(kvr_saving *saving);

/* Both borrow `saved`. The first leaves the worker alone until the end. The second adds to what
 * the router has learned as it goes, and the models need not have workers yet. */
kvr_restoring *kvr_restoring_new(kvr_worker *worker, kvr_text saved, double age_s);
kvr_restoring *kvr_restoring_new_learned(kvr_router *router, kvr_text saved);

/* Returns true while more is left. */
bool kvr_restoring_step(kvr_restoring *restoring);

/* Does what is left, and hands the result to `worker`, which is NULL for learned texts. It fails as
 * kvr_worker_restore does, and for a NULL `restoring` as if memory had run out. */
kvr_status kvr_restoring_finish(kvr_restoring *restoring, kvr_worker *worker, kvr_error *error);
void kvr_restoring_free(kvr_restoring *restoring);

/* ---- Learning: routing text without a tokenizer -------------------------------------------- */

/* A request is sent with a tag as its session id. The engine echoes the tag in its stores, which
 * shows where that text lies in the index. docs/learning.md has the rules. */

/* The chained hashes of one request's text. It borrows nothing. */
typedef struct kvr_digest kvr_digest;

typedef enum {
    KVR_PIECE_TEXT,      /* a system prompt, a tool's result, a completion's prompt */
    KVR_PIECE_USER,      /* of a user's turn, at which templates drop earlier reasoning */
    KVR_PIECE_REPLY,     /* of an assistant's turn: its text or its tool calls */
    KVR_PIECE_REASONING, /* of an assistant's turn */
    KVR_PIECE_MEDIA      /* a whole image, sound or video, or its URL */
} kvr_piece_kind;

/* A message, or a part of one. */
typedef struct {
    kvr_text text;
    uint64_t frame; /* a hash of what else the template prints for it, such as the role */
    kvr_piece_kind kind;
} kvr_piece;

typedef struct {
    size_t size;             /* of this struct */
    const kvr_piece *pieces; /* in the order that the model reads them; none for token ids */
    uint32_t piece_count;
    uint64_t template_hash; /* of all else that changes the tokens: the API, template arguments */
    kvr_text lora_name;
    kvr_text cache_salt;
    kvr_text session_id; /* the client's own, if the engine gets that instead of a tag */
} kvr_digest_config;

/* What the digest's last routing knew. */
typedef struct {
    uint64_t text_bytes;
    uint64_t known_bytes; /* how many of them begin a learned prompt */
    bool promised;        /* some of those are credited as cached, not as guessed */
    /* No store will teach this text, so pass its tokens to kvr_router_learn_tokens. It can turn
     * true while the request runs: read it after routing, and again when the reply ends. */
    bool wants_tokens;
} kvr_digest_info;

/* NULL if memory ran out. Any thread may make one. */
kvr_digest *kvr_digest_new(const kvr_digest_config *config);

/* Call it on the router's thread, at any time: the router keeps what it still needs. */
void kvr_digest_free(kvr_digest *digest);
void kvr_digest_get_info(const kvr_digest *digest, kvr_digest_info *info);

typedef struct {
    char text[40]; /* terminated; letters, digits and hyphens */
} kvr_tag;

/* The session id to send with the try that has this reservation. */
void kvr_digest_tag(const kvr_digest *digest, uint64_t reservation_id, kvr_tag *tag);

/* Whether a session id has the tags' reserved prefix. Never pass such a client's value on. */
bool kvr_is_tag(kvr_text session_id);

/* Whether to wait for a tokenizer before routing, and why. */
typedef enum {
    KVR_ASK_NO,
    KVR_ASK_UNKNOWN_TEXT, /* much of the text is unknown, and the index may hold it */
    KVR_ASK_REASONING,    /* the template may have dropped earlier reasoning */
    KVR_ASK_FAILING,      /* this model's predictions keep failing */
    KVR_ASK_LAYOUT        /* its engines echo no tags, and mix block sizes */
} kvr_ask_reason;

/* Reads the request's `model` and `routing_group`. Routing without tokens is always safe. */
kvr_ask_reason kvr_router_should_ask(kvr_router *router, const kvr_request *request,
                                     kvr_digest *digest);

/* Teaches that the digest's text has the tokens in `request->prompt`. Routing a request with both
 * does so too. KVR_ENOTFOUND if the model has no worker whose block size is known. */
kvr_status kvr_router_learn_tokens(kvr_router *router, const kvr_request *request,
                                   kvr_digest *digest);

/* The engine's own count of the prompt's tokens, which settles where the prompt ends and the reply
 * begins. Optional; call it before the reservation is finished. */
void kvr_digest_set_prompt_tokens(kvr_digest *digest, uint32_t tokens);

/* The hit that a request's first store showed. */
typedef struct {
    kvr_worker *worker;
    uint64_t reservation_id;   /* it may have been finished already */
    uint32_t predicted_tokens; /* on the GPU, or guessed */
    uint32_t observed_tokens;  /* on the GPU */
} kvr_observation;

/* Runs inside kvr_worker_apply or kvr_router_tick, so it may only read the worker. */
typedef void (*kvr_observe_fn)(void *context, const kvr_observation *observation);

/* Reports each observed hit, at most once for a reservation. NULL stops the reports. */
void kvr_router_watch_hits(kvr_router *router, kvr_observe_fn observed, void *context);

/* Past `bytes` the least recently used prompts are forgotten. 0 is the default, 64 MiB. */
void kvr_router_set_learned_bytes(kvr_router *router, uint64_t bytes);

typedef struct {
    uint64_t prompts; /* held now */
    uint64_t bytes;   /* with the tree nodes that they keep */
    uint64_t max_bytes;
    uint64_t learned_from_tags;
    uint64_t learned_from_sessions;
    uint64_t learned_from_tokens;
    uint64_t forgotten; /* for lack of room */
    uint64_t ambiguous; /* requests whose session id did not tell their stores apart */
    uint64_t checks_passed;
    uint64_t checks_failed; /* the prompt's tokens did not begin as had been learned */
    uint64_t observed_requests;
    uint64_t observed_tokens;
    uint64_t predicted_tokens; /* for the same requests */
    uint64_t failing_models;
} kvr_learning_stats;

void kvr_router_get_learning_stats(const kvr_router *router, kvr_learning_stats *stats);

typedef enum { KVR_ECHO_UNKNOWN, KVR_ECHO_YES, KVR_ECHO_NO } kvr_echo;

/* Whether the worker's stores carry the session ids of its requests. */
kvr_echo kvr_worker_echo(const kvr_worker *worker);

/* ---- Jobs: a client's request, from `accept` to `done` ------------------------------------ */

/*   begin -> set_prompt -> place -> start -> prefill_complete -> finish_try -> end
 *                            |  ^                                    |
 *                          held - release                    place again, to retry
 *
 * Each placement is one try, with its own reservation. A prefill/decode pair has two at once. */
typedef struct kvr_job kvr_job;

typedef enum { KVR_PHASE_WHOLE, KVR_PHASE_PREFILL, KVR_PHASE_DECODE } kvr_phase;

typedef enum {
    KVR_RESULT_OK,
    KVR_RESULT_CLIENT_ERROR,
    KVR_RESULT_ENGINE_ERROR,
    KVR_RESULT_CANCELLED,
    KVR_RESULT_REFUSED
} kvr_result;

/* "ok", "client_error", "engine_error", "cancelled" or "refused". */
const char *kvr_result_name(kvr_result result);

typedef enum {
    KVR_SCALAR_NONE, /* absent, null, an object or a list */
    KVR_SCALAR_BOOLEAN,
    KVR_SCALAR_NUMBER,
    KVR_SCALAR_STRING
} kvr_scalar_type;

typedef struct {
    kvr_scalar_type type;
    double number; /* a boolean is 0 or 1 */
    kvr_text string;
} kvr_scalar;

/* Answers `request:field(path)`, where `path` is like "metadata.tier". `value` starts as none, and
 * its string must last until the next callback. It must not call the router. */
typedef void (*kvr_field_fn)(void *context, kvr_text path, kvr_scalar *value);

typedef struct {
    kvr_worker *worker;
    bool has_adapter; /* the request's adapter is loaded there now */
} kvr_target;

/* Lists the workers that may take the job now, each once, of any model, and returns their number.
 * It runs for each placement, and each time that a held job is reconsidered. Workers that are not
 * up are skipped. The list must last until the next callback. It may only read the router. */
typedef uint32_t (*kvr_targets_fn)(void *context, kvr_phase phase, const kvr_target **targets);

/* Answers `request:workers_for(model)`: how many workers could take a request for that name now. It
 * may only read the router. */
typedef uint32_t (*kvr_count_fn)(void *context, kvr_text model);

/* All that it points to is borrowed until the job ends or is detached. */
typedef struct {
    size_t size;
    void *context;
    kvr_field_fn field; /* NULL if there is no body */
    /* NULL offers the workers of the prompt's model and routing group: for KVR_PHASE_PREFILL those
     * with the prefill role, and otherwise the rest. */
    kvr_targets_fn targets;
    kvr_count_fn count_workers; /* NULL counts the model's workers in the default routing group */
    kvr_text id;
    kvr_text path;
    kvr_text model; /* as the client named it */
    kvr_text cache_salt;
    kvr_text session;
    kvr_text tenant;
    double priority;
    const kvr_pair *headers; /* names in any case */
    uint32_t header_count;
    uint32_t max_tokens; /* 0 if not given */
    bool stream;
    bool dry_run; /* nothing is booked, held or taken from a bucket, and `done` does not run */
} kvr_job_config;

/* Why a job was refused, and what to tell its client. Its pointers last until the router's next
 * use. The library's own reasons are "policy_error", "queue_full" and "queue_timeout". */
typedef struct {
    const char *reason;
    uint32_t http_status;
    double retry_after_s; /* NaN if not given */
} kvr_job_refusal;

/* Runs `accept`. KVR_EREFUSED fills `refusal`. On any failure there is no job, and no `done`. */
kvr_status kvr_job_begin(kvr_router *router, const kvr_job_config *config, kvr_job **job,
                         kvr_job_refusal *refusal);

/* After kvr_job_begin was refused: the tenant as `accept` left it, until the router's next use. */
kvr_text kvr_router_refused_tenant(const kvr_router *router);

/* The texts are as `accept` left them, and last as long as the config's. */
typedef struct {
    void *context;
    kvr_text model;
    kvr_text cache_salt;
    kvr_text session;
    kvr_text tenant;
    double priority;
    bool model_changed;
    bool salt_changed; /* an absent `cache_salt` then means that it was removed */
    bool held;
    double waited_s; /* in the queue, over all its placements */
} kvr_job_info;

void kvr_job_get_info(const kvr_job *job, kvr_job_info *info);

/* All that it points to is borrowed until the job ends, is detached or gets another prompt. It is
 * read only by kvr_job_place, kvr_job_split and kvr_router_move, and while the job is held. */
typedef struct {
    size_t size;
    kvr_text model; /* the workers' own name for it, which `key` and `score` see */
    kvr_text routing_group;
    kvr_prompt prompt;     /* with the salt that the engine will get */
    const kvr_text *texts; /* as in kvr_request */
    uint32_t text_count;
    /* A list of prompts is matched by one of them, and booked whole. */
    uint32_t other_tokens; /* in the rest of the list */
    uint32_t sequences;    /* prompts times `n`, each booked as a request; 0 is 1 */
    /* NULL, or the digest of its text. The job is then learned from, and with no tokens it is
     * matched by what was learned. */
    kvr_digest *digest;
} kvr_job_prompt;

/* KVR_EINVAL while the job is held. */
kvr_status kvr_job_set_prompt(kvr_job *job, const kvr_job_prompt *prompt);

typedef struct {
    size_t size;
    kvr_phase phase;
    uint32_t try_number; /* from 1; 0 is 1 */
    uint64_t held_bytes; /* what the job counts against the queue's bound */
    bool no_hold;        /* the caller cannot wait, so `hold` is not asked */
    bool no_expiry;      /* the caller is sure to finish the reservation */
} kvr_place_options;

/* Its pointers last until the router's next use. */
typedef struct {
    /* KVR_OK: `decision` has the worker and a reservation, unless the job is `held`.
     * KVR_EREFUSED: see `refusal`. Other failures are those of kvr_router_route. */
    kvr_status status;
    bool held;
    kvr_decision decision;
    kvr_job_refusal refusal;
} kvr_placement;

/* Runs `score`, `pick` and `hold`, and returns `placement->status`. A held job comes back through
 * kvr_router_release. `options` may be NULL. */
kvr_status kvr_job_place(kvr_job *job, const kvr_place_options *options, kvr_placement *placement);

/* Runs `split`: whether to prefill remotely for `decoder`, the choice of a placement just made. */
bool kvr_job_split(kvr_job *job, const kvr_candidate *decoder);

/* Takes a held job out of the queue. It can be placed again. Does nothing to any other job. */
void kvr_job_withdraw(kvr_job *job);

/* How a try or a job ended. Set the figures that are unknown to NaN. */
typedef struct {
    size_t size;
    kvr_result result;
    uint32_t http_status; /* 0 if there was none */
    double cached_tokens; /* as the engine reported */
    double output_tokens;
} kvr_job_outcome;

/* Withdraws the job, finishes its open reservations with `outcome`, runs `done` and frees it.
 * Accepts a NULL job. A NULL `outcome` is a success. Freeing the router frees its jobs. */
void kvr_job_end(kvr_job *job, const kvr_job_outcome *outcome);

/* Gives up the handle and all that the job borrowed. The job ends with its last reservation, and
 * with that one's outcome; or at once, as a success, if it has none. */
void kvr_job_detach(kvr_job *job);

/* The try has really been sent: runs `start`. Repeating the call is harmless. */
kvr_status kvr_router_start(kvr_router *router, uint64_t reservation_id);

/* Releases a reservation, and runs `finish` if the try was sent. KVR_ENOTFOUND if it is gone.
 * `outcome` may be NULL, for a success. */
kvr_status kvr_router_finish_try(kvr_router *router, uint64_t reservation_id,
                                 const kvr_job_outcome *outcome);

/* Moves a job's reservation, under the same id, to the worker that really serves it. A try that was
 * sent finishes as cancelled on the old worker, and starts on the new one. */
kvr_status kvr_router_move(kvr_router *router, uint64_t reservation_id, kvr_worker *worker);

/* While `remote`, another worker computes the prompt, so the reservation books no prefill. */
kvr_status kvr_router_set_remote_prefill(kvr_router *router, uint64_t reservation_id, bool remote);

/* ---- The queue ---------------------------------------------------------------------------- */

/* Past a bound on size, the newest job of the lowest priority is refused with 429. */
typedef struct {
    size_t size;
    uint64_t max_requests; /* 0 is 16,384 */
    uint64_t max_bytes;    /* 0 is 1 GiB */
    double max_wait_s;     /* a job that has waited this long is refused with 429; 0 is 600 */
} kvr_queue_limits;

kvr_status kvr_router_set_queue_limits(kvr_router *router, const kvr_queue_limits *limits);

/* Whether kvr_router_release has work. It costs next to nothing. Ask after anything that changes
 * load, workers or the policy, after each placement, and at least four times a second. */
bool kvr_router_release_due(const kvr_router *router);

/* Reconsiders held jobs, for well under a millisecond. Returns one that has left the queue, placed
 * or not, and fills `placement` as kvr_job_place does; or NULL if this slice found none. Call it
 * again while a release is due, and let other work run after a NULL. */
kvr_job *kvr_router_release(kvr_router *router, kvr_placement *placement);

/* Totals since the router began. Its pointers last until the router's next use. */
typedef struct {
    uint64_t jobs; /* open now */
    uint64_t held; /* now */
    uint64_t held_bytes;
    uint64_t holds;
    uint64_t shed;            /* by the queue's limits */
    uint64_t buckets;         /* of kvroute.take, now */
    uint64_t buckets_evicted; /* before they were full again, for lack of room */
    uint64_t slow_policy_warnings;
    uint64_t shadow_holds;
    const kvr_refusal *shadow_refusals; /* what the shadow would have refused, by reason */
    uint32_t shadow_refusal_count;
} kvr_job_stats;

void kvr_router_get_job_stats(const kvr_router *router, kvr_job_stats *stats);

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
