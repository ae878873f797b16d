/* fleet.h: the registry of engines. It turns registrations, and what engines say about themselves,
 * into the router's workers and their event sources.
 *
 *   instance (one engine, at most one URL) ── rank ── kvr_worker + kvr_source
 *
 * The structs are open for reading. Only src/fleet writes to them, `proxy_state` excepted. */
#ifndef KVR_FLEET_FLEET_H
#define KVR_FLEET_FLEET_H

#include "core/base/list.h"
#include "fleet/engines/traits.h"
#include "fleet/outliers.h"
#include "fleet/probe/advice.h"
#include "fleet/spec.h"

struct event_base;

enum { KVR_MAX_INSTANCE_RANKS = 1024 };

typedef struct kvr_fleet kvr_fleet;
typedef struct kvr_instance kvr_instance;

typedef enum { KVR_HEALTH_UNKNOWN, KVR_HEALTH_UP, KVR_HEALTH_DOWN } kvr_health;

/* The requests that should have made a rank publish events, since it last did. */
typedef struct {
    uint32_t requests;
    double since_s;
    bool noticed; /* there were so many that its events are taken to be lost */
} kvr_silence;

/* A registered rank. It is the context of its kvr_worker. A rank that is known only from batches
 * has only a kvr_worker, so look its instance up by id. */
typedef struct kvr_fleet_rank {
    kvr_instance *instance;
    const kvr_spec *spec; /* the registration that it came from */
    uint32_t dp_rank;
    char rank_text[11];
    kvr_worker *worker;
    struct kvr_source *source; /* NULL while no event endpoint is known */
    char *endpoint;            /* the source's: as registered, or as the engine said */
    char *replay_endpoint;
    char *topic;
    bool bind;
    double since_s;  /* when the source was opened */
    uint32_t warned; /* a bit for each kvr_warning_reason that held at its last inspection */
    kvr_outlier outlier;
    kvr_silence silence;
    kvr_rank_load load; /* the engine's own figures, as of the instance's `polled_s` */
} kvr_fleet_rank;

struct kvr_instance {
    kvr_fleet *fleet;
    uint64_t id;
    char id_text[21];
    const char *name;    /* its URL, or else `id_text`: for logs, headers and labels */
    char *url;           /* NULL, or "http[s]://host:port[/path]" with no closing slash */
    const char *ca_file; /* NULL, or the authorities that vouch for an https:// URL */
    char *model;         /* NULL until the engine has said; it has no ranks until then */
    char *routing_group;
    KVR_ARRAY(kvr_spec *) specs;
    KVR_ARRAY(kvr_fleet_rank *) ranks; /* by dp_rank */
    struct kvr_probe *probe;           /* NULL without a URL. It knows the adapters and the key */
    kvr_health health;
    bool draining;
    /* These three are as registered, or else as the engine says. */
    kvr_role role;
    kvr_connector connector;
    uint16_t bootstrap_port;
    struct kvr_bootstrap *bootstrap; /* NULL unless it prefills for Mooncake */
    double up_since_s;
    double polled_s;    /* when its load was last read */
    uint64_t announced; /* a hash of its last start-up line */
    kvr_events_state announced_events;
    void *proxy_state; /* the proxy's own; NULL at first */
};

/* Any callback may be NULL. None may add or remove anything in the fleet. */
typedef struct {
    kvr_link link;
    void *context;
    /* A rank has a new source, which has read nothing yet: the time to restore a snapshot. */
    void (*source_opened)(void *context, kvr_fleet_rank *rank);
    /* These two run just before their subject is freed. Its reservations go with it. */
    void (*rank_removing)(void *context, kvr_fleet_rank *rank);
    void (*instance_removing)(void *context, kvr_instance *instance);
} kvr_fleet_observer;

/* What it points to outlives the fleet. */
typedef struct {
    struct event_base *base;
    kvr_router *router;
    double expiry_s[KVR_TIER_COUNT]; /* for the tiers that a registration gives none */
    kvr_outlier_options outliers;
    kvr_metric_selectors engine_metrics; /* each passes kvr_metric_selector_check */
    kvr_token_use token_use;             /* for the line that says how exact routing is */
} kvr_fleet_options;

kvr_fleet *kvr_fleet_new(const kvr_fleet_options *options, kvr_error *error);
void kvr_fleet_free(kvr_fleet *fleet);

/* Those of the ranks' sources. */
struct kvr_sockets *kvr_fleet_sockets(const kvr_fleet *fleet);

