/* Tickets under seeded orders of every event: each ends once, and no load stays booked.
 *
 * The test plays the ports. The loop never runs, so no engine is ever called. */
#include <event2/event.h>
#include <math.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/clock.h"
#include "core/base/hash.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "dispatch/dispatch.h"
#include "support/policies.h"
#include "support/scene.h"
#include "support/unit.h"

enum { SEEDS = 60, STEPS = 600, CLIENTS = 8, WORKERS = 6, MAX_HANDLES = 4 * STEPS };

typedef struct {
    uint32_t id; /* 0 unless it is open */
    uint32_t handle;
    bool has_output;
} open_leg;

typedef struct {
    kvr_port port;
    kvr_http_request request;
    char *body; /* freed as soon as a real port would, so that ASan sees a late read */
    uint64_t ticket_id;
    bool is_open;
    bool has_begun;
    unsigned sends;
    unsigned failures;
    open_leg legs[2]; /* the client's, and a prefill */
    uint32_t stopped_leg;
} client;

static const char *const FLEETS[][2] = {
    {"", ""},
    {",role=prefill", ",role=decode"},
    {",role=prefill,connector=sglang,bootstrap_port=1", ",role=decode,connector=sglang"}};

static const policy_text POLICY[] = {
    {"request.lua",
     "return { accept = function(r)"
     "  if r:field('name') == 'refused' then return nil, 'no', { status = 429 } end"
     "  if r:field('name') == 'salted' then r.cache_salt = 'salt' end"
     "  if r.path == '/v1/completions' then kvroute.count('open') r.state.ours = 1 end"
     " end, done = function(r) if r.state.ours then kvroute.count('closed') end end }"},
    {"queue.lua",
     "return { hold = function(w) return w.active_requests >= 1 and math.random() < 0.7 end }"},
    {"score.lua", "return { score = function(w) return math.random() < 0.9 and 1 or nil end,"
                  " split = function() return math.random() < 0.8 end,"
                  " start = function() kvroute.count('started') end,"
                  " finish = function() kvroute.count('finished') end }"}};

static struct {
    uint64_t draws;
    size_t kind; /* of fleet */
    unsigned port;
    kvr_router *router;
    kvr_fleet *fleet;
    kvr_dispatch *dispatch;
    client clients[CLIENTS];
    KVR_ARRAY(uint64_t) reservations; /* that advising ports gave away */
    uint32_t handle_count;
    bool may_be_read[MAX_HANDLES];
    unsigned submitted;
    unsigned ended;
} world;

static struct { unsigned retries, pairs, handles_carried, held; } coverage;

static unsigned draw(unsigned count) {
    return (unsigned)(kvr_mix(++world.draws) % count);
}

static bool has(kvr_text text, const char *word) {
    return text.size > 0 && memmem(text.data, text.size, word, strlen(word));
}

/* ---- The ports ---- */

static void drop_body(client *self) {
    free(self->body);
    self->body = NULL;
}

static void end_leg(client *self, bool is_prefill, kvr_port_report report) {
    open_leg leg = self->legs[is_prefill];
    self->legs[is_prefill].id = 0;
    bool was_seen = report.end != KVR_LEG_UNREACHABLE && report.end != KVR_LEG_EXHAUSTED;
    world.may_be_read[leg.handle] &= was_seen;
    report.type = KVR_REPORT_LEG_DONE;
    report.leg = leg.id;
    report.failure = report.end != KVR_LEG_REPLIED ? "as drawn" : NULL;
    report.usage = (kvr_reply_usage){3, NAN, 1, 1};
    kvr_dispatch_report(world.dispatch, self->ticket_id, &report);
}

static uint32_t take_handle(kvr_text body) {
    const char *at = body.size > 0 ? memmem(body.data, body.size, "\"handle\":", 9) : NULL;
    uint32_t handle = at ? (uint32_t)strtoul(at + 9, NULL, 10) : 0;
    assert_false(handle && world.may_be_read[handle]);
    world.may_be_read[handle] = true;
    return handle;
}

