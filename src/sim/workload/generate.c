#include "sim/workload/generate.h"

#include <math.h>

#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/status.h"

enum { BLOCK_SIZE = 64 };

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

typedef struct {
    kvr_trace *trace;
    const kvr_chat_options *options;
    uint64_t random;
} generator;

static double draw(generator *from, double mean) {
    return -mean * log(1 - kvr_random_unit(&from->random));
}

static double draw_tokens(generator *from, double mean) {
    return fmax(1, round(draw(from, mean)));
}

/* A block is known by its id and all that comes before it, so one id for each system prompt and one
 * for each chat are enough. */
static kvr_status add_turn(generator *from, kvr_trace_request turn, uint32_t system,
                           kvr_error *error) {
    kvr_trace *trace = from->trace;
    uint32_t blocks = turn.prompt_tokens / BLOCK_SIZE;
    if (trace->requests.count == KVR_MAX_TRACE_REQUESTS ||
        trace->blocks.count + blocks > KVR_MAX_TRACE_BLOCKS) {
        return kvr_fail(error, KVR_ELIMIT, "the chats pass the limit of %d requests or %d blocks",
                        KVR_MAX_TRACE_REQUESTS, KVR_MAX_TRACE_BLOCKS);
    }
    turn.first_block = (uint32_t)trace->blocks.count;
    if (!KVR_PUSH(trace->requests, turn) ||
        !KVR_RESERVE(trace->blocks, trace->blocks.count + blocks)) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    for (uint32_t i = 0; i < blocks; i++) {
        bool shared = i < from->options->system_tokens / BLOCK_SIZE;
        trace->blocks.items[trace->blocks.count++] = shared ? system : turn.session;
    }
    return KVR_OK;
}

static kvr_status add_chat(generator *from, uint32_t session, double time_s, kvr_error *error) {
    const kvr_chat_options *options = from->options;
    uint32_t system = (uint32_t)(kvr_random(&from->random) % options->systems);
    double history = (double)options->system_tokens;
    kvr_status status = KVR_OK;
    do {
        double prompt = history + draw_tokens(from, options->message_tokens);
        double output = draw_tokens(from, options->output_tokens);
        history = prompt + output;
        if (history > KVR_MAX_PROMPT_TOKENS) {
            return kvr_fail(error, KVR_ELIMIT, "a chat grew past the limit of %d tokens",
                            KVR_MAX_PROMPT_TOKENS);
        }
        kvr_trace_request turn = {.time_s = time_s,
                                  .prompt_tokens = (uint32_t)prompt,
                                  .output_tokens = (uint32_t)output,
                                  .session = session};
        status = add_turn(from, turn, system, error);
        time_s += draw(from, options->turn_gap_s);
    } while (status == KVR_OK && kvr_random_unit(&from->random) * options->turns >= 1);
    return status;
}

kvr_status kvr_chats_generate(kvr_trace *trace, const kvr_chat_options *options, uint64_t seed,
                              kvr_error *error) {
    generator from = {trace, options, seed};
    trace->block_size = BLOCK_SIZE;
    double time_s = 0;
    for (uint32_t chat = 1; chat <= options->chats; chat++) {
        kvr_status status = add_chat(&from, chat, time_s, error);
        if (status != KVR_OK) {
            return status;
        }
        time_s += draw(&from, options->start_gap_s);
    }
    kvr_trace_sort(trace);
    return KVR_OK;
}