/* The caller keeps `observer` alive until it calls kvr_fleet_unobserve, or the fleet is freed. */
void kvr_fleet_observe(kvr_fleet *fleet, kvr_fleet_observer *observer);
void kvr_fleet_unobserve(kvr_fleet *fleet, kvr_fleet_observer *observer);

/* Copies `spec`. Fails as kvr_spec_check does, with KVR_ELIMIT, or with KVR_EEXIST if the rank is
 * there or its instance has another model, group or URL. A failure changes nothing. */
kvr_status kvr_fleet_add(kvr_fleet *fleet, const kvr_spec *spec, kvr_error *error);

/* Each takes the blocks and the reservations too. An instance goes with its last rank. */
void kvr_fleet_remove(kvr_instance *instance);
void kvr_fleet_remove_rank(kvr_fleet_rank *rank);

/* Makes `specs` the whole set of registrations that `owner` has, where `owner` is any pointer that
 * stands for a list, such as one DNS name. Those that did not change keep their caches. One that
 * has gone takes no new request, and is removed once its last has ended. A spec that cannot be
 * added is logged and skipped; the first such failure is returned. */
kvr_status kvr_fleet_sync(kvr_fleet *fleet, const void *owner, const kvr_spec *specs, size_t count,
                          kvr_error *error);

/* The arguments and the results of a kvr_fleet_sync. Set the first three, and zero the rest. */
typedef struct {
    const void *owner;
    const kvr_spec *specs;
    size_t count;
    bool begun;
    size_t done;
    kvr_status status;
    kvr_error error;
} kvr_sync;

/* Does about a millisecond of it. Returns true while more is left. */
bool kvr_fleet_sync_slice(kvr_fleet *fleet, kvr_sync *sync);

/* Up means healthy: a rank that rests, or fails its health check, is down. */
kvr_worker_state kvr_fleet_rank_state(const kvr_fleet_rank *rank);

/* Whether the router may choose it: it is up, or it is down but is worth trying if no other is up.
 */
bool kvr_fleet_rank_is_usable(const kvr_fleet_rank *rank);

kvr_worker_condition kvr_fleet_rank_condition(const kvr_fleet_rank *rank);

/* Whether its events are arriving: its source is connected, and has not gone silent. */
bool kvr_fleet_rank_has_events(const kvr_fleet_rank *rank);

/* Call it at a request's first output, with the prompt tokens that were not expected to be cached.
 * A rank that keeps computing new blocks, and publishes nothing, loses its credit. */
void kvr_fleet_rank_served(kvr_fleet_rank *rank, double new_tokens, double sent_s, double now_s);

/* The value of X-data-parallel-rank for a request to it. False if the header must be left out. */
bool kvr_fleet_rank_header(const kvr_fleet_rank *rank, uint32_t *value);

/* A Mooncake prefill rank's id, or NULL while it is unknown. It lasts until the loop runs again. */
const char *kvr_fleet_rank_engine_id(const kvr_fleet_rank *rank);

/* Neither is ever NULL. The facts are empty until the engine has answered, or if it has no URL. */
const kvr_facts *kvr_instance_facts(const kvr_instance *instance);
const kvr_engine_traits *kvr_instance_traits(const kvr_instance *instance);

/* Its URL's host, with no brackets; or NULL. */
const char *kvr_instance_host(const kvr_instance *instance);

/* Whether an adapter that it lists is on the GPU now. True if the engine does not say. */
bool kvr_instance_has_adapter(const kvr_instance *instance, const char *name);

/* A drained instance keeps its cache and its requests, and gets no new ones. */
void kvr_instance_drain(kvr_instance *instance, bool draining);

/* Instances are sorted by id. Adding or removing one moves the others' positions. */
size_t kvr_fleet_count(const kvr_fleet *fleet);
kvr_instance *kvr_fleet_at(const kvr_fleet *fleet, size_t position);

/* That of the first instance whose id is at least this. */
size_t kvr_fleet_position(const kvr_fleet *fleet, uint64_t id);

/* Each returns NULL if there is none. */
kvr_instance *kvr_fleet_find(const kvr_fleet *fleet, uint64_t instance_id);
kvr_fleet_rank *kvr_instance_rank(const kvr_instance *instance, uint32_t dp_rank);

/* Changes whenever an instance, a rank, a role or an engine's facts do, so that what was
 * worked out from them can be kept until then. */
uint64_t kvr_fleet_version(const kvr_fleet *fleet);

#endif
