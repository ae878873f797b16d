#include "cli/sim_arguments.h"

#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "core/base/cut.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "io/options/fields.h"

enum { DEFAULT_WORKERS = 8, DEFAULT_CACHE_TOKENS = 430000, MOST_AGENTS = 100000 };

static const double AGENT_DURATION_S = 7200;
static const double TRANSFER_S = 5e-3;

/* The rest of the arguments, in the units that they are typed in. */
typedef struct {
    kvr_words pools;
    kvr_words targets;
    kvr_words prefill_workers;
    uint64_t workers;
    uint64_t agents;
    double speedup;
    double duration_s;
    double warmup_s;
    double max_think_s;
    double step_ms;
    double weights_ms;
    double context_ns;
    double prefill_us;
    double attention_ns;
    double host_load_us;
    double request_ms;
    uint64_t step_tokens;
    uint64_t max_running;
    uint64_t cache_tokens;
    uint64_t host_tokens;
    double event_delay_ms;
    double poll_ms;
    double token_kib;
    double link_gb_per_s;
} typed;

static typed default_values(void) {
    const kvr_engine_speed *speed = &kvr_default_speed;
    return (typed){.workers = DEFAULT_WORKERS,
                   .speedup = 1,
                   .duration_s = NAN,
                   .warmup_s = NAN,
                   .max_think_s = 300,
                   .step_ms = speed->step_s * 1e3,
                   .weights_ms = speed->weights_s * 1e3,
                   .context_ns = speed->context_s * 1e9,
                   .prefill_us = speed->token_s * 1e6,
                   .attention_ns = speed->attention_s * 1e9,
                   .host_load_us = speed->host_load_s * 1e6,
                   .step_tokens = 8192,
                   .max_running = 1024,
                   .cache_tokens = DEFAULT_CACHE_TOKENS,
                   .token_kib = 128,
                   .link_gb_per_s = 5};
}