static void on_send(client *self, uint32_t leg, kvr_send *send) {
    kvr_text body = send->body.data ? kvr_buf_text(&send->body) : self->request.body;
    assert_false(self->has_begun);
    assert_int_equal(self->legs[send->is_prefill].id, 0);
    assert_in_range(self->failures, 0, 2);
    assert_false(world.kind > 0 && has(body, "forged"));
    assert_true(has(body, "salted") == has(body, "\"cache_salt\":\"salt\""));
    self->legs[send->is_prefill] = (open_leg){.id = leg, .handle = take_handle(body)};
    coverage.pairs += send->is_prefill;
    coverage.retries += !send->is_prefill && self->sends++ > 0;
    kvr_buf_free(&send->body);
    if (self->port.kind == KVR_PORT_ADVISES) {
        assert_true(KVR_PUSH(world.reservations, send->decision->reservation_id));
        assert_true(KVR_PUSH(world.reservations, send->prefill_reservation_id));
    } else if (draw(10) == 0) { /* a port may report from inside a command */
        coverage.handles_carried += self->legs[send->is_prefill].handle > 0;
        end_leg(self, send->is_prefill, (kvr_port_report){.end = KVR_LEG_UNREACHABLE});
    }
}

static void on_command(void *context, kvr_command *command) {
    client *self = context;
    assert_true(self->is_open);
    if (command->type == KVR_COMMAND_SEND) {
        on_send(self, command->leg, &command->send);
    } else if (command->type == KVR_COMMAND_STOP) {
        self->stopped_leg = command->leg;
        for (size_t i = 0; i < KVR_COUNT(self->legs); i++) {
            self->legs[i].id = self->legs[i].id == command->leg ? 0 : self->legs[i].id;
        }
    } else if (command->type != KVR_COMMAND_CHECK) {
        assert_false(command->type == KVR_COMMAND_REPLY && self->has_begun);
        assert_true(self->port.kind != KVR_PORT_RELAYS || (!self->legs[0].id && !self->legs[1].id));
        self->is_open = false;
        drop_body(self);
        world.ended++;
    }
}

/* ---- Events ---- */

static void submit(client *self) {
    static const char *const names[] = {"plain", "plain", "plain", "salted", "refused"};
    static const kvr_port_kind kinds[] = {KVR_PORT_RELAYS, KVR_PORT_RELAYS, KVR_PORT_RELAYS,
                                          KVR_PORT_WATCHES, KVR_PORT_ADVISES};
    *self = (client){.port = {.kind = kinds[draw(KVR_COUNT(kinds))], .command = on_command},
                     .is_open = true};
    const char *name = names[draw(KVR_COUNT(names))];
    const char *model = draw(20) ? "m" : "unknown";
    assert_true(asprintf(&self->body,
                         "{\"model\":\"%s\",\"name\":\"%s\",\"prompt\":[1,2,%u],"
                         "\"kv_transfer_params\":\"forged\"}",
                         model, name, draw(9)) > 0);
    self->request = (kvr_http_request){
        .method = "POST", .path = kvr_text_of("/v1/completions"), .body = kvr_text_of(self->body)};
    kvr_submission submission = {.port = &self->port, .context = self, .request = &self->request};
    kvr_submission_read(&submission);
    self->ticket_id = submission.ticket_id;
    world.submitted++;
    kvr_dispatch_submit(world.dispatch, &submission);
}

static void fail_leg(client *self, bool is_prefill) {
    static const kvr_port_report failures[] = {{.end = KVR_LEG_UNREACHABLE},
                                               {.end = KVR_LEG_BROKEN},
                                               {.end = KVR_LEG_STALE},
                                               {.end = KVR_LEG_EXHAUSTED},
                                               {.status = 400},
                                               {.status = 404},
                                               {.status = 429},
                                               {.status = 500},
                                               {.status = 200, .error_status = 503}};
    kvr_port_report report = failures[draw(KVR_COUNT(failures))];
    self->failures += report.end == KVR_LEG_BROKEN || report.end == KVR_LEG_STALE ||
                      report.status == 500 || report.error_status;
    end_leg(self, is_prefill, report);
}

