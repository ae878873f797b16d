/* Takes requests through a policy's queue, inside your own program.
 *
 *   cc queue.c $(pkg-config --cflags --libs kvroute) -o queue && ./queue ../policies/fair-shares
 *
 * Ten requests arrive for one worker, and that policy lets it have eight. */
#include <kvroute.h>
#include <stdio.h>

enum { CLIENTS = 10 };

static const kvr_text MODEL = {"m", 1};
static const uint32_t PROMPT[] = {10, 11, 12, 13};

/* A real program sends the request to `placement->decision.chosen` here, or answers its client. */
static void act(kvr_router *router, kvr_job **client, const kvr_placement *placement) {
    if (placement->held) {
        puts("held");
    } else if (placement->status == KVR_OK) {
        puts("sent");
        kvr_router_start(router, placement->decision.reservation_id);
    } else {
        puts("refused");
        kvr_job_end(*client, &(kvr_job_outcome){.size = sizeof(kvr_job_outcome),
                                                .result = KVR_RESULT_REFUSED});
        *client = NULL;
    }
}

static void arrive(kvr_router *router, kvr_job **client) {
    kvr_job_config config = {.size = sizeof config, .context = client, .model = MODEL};
    if (kvr_job_begin(router, &config, client, NULL) != KVR_OK) {
        puts("refused");
        return;
    }
    kvr_job_prompt prompt = {
        .size = sizeof prompt, .model = MODEL, .prompt = {.tokens = PROMPT, .token_count = 4}};
    kvr_job_set_prompt(*client, &prompt);
    kvr_placement placement;
    kvr_job_place(*client, NULL, &placement);
    act(router, client, &placement);
}

static void release(kvr_router *router) {
    while (kvr_router_release_due(router)) {
        kvr_placement placement;
        kvr_job *job = kvr_router_release(router, &placement);
        if (job) {
            kvr_job_info info;
            kvr_job_get_info(job, &info);
            act(router, info.context, &placement);
        }
    }
}

int main(int argc, char **argv) {
    kvr_watchdog_arm(); /* so that the policy runs compiled */
    kvr_error error = {"out of memory"};
    kvr_router *router = kvr_router_new(NULL);
    kvr_worker *worker = NULL;
    if (router) {
        kvr_router_add_worker(router, &(kvr_worker_config){.model = MODEL}, &worker, &error);
    }
    kvr_policy *policy = worker ? kvr_policy_load(argc > 1 ? argv[1] : NULL, NULL, &error) : NULL;
    if (!policy) {
        fprintf(stderr, "kvroute: %s\n", error.message);
        kvr_router_free(router);
        return 1;
    }
    kvr_router_set_policy(router, policy);

    kvr_job *clients[CLIENTS];
    for (int i = 0; i < CLIENTS; i++) {
        arrive(router, &clients[i]);
    }
    for (int i = 0; i < CLIENTS; i++) {
        kvr_job_end(clients[i], NULL); /* its reply is complete */
        release(router);
    }
    kvr_router_free(router);
    return 0;
}