static bool parse_flags(kvr_sim_arguments *to, typed *raw, int argc, char **argv,
                        int *exit_status) {
    kvr_chat_options *chats = &to->chats;
    const kvr_flag flags[] = {
        {"policies", "DIR...", "Directories, library:NAME or default (default: all built in)",
         .words = &to->policies},
        {"trace", "FILE", "Mooncake's, AIPerf's, Bailian's or WEKA's form; - is standard input",
         .string = &to->trace},
        {"agents", "N", "Run N sessions at a time: generated coding agents, or the trace's",
         .integer = &raw->agents},
        {"workers", "N", "Engines in the fleet (8)", .integer = &raw->workers},
        {"pool", "SPEC...", "Unlike workers, such as count=4,slowdown=2,labels.zone=east",
         .words = &raw->pools},
        {"fit", "FILE", "Fit the engine to a trace from serve --trace-out", .string = &to->fit},
        {"target", "KEY=X...", "Find the smallest fleet that meets, say, ttft_p99_s=2",
         .words = &raw->targets},
        {"prefill-workers", "N...", "Make N of the workers prefill for the rest; each N is tried",
         .words = &raw->prefill_workers},
        {"speedup", "X", "Divide arrival times and think times by this (1)",
         .number = &raw->speedup},
        {"duration-s", "S", "Measure the requests that arrive before this (all; agents: 7200)",
         .number = &raw->duration_s},
        {"warmup-s", "S", "and not before this (0; agents: half the duration)",
         .number = &raw->warmup_s},
        {"max-think-s", "S", "Cut longer pauses between an answer and the next turn (300)",
         .number = &raw->max_think_s},
        {"seed", "N", "Of ties, policies' draws and generated workloads (1)", .integer = &to->seed},
        {"json", NULL, "Print JSON in place of the table", .on = &to->json},
        {"html", "FILE", "Also write a report that needs no other file", .string = &to->html},
        {"event-delay-ms", "MS", "From a cache's change to the router's knowing it (0)",
         .number = &raw->event_delay_ms},
        {"poll-ms", "MS", "Between polls of the engines' own load (0: always fresh)",
         .number = &raw->poll_ms},
        {"cache-tokens", "N", "Engine: its GPU cache (430000)", .integer = &raw->cache_tokens},
        {"host-tokens", "N", "Engine: its host-memory tier (0: none)",
         .integer = &raw->host_tokens},
        {"step-tokens", "N", "Engine: the most tokens in a step (8192)",
         .integer = &raw->step_tokens},
        {"max-running", "N", "Engine: the most requests in a step (1024)",
         .integer = &raw->max_running},
        {"slowdown", "X", "Engine: multiply all its times by this (1)", .number = &to->slowdown},
        {"step-ms", "MS", "Engine: what every step takes (1)", .number = &raw->step_ms},
        {"prefill-us", "US", "Engine: more, for each token in the step (21)",
         .number = &raw->prefill_us},
        {"weights-ms", "MS", "Engine: the least that those tokens take together (6)",
         .number = &raw->weights_ms},
        {"attention-ns", "NS", "Engine: more, for each token before one that it prefills (0.8)",
         .number = &raw->attention_ns},
        {"context-ns", "NS", "Engine: more, for each token of the contexts in decode (43)",
         .number = &raw->context_ns},
        {"host-load-us", "US", "Engine: the time to fetch a token from the host (4)",
         .number = &raw->host_load_us},
        {"request-ms", "MS", "Engine: a request's time before it is queued (0)",
         .number = &raw->request_ms},
        {"token-kib", "X", "Pairs: the size of a token's KV (128)", .number = &raw->token_kib},
        {"link-gb-per-s", "X", "Pairs: the gigabytes that a decoder pulls in a second (5)",
         .number = &raw->link_gb_per_s},
        {"chats", "N", "Chats: how many (1500)", .integer = &chats->chats},
        {"systems", "N", "Chats: different system prompts (8)", .integer = &chats->systems},
        {"system-tokens", "N", "Chats: a system prompt's length (2000)",
         .integer = &chats->system_tokens},
        {"turns", "X", "Chats: mean turns (5)", .number = &chats->turns},
        {"message-tokens", "X", "Chats: a message's mean length (1000)",
         .number = &chats->message_tokens},
        {"output-tokens", "X", "Chats: an answer's mean length (250)",
         .number = &chats->output_tokens},
        {"start-gap-s", "S", "Chats: the mean time between new ones (0.2)",
         .number = &chats->start_gap_s},
        {"turn-gap-s", "S", "Chats: the mean time from an answer to the next turn (30)",
         .number = &chats->turn_gap_s},
    };
    kvr_usage usage = {
        .synopsis = "sim [--trace FILE] [--agents N] [--policies DIR...] [options]",
        .about =
            "Replays a trace, or generated chats or agents, through the real index, queue and\n"
            "policies, against model engines in virtual time. Runs are repeatable.",
        .flags = flags,
        .flag_count = KVR_COUNT(flags)};
    return kvr_flags_parse(&usage, argc, argv, exit_status);
}

/* Whether a flag that starts with `prefix` was typed, even with its default value. */
static bool was_typed(char **argv, const char *prefix) {
    while (*argv && !kvr_text_starts(kvr_text_of(*argv), prefix)) {
        argv++;
    }
    return *argv != NULL;
}

/* The bounds keep every time finite, and every count within its type. */
static kvr_status check_range(const char *name, double value, double least, double most,
                              kvr_error *error) {
    if (value < least || value > most) {
        return kvr_fail(error, KVR_EINVAL, "%s must be from %.10g to %.10g", name, least, most);
    }
    return KVR_OK;
}

