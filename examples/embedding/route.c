/* Routes a prompt with libkvroute inside your own program.
 *
 *   cc route.c $(pkg-config --cflags --libs kvroute) -o route && ./route
 *
 * The library opens no socket and reads no clock. A real program hands each ZMQ message from an
 * engine to kvr_worker_ingest, and the time to kvr_router_tick. This one makes its event up. */
#include <kvroute.h>
#include <stdio.h>

static const kvr_text MODEL = {"m", 1};
static const uint32_t PROMPT[] = {10, 11, 12, 13, 14, 15, 16, 17, 18, 19};

/* Adds two workers, of which the second caches the prompt's first two blocks. */
static kvr_status set_up(kvr_router *router) {
    kvr_worker *worker = NULL;
    for (uint64_t id = 1; id <= 2; id++) {
        kvr_worker_config config = {.instance_id = id, .model = MODEL};
        kvr_status status = kvr_router_add_worker(router, &config, &worker, NULL);
        if (status != KVR_OK) {
            return status;
        }
    }
    kvr_event stored = {.type = KVR_EVENT_STORED,
                        .hashes = (uint64_t[]){101, 102},
                        .hash_count = 2,
                        .tokens = PROMPT,
                        .token_count = 8,
                        .block_size = 4};
    return kvr_worker_apply(worker, &(kvr_batch){.events = &stored, .event_count = 1}, NULL);
}

static kvr_status route(kvr_router *router) {
    kvr_request request = {
        .model = MODEL, .prompt = {.tokens = PROMPT, .token_count = 10}, .reserve = true};
    kvr_decision decision;
    kvr_status status = kvr_router_route(router, &request, &decision);
    if (status != KVR_OK) {
        return status;
    }
    printf("worker %llu holds %.0f of %u tokens\n",
           (unsigned long long)decision.chosen->instance_id, decision.chosen->cached_tokens,
           decision.prompt_tokens);

    /* Send the request to that worker here. Its load stays booked until this: */
    return kvr_router_finish(router, decision.reservation_id, NULL);
}

int main(void) {
    kvr_router *router = kvr_router_new(NULL);
    kvr_status status = router ? set_up(router) : KVR_ENOMEM;
    if (status == KVR_OK) {
        status = route(router);
    }
    if (status != KVR_OK) {
        fprintf(stderr, "kvroute: %s\n", kvr_status_name(status));
    }
    kvr_router_free(router);
    return status == KVR_OK ? 0 : 1;
}
