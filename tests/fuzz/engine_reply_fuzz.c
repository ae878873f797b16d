/* What an engine says about itself: its models, event sources, tokens, load and metrics text. */
#include <math.h>

#include "core/base/text.h"
#include "fleet/engines/traits.h"
#include "fleet/probe/tokens.h"
#include "support/fuzzing.h"

static bool is_figure(double value, double most) {
    return isnan(value) || (value >= 0 && value <= most && isfinite(value));
}

static void check_load(kvr_text input, void (*read)(kvr_engine_load *load, kvr_text reply)) {
    kvr_engine_load load = {0};
    read(&load, input);
    REQUIRE(load.ranks.count <= KVR_MAX_ENGINE_RANKS);
    for (size_t i = 0; i < load.ranks.count; i++) {
        const kvr_rank_load *rank = &load.ranks.items[i];
        REQUIRE(is_figure(rank->running, INFINITY) && is_figure(rank->waiting, INFINITY));
        REQUIRE(is_figure(rank->kv_usage, 1) && is_figure(rank->capacity_tokens, 0x1p53));
    }
    kvr_engine_load_free(&load);
}

/* An engine on another machine cannot have kvroute dial its own loopback address, or a wildcard. */
static bool is_dialable(const char *endpoint) {
    kvr_address address;
    return !endpoint || strncmp(endpoint, "ipc://", 6) == 0 ||
           (strncmp(endpoint, "tcp://", 6) == 0 &&
            kvr_address_parse(kvr_text_of(endpoint + 6), &address, NULL) == KVR_OK &&
            !kvr_address_is_loopback(&address) && strcmp(address.host, "*") != 0);
}

static void check_selected(void *context, size_t selector, const uint64_t *dp_rank, double value) {
    (void)dp_rank;
    REQUIRE(selector < ((const kvr_metric_selectors *)context)->count && isfinite(value));
}

static void check_facts(kvr_facts *facts, kvr_status status) {
    for (size_t i = 0; status == KVR_OK && i < facts->models.count; i++) {
        REQUIRE(facts->models.items[i].name && facts->models.items[i].json);
    }
    for (size_t i = 0; status == KVR_OK && i < facts->ranks.count; i++) {
        const kvr_engine_rank *rank = &facts->ranks.items[i];
        REQUIRE(is_dialable(rank->endpoint) && is_dialable(rank->replay_endpoint));
    }
    REQUIRE(kvr_facts_equal(facts, facts));
    kvr_facts_free(facts);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text input = {(const char *)data, size};
    check_load(input, kvr_engine_load_read);
    check_load(input, kvr_sglang_traits.read_loads);
    char *names[] = {"vllm:num_requests_running", "a{b=\"c\"}"};
    kvr_metric_selectors selectors = {names, KVR_COUNT(names), 0};
    kvr_metrics_select(input, &selectors, check_selected, &selectors);

    kvr_facts facts = {0};
    kvr_error error;
    check_facts(&facts, kvr_facts_read_models(&facts, input, "engine", &error));
    for (size_t kind = 0; kvr_traits_at(kind); kind++) {
        const kvr_facts_route *routes = kvr_traits_at(kind)->facts_routes;
        for (size_t i = 0; i < KVR_MAX_FACTS_ROUTES && routes[i].path; i++) {
            check_facts(&facts, routes[i].read(&facts, input, "engine", &error));
        }
    }

    kvr_tokens tokens = {0};
    REQUIRE(!kvr_tokens_read(&tokens, input) || tokens.count > 0);
    free(tokens.items);
    return 0;
}