static kvr_status check_ranges(const kvr_sim_arguments *given, const typed *raw, kvr_error *error) {
    const kvr_chat_options *chats = &given->chats;
    const struct {
        const char *name;
        double value, least, most;
    } ranges[] = {
        {"--workers", (double)raw->workers, 1, KVR_MAX_WORKERS},
        {"--agents", (double)raw->agents, 0, MOST_AGENTS},
        {"--speedup", raw->speedup, 1e-3, 1e6},
        {"--duration-s", raw->duration_s, 1e-3, 1e7},
        {"--slowdown", given->slowdown, 1e-3, 1e6},
        {"--event-delay-ms", raw->event_delay_ms, 0, 1e9},
        {"--cache-tokens", (double)raw->cache_tokens, 1, INT32_MAX},
        {"--host-tokens", (double)raw->host_tokens, 0, INT32_MAX},
        {"--step-ms", raw->step_ms, 1e-3, 1e6},
        {"--weights-ms", raw->weights_ms, 0, 1e6},
        {"--request-ms", raw->request_ms, 0, 1e6},
        {"--step-tokens", (double)raw->step_tokens, 1, KVR_MAX_PROMPT_TOKENS},
        {"--max-running", (double)raw->max_running, 1, KVR_MAX_RESERVATIONS},
        {"--context-ns", raw->context_ns, 0, 1e9},
        {"--prefill-us", raw->prefill_us, 0, 1e9},
        {"--attention-ns", raw->attention_ns, 0, 1e9},
        {"--host-load-us", raw->host_load_us, 0, 1e9},
        {"--token-kib", raw->token_kib, 0, 1e6},
        {"--link-gb-per-s", raw->link_gb_per_s, 1e-3, 1e6},
        {"--chats", (double)chats->chats, 1, KVR_MAX_TRACE_REQUESTS},
        {"--systems", (double)chats->systems, 1, KVR_MAX_TRACE_REQUESTS},
        {"--turns", chats->turns, 1, 1e6},
        {"--start-gap-s", chats->start_gap_s, 0, 1e6},
        {"--turn-gap-s", chats->turn_gap_s, 0, 1e6},
    };
    kvr_status status = KVR_OK;
    for (size_t i = 0; i < KVR_COUNT(ranges) && status == KVR_OK; i++) {
        status =
            check_range(ranges[i].name, ranges[i].value, ranges[i].least, ranges[i].most, error);
    }
    return status;
}

