/* stage.h: what the demo runs: the engines on its own event loop, and the router as its child.
 *
 * The scenes read as plain scripts, because each call here runs the loop until it has its answer.
 * The first failure sticks: after it every call returns at once, and `error` says what it was. */
#ifndef KVR_SIM_DEMO_STAGE_H
#define KVR_SIM_DEMO_STAGE_H

#include "io/http/client.h"
#include "sim/demo/serve.h"
#include "sim/mock_engine/rank.h"

#define KVR_STAGE_MODEL "demo"

enum { KVR_STAGE_ENGINES = 3 };

typedef struct {
    kvr_mock_engine_settings settings;
    kvr_mock_engine *mock;
    kvr_mock_engine_rank *rank;
    char url[32];
} kvr_stage_engine;

typedef struct {
    char url[32];
    kvr_http_client *client;
} kvr_stage_port;

typedef struct {
    bool done;
    int status;
    kvr_buf body;
    int engine;              /* the position of the one that the proxy chose, or -1 */
    double predicted_tokens; /* as the proxy's header says, or NaN */
    char source[32];         /* of the prediction, as x-kvroute-tokens says */
    double elapsed_s;
} kvr_stage_reply;

typedef struct {
    struct event_base *base;
    struct event *signals[3];
    kvr_sockets *sockets;
    kvr_stage_engine engines[KVR_STAGE_ENGINES]; /* their instance ids count from 1 */
    kvr_served router;
    kvr_stage_port control;
    kvr_stage_port proxy;
    char *policies;        /* a scratch directory, which the router watches */
    kvr_stage_reply reply; /* to the latest call */
    bool interrupted;
    bool failed;
    kvr_error error;
} kvr_stage;

/* Returns once the router follows every engine. `stage` must be zeroed, and closed even if this
 * fails. Closing leaves `failed` and `error`. */
void kvr_stage_open(kvr_stage *stage);
void kvr_stage_close(kvr_stage *stage);

/* False after a failure or a signal. */
static inline bool kvr_stage_running(const kvr_stage *stage) {
    return !stage->failed && !stage->interrupted;
}

/* Fails the demo unless `holds`. `claim` completes the words "it should be that". */
bool kvr_stage_expect(kvr_stage *stage, bool holds, const char *claim);

/* Lets the engines run for a while. */
void kvr_stage_wait(kvr_stage *stage, double seconds);

/* For `while (!condition && kvr_stage_retry(stage, began_s, claim))`: waits a moment, or fails the
 * demo if the condition is long overdue. */
bool kvr_stage_retry(kvr_stage *stage, double began_s, const char *claim);

/* Starts a GET, or with a `body` a POST, as kvr_http_fetch_start does. */
kvr_http_fetch *kvr_stage_send(const kvr_stage_port *port, const char *path, kvr_text body,
                               kvr_http_callback callback, void *context);

/* Sends one, and waits for it to fill `stage->reply`. True if the status was 200. */
bool kvr_stage_call(kvr_stage *stage, const kvr_stage_port *port, const char *path, kvr_text body);

/* Replaces score.lua in the policy directory. */
void kvr_stage_write_policy(kvr_stage *stage, const char *source);

#endif
