#include "ha/snapshot/join.h"

#include <stdlib.h>

#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "fleet/events/source.h"
#include "ha/snapshot/registrations.h"
#include "io/http/client.h"

static const double ANSWER_S = 3;     /* for the registrations */
static const double CONNECT_S = 2;    /* for the sources */
static const double SILENCE_S = 10;   /* within the snapshot */
static const double TRANSFER_S = 120; /* for all of it */
static const double POLL_S = 0.02;

typedef enum { ASKING_REGISTRATIONS, CONNECTING, ASKING_RANKS, OVER } stage;

struct kvr_join {
    const kvr_snapshot_context *host;
    const char *const *peers;
    size_t peer_count;
    const char *ca_file;
    size_t failures; /* and so the peer that is being asked */
    bool joined;
    bool declared_too;
    stage stage;
    double connect_by_s;
    double asked_s;
    struct event *timer;
    kvr_http_client *client;
    kvr_buf headers;
    kvr_buf bytes;
};

static void ask_next_peer(kvr_join *join);

static void hang_up(kvr_join *join) {
    evtimer_del(join->timer);
    kvr_http_client_free(join->client);
    join->client = NULL;
    kvr_buf_free(&join->bytes);
}

static void finish(kvr_join *join) {
    hang_up(join);
    join->stage = OVER;
    kvr_ranks_hold(join->host->ranks, false);
}

static void give_up_on_peer(kvr_join *join, const char *reason) {
    kvr_log(KVR_LOG_WARN, "no snapshot from the peer %s: %s", join->peers[join->failures], reason);
    join->failures++;
    hang_up(join);
    ask_next_peer(join);
}

static void take_snapshot(kvr_join *join) {
    kvr_snapshot snapshot;
    kvr_error error;
    if (kvr_snapshot_read(&snapshot, kvr_buf_text(&join->bytes), &error) != KVR_OK) {
        kvr_error_set(&error, "what it sent %s", error.message);
        give_up_on_peer(join, error.message);
        return;
    }
    kvr_registrations_restore(join->host->fleet, &snapshot, join->declared_too);
    if (join->stage == ASKING_REGISTRATIONS) {
        kvr_snapshot_free(&snapshot);
        join->stage = CONNECTING;
        join->connect_by_s = kvr_now_s() + CONNECT_S;
        kvr_timer_set(join->timer, POLL_S);
        return;
    }
    kvr_log(KVR_LOG_INFO, "took a snapshot from the peer %s (registrations: %zu, ranks: %zu)",
            join->peers[join->failures], snapshot.registrations.count, snapshot.ranks.count);
    kvr_waiting_adopt(join->host->waiting, &snapshot, &join->bytes, join->asked_s - POLL_S / 2);
    join->joined = true;
    finish(join);
}

static const char *advice_on(int status) {
    switch (status) {
    case 401:
    case 403:
        return "; give both replicas the same token";
    case 404:
        return "; name its control port";
    case 503:
        return "; it is busy, or still joining";
    default:
        return "";
    }
}

static void on_response(void *context, const kvr_http_response *response) {
    kvr_join *join = context;
    kvr_buf_add(&join->bytes, response->body.data, response->body.size);
    if (response->result != KVR_FETCH_OK) {
        give_up_on_peer(join, response->failure);
    } else if (response->first && response->status != 200) {
        kvr_error error;
        kvr_error_set(&error, "it answered %d%s", response->status, advice_on(response->status));
        give_up_on_peer(join, error.message);
    } else if (join->bytes.failed || join->bytes.size > KVR_MAX_SNAPSHOT_BYTES) {
        give_up_on_peer(join, "what it sends is too large");
    } else if (response->last) {
        take_snapshot(join);
    } else {
        kvr_timer_set(join->timer, SILENCE_S);
    }
}

/* False if memory ran out. */
static bool fetch(kvr_join *join, stage next) {
    bool ranks = next == ASKING_RANKS;
    kvr_http_fetch_options options = {
        .path = kvr_text_of(ranks ? "/snapshot" : "/snapshot?ranks=false"),
        .headers = kvr_buf_text(&join->headers),
        .timeout_s = ranks ? TRANSFER_S : ANSWER_S,
        .streamed = true,
        .callback = on_response,
        .context = join};
    join->stage = next;
    join->asked_s = kvr_now_s();
    kvr_buf_clear(&join->bytes);
    kvr_timer_set(join->timer, SILENCE_S);
    return kvr_http_fetch_start(join->client, &options) != NULL;
}