static bool are_one_file(const char *path, const char *other) {
    struct stat a;
    struct stat b;
    return path && other && stat(path, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

static const char *find_conflict(const kvr_sim_arguments *given, const typed *raw) {
    const kvr_sim_options *options = &given->study.options;
    if ((given->trace || (given->fit && raw->agents == 0)) &&
        !kvr_chats_are_default(&given->chats)) {
        return "the options for generated chats do not apply to --trace or --fit";
    }
    if (are_one_file(given->html, given->trace) || are_one_file(given->html, given->fit)) {
        return "--html would overwrite the trace";
    }
    if ((raw->pools.count > 0) + (raw->targets.count > 0) + (raw->prefill_workers.count > 0) > 1) {
        return "give only one of --pool, --target and --prefill-workers; each shapes the fleet";
    }
    if (raw->pools.count > 0 && given->has_workers) {
        return "--workers does not apply to --pool; give each pool a count";
    }
    return options->warmup_s >= options->duration_s ? "--warmup-s must be less than the duration"
                                                    : NULL;
}

static kvr_status read_number(const char *name, kvr_text text, double least, double most,
                              double *number, kvr_error *error) {
    kvr_error cause;
    if (kvr_value_to_number((kvr_value){KVR_VALUE_WORD, text}, number, &cause) != KVR_OK) {
        return kvr_fail(error, KVR_EINVAL, "%s: %s", name, cause.message);
    }
    return check_range(name, *number, least, most, error);
}

static kvr_status read_count(const char *name, kvr_text text, uint32_t least, uint32_t most,
                             uint32_t *count, kvr_error *error) {
    uint64_t number = 0;
    if (!kvr_text_to_u64(text, &number) || number < least || number > most) {
        return kvr_fail(error, KVR_EINVAL, "%s must be a whole number from %u to %u, not '%.*s'",
                        name, least, most, KVR_TEXT_ARG(text));
    }
    *count = (uint32_t)number;
    return KVR_OK;
}

static kvr_status set_pool_field(kvr_sim_group *pool, kvr_text name, kvr_text value,
                                 kvr_error *error) {
    if (kvr_text_is(name, "count")) {
        return read_count("--pool: count", value, 1, KVR_MAX_WORKERS, &pool->count, error);
    }
    if (kvr_text_is(name, "cache_tokens")) {
        return read_count("--pool: cache_tokens", value, 1, INT32_MAX, &pool->cache_tokens, error);
    }
    if (kvr_text_is(name, "slowdown")) {
        return read_number("--pool: slowdown", value, 1e-3, 1e6, &pool->slowdown, error);
    }
    if (kvr_text_is(name, "role")) {
        pool->role = kvr_text_is(value, "prefill")  ? KVR_ROLE_PREFILL
                     : kvr_text_is(value, "decode") ? KVR_ROLE_DECODE
                                                    : KVR_ROLE_BOTH;
        bool known = pool->role != KVR_ROLE_BOTH || kvr_text_is(value, "both");
        return known ? KVR_OK
                     : kvr_fail(error, KVR_EINVAL, "--pool: role must be prefill, decode or both");
    }
    if (kvr_text_is(name, "model")) {
        pool->model = value;
    } else if (!kvr_text_starts(name, "labels.")) {
        return kvr_fail(error, KVR_EINVAL,
                        "--pool has no field '%.*s'; it has count, slowdown, cache_tokens, role, "
                        "model and labels.NAME",
                        KVR_TEXT_ARG(name));
    } else if (pool->label_count == KVR_MAX_LABELS) {
        return kvr_fail(error, KVR_ELIMIT, "--pool has more than %d labels", KVR_MAX_LABELS);
    } else {
        kvr_text_cut(&name, '.');
        pool->labels[pool->label_count++] = (kvr_pair){name, value};
    }
    return KVR_OK;
}

static kvr_status add_pool(kvr_sim_arguments *to, kvr_text spec, kvr_error *error) {
    kvr_sim_group pool = {.count = 1, .slowdown = 1};
    kvr_status status = KVR_OK;
    while (spec.size > 0 && status == KVR_OK) {
        kvr_text value = kvr_text_cut(&spec, ',');
        kvr_text name = kvr_text_cut(&value, '=');
        status = set_pool_field(&pool, name, value, error);
    }
    to->study.workers = (to->groups.count > 0 ? to->study.workers : 0) + pool.count;
    if (status == KVR_OK && !KVR_PUSH(to->groups, pool)) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    return status == KVR_OK
               ? check_range("the pools' count", to->study.workers, 1, KVR_MAX_WORKERS, error)
               : status;
}

static kvr_status add_target(kvr_sim_arguments *to, kvr_text spec, kvr_error *error) {
    kvr_text key = kvr_text_cut(&spec, '=');
    kvr_sim_target target = {.figure = kvr_figure_find(key)};
    if (!target.figure || target.figure->better == 0) {
        return kvr_fail(
            error, KVR_EINVAL,
            "--target cannot aim at '%.*s'; give a figure of --json and its limit, such "
            "as ttft_p99_s=2 or latency_mean_s=10",
            KVR_TEXT_ARG(key));
    }
    kvr_status status = read_number("--target", spec, 1e-6, 1e9, &target.limit, error);
    return status != KVR_OK || KVR_PUSH(to->study.targets, target)
               ? status
               : kvr_fail(error, KVR_ENOMEM, "out of memory");
}

static kvr_status add_prefill_count(kvr_sim_arguments *to, kvr_text text, kvr_error *error) {
    uint32_t count = 0;
    kvr_status status =
        read_count("--prefill-workers", text, 0, to->study.workers - 1, &count, error);
    return status != KVR_OK || KVR_PUSH(to->study.prefill_workers, count)
               ? status
               : kvr_fail(error, KVR_ENOMEM, "out of memory");
}

static kvr_status add_each(kvr_sim_arguments *to, kvr_words words,
                           kvr_status (*add)(kvr_sim_arguments *, kvr_text, kvr_error *),
                           kvr_error *error) {
    kvr_status status = KVR_OK;
    for (size_t i = 0; i < words.count && status == KVR_OK; i++) {
        status = add(to, kvr_text_of(words.items[i]), error);
    }
    return status;
}

static kvr_sim_options options_of(const typed *raw) {
    double usual_s = raw->agents > 0 ? AGENT_DURATION_S : INFINITY;
    double duration_s = isnan(raw->duration_s) ? usual_s : raw->duration_s;
    double usual_warmup_s = raw->agents > 0 ? duration_s / 2 : 0;
    return (kvr_sim_options){.engine = {.speed = {.step_s = raw->step_ms / 1e3,
                                                  .weights_s = raw->weights_ms / 1e3,
                                                  .token_s = raw->prefill_us / 1e6,
                                                  .attention_s = raw->attention_ns / 1e9,
                                                  .context_s = raw->context_ns / 1e9,
                                                  .host_load_s = raw->host_load_us / 1e6,
                                                  .request_s = raw->request_ms / 1e3},
                                        .cache_tokens = (uint32_t)raw->cache_tokens,
                                        .host_tokens = (uint32_t)raw->host_tokens,
                                        .step_tokens = (uint32_t)raw->step_tokens,
                                        .max_running = (uint32_t)raw->max_running},
                             .speedup = raw->speedup,
                             .max_think_s = raw->max_think_s,
                             .agents = (uint32_t)raw->agents,
                             .warmup_s = isnan(raw->warmup_s) ? usual_warmup_s : raw->warmup_s,
                             .duration_s = duration_s,
                             .event_delay_s = raw->event_delay_ms / 1e3,
                             .poll_s = raw->poll_ms / 1e3,
                             .transfer_s = TRANSFER_S,
                             .transfer_token_s =
                                 raw->token_kib * 1024 / (raw->link_gb_per_s * 1e9)};
}

static kvr_status settle(kvr_sim_arguments *to, const typed *raw, kvr_error *error) {
    kvr_status status = check_ranges(to, raw, error);
    if (status != KVR_OK) {
        return status;
    }
    to->study.options = options_of(raw);
    to->study.workers = (uint32_t)raw->workers;
    const char *conflict = find_conflict(to, raw);
    if (conflict) {
        return kvr_fail(error, KVR_EINVAL, "%s", conflict);
    }
    status = add_each(to, raw->pools, add_pool, error);
    status = status == KVR_OK ? add_each(to, raw->targets, add_target, error) : status;
    status =
        status == KVR_OK ? add_each(to, raw->prefill_workers, add_prefill_count, error) : status;
    to->study.options.groups = to->groups.items;
    to->study.options.group_count = to->groups.count;
    to->has_workers |= raw->pools.count + raw->prefill_workers.count > 0;
    return status;
}

bool kvr_sim_arguments_parse(kvr_sim_arguments *to, int argc, char **argv, int *exit_status) {
    typed raw = default_values();
    *to = (kvr_sim_arguments){.seed = 1,
                              .slowdown = 1,
                              .chats = kvr_default_chats,
                              .has_workers = was_typed(argv, "--workers"),
                              .has_cache_tokens = was_typed(argv, "--cache-tokens")};
    bool valid = parse_flags(to, &raw, argc, argv, exit_status);
    to->has_chats = was_typed(argv, "--chats") || !kvr_chats_are_default(&to->chats);
    kvr_error error;
    if (valid && settle(to, &raw, &error) != KVR_OK) {
        *exit_status = kvr_usage_error("sim", "%s", error.message);
        valid = false;
    }
    free(raw.pools.items);
    free(raw.targets.items);
    free(raw.prefill_workers.items);
    return valid;
}

void kvr_sim_arguments_free(kvr_sim_arguments *arguments) {
    free(arguments->policies.items);
    free(arguments->groups.items);
    kvr_study_free(&arguments->study);
}