static void answer_prefill(client *self) {
    char body[64] = "{}";
    if (draw(8) > 0) {
        snprintf(body, sizeof body, "{\"kv_transfer_params\":{\"handle\":%u}}",
                 ++world.handle_count);
    }
    end_leg(self, true, (kvr_port_report){.status = 200, .body = kvr_text_of(body)});
}

static void answer_client(client *self) {
    open_leg *leg = &self->legs[0];
    if (leg->has_output) {
        end_leg(self, false, (kvr_port_report){.status = 200});
        return;
    }
    leg->has_output = draw(3) > 0;
    self->has_begun = true;
    drop_body(self);
    kvr_dispatch_report(
        world.dispatch, self->ticket_id,
        &(kvr_port_report){.type = leg->has_output ? KVR_REPORT_FIRST_OUTPUT : KVR_REPORT_BEGAN,
                           .leg = leg->id,
                           .status = 200});
}

static void disturb_client(client *self) {
    kvr_port_report report = {.type = KVR_REPORT_CANCEL, .leg = self->legs[0].id};
    if (draw(2)) { /* it crossed a STOP */
        report =
            (kvr_port_report){.type = KVR_REPORT_LEG_DONE, .leg = self->stopped_leg, .status = 200};
    } else if (self->port.kind == KVR_PORT_WATCHES && draw(2)) {
        report.type = KVR_REPORT_SERVED_BY;
        report.instance_id = 1 + draw(WORKERS + 1);
    }
    kvr_dispatch_report(world.dispatch, self->ticket_id, &report);
}

static void step_client(client *self) {
    bool is_prefill = self->legs[1].id && (!self->legs[0].id || draw(2));
    unsigned choice = draw(12);
    if (choice == 0) {
        disturb_client(self); /* its ticket may have ended */
    } else if (!self->is_open) {
        submit(self);
    } else if (!self->legs[is_prefill].id) {
        return;
    } else if (choice < 4) {
        fail_leg(self, is_prefill);
    } else if (is_prefill) {
        answer_prefill(self);
    } else {
        answer_client(self);
    }
}

static void add_engine(unsigned id) {
    char text[160];
    snprintf(text, sizeof text, "http://127.0.0.1:%u/%u,instance_id=%u,model=m%s", world.port, id,
             id, FLEETS[world.kind][id > 2]);
    kvr_spec spec = {0};
    assert_int_equal(kvr_spec_parse(&spec, kvr_text_of(text), NULL), KVR_OK);
    assert_int_equal(kvr_fleet_add(world.fleet, &spec, NULL), KVR_OK);
    kvr_spec_free(&spec);
}

static void step_fleet(void) {
    unsigned id = 1 + draw(WORKERS);
    kvr_instance *instance = kvr_fleet_find(world.fleet, id);
    if (instance && draw(4) == 0) {
        kvr_instance_drain(instance, !instance->draining);
        return;
    }
    if (instance) {
        kvr_fleet_remove(instance);
    }
    if (draw(4) > 0) {
        add_engine(id);
    }
}

static void release_reservations(void) {
    for (; world.reservations.count > 0; world.reservations.count--) {
        kvr_router_finish(world.router, world.reservations.items[world.reservations.count - 1],
                          NULL);
    }
}

static void step(void) {
    unsigned choice = draw(40);
    if (choice < 3) {
        step_fleet();
    } else if (choice == 3) {
        kvr_dispatch_check_deadlines(world.dispatch, kvr_now_s() + 1000);
    } else if (choice < 6) {
        release_reservations();
    } else if (choice < 14) {
        kvr_dispatch_release_held(world.dispatch);
    } else {
        step_client(&world.clients[draw(CLIENTS)]);
    }
}

/* ---- A run ---- */

static kvr_policy *load_policy(void) {
    kvr_error error;
    kvr_policy *policy = load_policy_texts(POLICY, KVR_COUNT(POLICY), NULL, &error);
    if (!policy) {
        fail_msg("%s", error.message);
    }
    return policy;
}

