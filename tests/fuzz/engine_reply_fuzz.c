/* What an engine says about itself: its models, event sources, tokens, load and metrics text. */
#include <math.h>

#include "fleet/engines/facts.h"
#include "fleet/probe/load.h"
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
    free(load.ranks.items);
}

/* An engine can send kvroute to no other host than its own. */
static bool stays_home(const char *endpoint) {
    return !endpoint || strncmp(endpoint, "tcp://engine:", 13) == 0 ||
           strncmp(endpoint, "ipc://", 6) == 0;
}

static void check_facts(kvr_facts *facts, kvr_status status) {
    for (size_t i = 0; status == KVR_OK && i < facts->models.count; i++) {
        REQUIRE(facts->models.items[i].name && facts->models.items[i].json);
    }
    for (size_t i = 0; status == KVR_OK && i < facts->ranks.count; i++) {
        const kvr_engine_rank *rank = &facts->ranks.items[i];
        REQUIRE(stays_home(rank->endpoint) && stays_home(rank->replay_endpoint));
    }
    REQUIRE(kvr_facts_equal(facts, facts));
    kvr_facts_free(facts);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text input = {(const char *)data, size};
    check_load(input, kvr_engine_load_read);
    check_load(input, kvr_engine_load_read_json);

    kvr_facts facts = {0};
    kvr_error error;
    check_facts(&facts, kvr_facts_read_models(&facts, input, &error));
    check_facts(&facts, kvr_facts_read_sources(&facts, input, "engine", &error));
    check_facts(&facts, kvr_facts_read_server_info(&facts, input, "engine", &error));

    kvr_tokens tokens = {0};
    REQUIRE(!kvr_tokens_read(&tokens, input) || tokens.count > 0);
    free(tokens.items);
    return 0;
}