static kvr_status read_peer(const char *peer, const char *ca_file, kvr_url *url, kvr_error *error) {
    kvr_status status = kvr_url_parse(kvr_text_of(peer), url, error);
    return status == KVR_OK && url->tls ? kvr_url_set_ca_file(url, ca_file, error) : status;
}

static void ask_next_peer(kvr_join *join) {
    kvr_url url;
    if (join->failures < join->peer_count &&
        read_peer(join->peers[join->failures], join->ca_file, &url, NULL) == KVR_OK) {
        join->client = kvr_http_client_new(join->host->base, &url);
    }
    if (!join->client || !fetch(join, ASKING_REGISTRATIONS)) {
        kvr_log(KVR_LOG_WARN, "starting without a peer's snapshot");
        finish(join);
    }
}

static bool is_connected(const kvr_instance *instance) {
    for (size_t i = 0; i < instance->ranks.count; i++) {
        const kvr_source *source = instance->ranks.items[i]->source;
        if (source && !kvr_source_is_connected(source)) {
            return false;
        }
    }
    return instance->ranks.count > 0;
}

/* An empty fleet may be waiting for DNS. */
static bool all_connected(const kvr_fleet *fleet) {
    for (size_t i = 0; i < kvr_fleet_count(fleet); i++) {
        if (!is_connected(kvr_fleet_at(fleet, i))) {
            return false;
        }
    }
    return kvr_fleet_count(fleet) > 0;
}

/* An engine hears of a subscription a moment after the connection, hence one more pause. */
static void on_timer(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_join *join = context;
    if (join->stage != CONNECTING) {
        give_up_on_peer(join, "it fell silent");
    } else if (kvr_now_s() < join->connect_by_s) {
        join->connect_by_s = all_connected(join->host->fleet) ? 0 : join->connect_by_s;
        kvr_timer_set(join->timer, POLL_S);
    } else if (!fetch(join, ASKING_RANKS)) {
        give_up_on_peer(join, "out of memory");
    }
}

kvr_status kvr_join_check(const char *const *peers, size_t count, const char *ca_file,
                          kvr_error *error) {
    for (size_t i = 0; i < count; i++) {
        kvr_url url;
        kvr_error cause;
        if (read_peer(peers[i], ca_file, &url, &cause) != KVR_OK) {
            return kvr_fail(error, KVR_EINVAL, "peer: %s", cause.message);
        }
    }
    return KVR_OK;
}

kvr_join *kvr_join_new(const kvr_snapshot_context *host, const char *const *peers, size_t count,
                       const char *ca_file, const char *token) {
    kvr_join *join = malloc(sizeof *join);
    struct event *timer = join ? evtimer_new(host->base, on_timer, join) : NULL;
    if (!timer) {
        free(join);
        return NULL;
    }
    *join = (kvr_join){
        .host = host, .peers = peers, .peer_count = count, .ca_file = ca_file, .timer = timer};
    if (token) {
        kvr_buf_printf(&join->headers, "Authorization: Bearer %s\r\n", token);
    }
    return join;
}

void kvr_join_start(kvr_join *join, bool declared_too) {
    join->declared_too = declared_too;
    ask_next_peer(join);
}

bool kvr_join_over(const kvr_join *join) {
    return join->stage == OVER;
}

void kvr_join_free(kvr_join *join) {
    if (join) {
        hang_up(join);
        event_free(join->timer);
        kvr_buf_free(&join->headers);
        free(join);
    }
}

void kvr_join_write_metrics(const kvr_join *join, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_snapshot_fetches_total", KVR_COUNTER,
                    "Peers asked for a snapshot, by result.");
    kvr_prom_sample(prom, KVR_LABELS("result", "ok"), join->joined);
    kvr_prom_sample(prom, KVR_LABELS("result", "error"), (double)join->failures);
}