static int64_t counter(const char *name) {
    kvr_policy_info info = policy_info(kvr_router_policy(world.router));
    assert_null(info.last_error);
    for (uint32_t i = 0; i < info.counter_count; i++) {
        if (strcmp(info.counters[i].name, name) == 0) {
            return (int64_t)info.counters[i].value;
        }
    }
    return -1;
}

static void check_books(const kvr_decisions *decisions) {
    kvr_router_stats stats;
    kvr_job_stats jobs;
    kvr_router_get_stats(world.router, &stats);
    kvr_router_get_job_stats(world.router, &jobs);
    coverage.held += (unsigned)jobs.holds;
    assert_int_equal(world.ended, world.submitted);
    assert_int_equal(stats.reservations + jobs.jobs + jobs.held + jobs.held_bytes, 0);
    assert_null(kvr_decisions_open(decisions)->first);
    assert_true(counter("started") > 0);
    assert_int_equal(counter("finished"), counter("started"));
    assert_int_equal(counter("closed"), counter("open"));
    for (size_t i = 0; i < kvr_fleet_count(world.fleet); i++) {
        kvr_worker_info info;
        kvr_worker_get_info(kvr_fleet_at(world.fleet, i)->ranks.items[0]->worker, &info);
        assert_int_equal(info.load.active_requests + info.load.active_tokens +
                             info.load.pending_prefill_tokens,
                         0);
    }
}

static void run(unsigned seed, unsigned port) {
    memset(&world, 0, sizeof world);
    world.draws = (uint64_t)seed << 32;
    world.kind = seed % KVR_COUNT(FLEETS);
    world.port = port;
    struct event_base *base = event_base_new();
    kvr_decisions *decisions = kvr_decisions_new(1, 16);
    world.router = kvr_router_new(NULL);
    kvr_router_set_policy(world.router, load_policy());
    /* Rests follow the clock, and would make a seed's run differ from one time to the next. */
    world.fleet = kvr_fleet_new(
        &(kvr_fleet_options){.base = base, .router = world.router, .outliers.disabled = true},
        NULL);
    world.dispatch = kvr_dispatch_new(&(kvr_dispatch_options){.base = base,
                                                              .router = world.router,
                                                              .fleet = world.fleet,
                                                              .decisions = decisions,
                                                              .first_output_s = 500});
    for (unsigned id = 1; id <= WORKERS; id++) {
        add_engine(id);
    }
    for (int i = 0; i < STEPS; i++) {
        step();
    }
    for (size_t i = 0; i < CLIENTS; i++) {
        kvr_dispatch_report(world.dispatch, world.clients[i].ticket_id,
                            &(kvr_port_report){.type = KVR_REPORT_CANCEL});
    }
    release_reservations();
    check_books(decisions);
    kvr_dispatch_free(world.dispatch);
    kvr_fleet_free(world.fleet);
    kvr_decisions_free(decisions);
    kvr_router_free(world.router);
    event_base_free(base);
    free(world.reservations.items);
}

static int name_seed(void **unused) {
    (void)unused;
    print_message("the last seed was %u\n", (unsigned)(world.draws >> 32));
    return 0;
}

TEST(each_ticket_ends_once_and_leaves_no_load) {
    /* The workers' URLs name a port that is ours, and that refuses any connection. */
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int closed = socket(AF_INET, SOCK_STREAM, 0);
    assert_true(closed >= 0 && bind(closed, (struct sockaddr *)&address, size) == 0 &&
                getsockname(closed, (struct sockaddr *)&address, &size) == 0);
    for (unsigned seed = 1; seed <= SEEDS; seed++) {
        run(seed, ntohs(address.sin_port));
    }
    close(closed);
    assert_true(coverage.retries > 100 && coverage.pairs > 100 && coverage.held > 100);
    assert_true(coverage.handles_carried > 0);
}

int main(void) {
    kvr_log_set_sink(log_to_buf, NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(each_ticket_ends_once_and_leaves_no_load, name_seed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
