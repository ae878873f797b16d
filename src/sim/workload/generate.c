#include "sim/workload/generate.h"

#include <math.h>

#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/status.h"

enum { CHAT_BLOCK_SIZE = 64, AGENT_BLOCK_SIZE = 256 };

const kvr_chat_options kvr_default_chats = {.chats = 1500,
                                            .systems = 8,
                                            .system_tokens = 2000,
                                            .turns = 5,
                                            .message_tokens = 1000,
                                            .output_tokens = 250,
                                            .start_gap_s = 0.2,
                                            .turn_gap_s = 30};

bool kvr_chats_are_default(const kvr_chat_options *options) {
    const kvr_chat_options *usual = &kvr_default_chats;
    return options->chats == usual->chats && options->systems == usual->systems &&
           options->system_tokens == usual->system_tokens && options->turns == usual->turns &&
           options->message_tokens == usual->message_tokens &&
           options->output_tokens == usual->output_tokens &&
           options->start_gap_s == usual->start_gap_s && options->turn_gap_s == usual->turn_gap_s;
}

/* A log-normal distribution, cut off at `most`. */
typedef struct {
    double median;
    double sigma;
    double most;
} lognormal;

/* After Inferact's 610 Codex traces on SWE-bench Pro. The caps, the system prompts and the sigmas
 * of the lengths are assumed. The lengths' means are 520, 800 and 1,720 tokens. */
enum { AGENT_SYSTEMS = 2, AGENT_SYSTEM_TOKENS = 11520, AGENT_CONTEXT_TOKENS = 100000 };
static const lognormal AGENT_TURNS = {30, 0.5, 1000};
static const lognormal AGENT_GAP_S = {5.2, 1.18, 300};
static const lognormal AGENT_OUTPUT = {315.4, 1, 8000};
static const lognormal AGENT_FIRST_INPUT = {389.4, 1.2, 20000};
static const lognormal AGENT_INPUT = {837.2, 1.2, 20000};

static double exponential(uint64_t *random, double mean) {
    return -mean * log(1 - kvr_random_unit(random));
}

static double draw(uint64_t *random, lognormal from) {
    double radius = sqrt(exponential(random, 2));
    double normal = radius * cos(2 * M_PI * kvr_random_unit(random));
    return fmin(from.most, from.median * exp(from.sigma * normal));
}

static double whole(double count) {
    return fmax(1, round(count));
}

/* Returns the branch of the first of `count` system prompts, or 0 if memory ran out. */
static uint32_t add_systems(kvr_trace *trace, uint64_t count) {
    uint32_t first = (uint32_t)trace->branches.count + 1;
    while (count-- > 0) {
        first = kvr_trace_add_branch(trace, 0, 0) ? first : 0;
    }
    return first;
}

/* A session's first turn, before its message: the system prompt alone. */
static kvr_trace_request open_session(kvr_trace *trace, uint32_t system, uint32_t system_tokens) {
    return (kvr_trace_request){
        .prompt_tokens = system_tokens,
        .branch = kvr_trace_add_branch(trace, system, system_tokens / trace->block_size),
        .session = ++trace->session_count,
        .output_returns = true};
}

/* Adds `turn` with a new message, and makes it the next turn. */
static kvr_status add_turn(kvr_trace *trace, kvr_trace_request *turn, double message, double output,
                           kvr_error *error) {
    if (turn->prompt_tokens + message + output > KVR_MAX_PROMPT_TOKENS) {
        return kvr_fail(error, KVR_ELIMIT, "a chat grew past the limit of %d tokens",
                        KVR_MAX_PROMPT_TOKENS);
    }
    turn->prompt_tokens += (uint32_t)message;
    turn->output_tokens = (uint32_t)output;
    kvr_status status = kvr_trace_add(trace, turn, error);
    turn->prompt_tokens += turn->output_tokens;
    turn->follows = (uint32_t)trace->requests.count;
    return status;
}

kvr_status kvr_generate_agents(kvr_trace *trace, uint64_t sessions, uint64_t seed,
                               kvr_error *error) {
    trace->block_size = AGENT_BLOCK_SIZE;
    uint64_t random = kvr_mix(~seed);
    uint32_t systems = add_systems(trace, AGENT_SYSTEMS);
    kvr_status status = systems ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory");
    while (status == KVR_OK && sessions-- > 0) {
        uint32_t system = systems + (uint32_t)(kvr_random(&random) % AGENT_SYSTEMS);
        kvr_trace_request turn = open_session(trace, system, AGENT_SYSTEM_TOKENS);
        turn.for_agents = true;
        for (int left = (int)whole(draw(&random, AGENT_TURNS)); status == KVR_OK && left > 0;
             left--) {
            double message = whole(draw(&random, turn.follows ? AGENT_INPUT : AGENT_FIRST_INPUT));
            double output = whole(draw(&random, AGENT_OUTPUT));
            if (turn.prompt_tokens + message + output > AGENT_CONTEXT_TOKENS) {
                break;
            }
            status = add_turn(trace, &turn, message, output, error);
            turn.think_s = draw(&random, AGENT_GAP_S);
        }
    }
    return status;
}

kvr_status kvr_generate_chats(kvr_trace *trace, const kvr_chat_options *options, uint64_t seed,
                              kvr_error *error) {
    trace->block_size = trace->block_size ? trace->block_size : CHAT_BLOCK_SIZE;
    uint64_t random = seed;
    uint32_t systems = add_systems(trace, options->systems);
    uint32_t system_tokens = (uint32_t)KVR_MIN(options->system_tokens, KVR_MAX_PROMPT_TOKENS);
    kvr_status status = systems ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory");
    double time_s = 0;
    for (uint64_t chat = 0; status == KVR_OK && chat < options->chats; chat++) {
        uint32_t system = systems + (uint32_t)(kvr_random(&random) % options->systems);
        kvr_trace_request turn = open_session(trace, system, system_tokens);
        turn.time_s = time_s;
        do {
            double message = whole(exponential(&random, options->message_tokens));
            double output = whole(exponential(&random, options->output_tokens));
            status = add_turn(trace, &turn, message, output, error);
            turn.think_s = exponential(&random, options->turn_gap_s);
        } while (status == KVR_OK && kvr_random_unit(&random) * options->turns >= 1);
        time_s += exponential(&random, options->start_gap_s);
    }
    return status;
}
