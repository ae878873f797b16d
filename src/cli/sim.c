/* kvroute sim: compares policies on a trace, in virtual time. */
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "core/base/assets.h"
#include "core/base/bounds.h"
#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/policy/watchdog.h"
#include "sim/replay/replay.h"
#include "sim/workload/generate.h"

static const char DEFAULT_POLICY[] = "default";

/* The arguments, in the units that they are typed in. */
typedef struct {
    char **words; /* all of them, and then NULL */
    const char *trace;
    const char *html;
    bool json;
    kvr_words policies;
    uint64_t workers;
    uint64_t seed;
    double speedup;
    double slowdown;
    double step_ms;
    double context_ns;
    double prefill_us;
    double attention_ns;
    double host_load_us;
    uint64_t step_tokens;
    uint64_t cache_tokens;
    uint64_t host_tokens;
    double event_delay_ms;
    double poll_ms;
    kvr_chat_options chats;
} arguments;

typedef struct {
    const arguments *given;
    kvr_trace trace;
    KVR_ARRAY(char *) names;
    KVR_ARRAY(kvr_result) results;
    kvr_buf setting;
} comparison;

static arguments default_arguments(void) {
    const kvr_engine_speed *speed = &kvr_default_speed;
    return (arguments){.workers = 8,
                       .seed = 1,
                       .speedup = 1,
                       .slowdown = 1,
                       .step_ms = speed->step_s * 1e3,
                       .context_ns = speed->context_s * 1e9,
                       .prefill_us = speed->prefill_s * 1e6,
                       .attention_ns = speed->attention_s * 1e9,
                       .host_load_us = speed->host_load_s * 1e6,
                       .step_tokens = speed->step_tokens,
                       .cache_tokens = 430000,
                       .chats = kvr_default_chats};
}

static bool parse(arguments *to, int argc, char **argv, int *exit_status) {
    kvr_chat_options *chats = &to->chats;
    const kvr_flag flags[] = {
        {"policies", "DIR...", "Directories, library:NAME or default (default: all built in)",
         .words = &to->policies},
        {"trace", "FILE", "Mooncake JSON lines, or - for standard input (default: chats)",
         .string = &to->trace},
        {"workers", "N", "Engines in the fleet (8)", .integer = &to->workers},
        {"speedup", "X", "Divide the arrival times by this (1)", .number = &to->speedup},
        {"seed", "N", "Of ties, policies' draws and the chats (1)", .integer = &to->seed},
        {"json", NULL, "Print JSON in place of the table", .on = &to->json},
        {"html", "FILE", "Also write a report that needs no other file", .string = &to->html},
        {"event-delay-ms", "MS", "From a cache's change to the router's knowing it (0)",
         .number = &to->event_delay_ms},
        {"poll-ms", "MS", "Between polls of the engines' own load (0: always fresh)",
         .number = &to->poll_ms},
        {"cache-tokens", "N", "Engine: its GPU cache (430000)", .integer = &to->cache_tokens},
        {"host-tokens", "N", "Engine: its host-memory tier (0: none)", .integer = &to->host_tokens},
        {"slowdown", "X", "Engine: multiply all its times by this (1)", .number = &to->slowdown},
        {"step-ms", "MS", "Engine: the least time for a step (8)", .number = &to->step_ms},
        {"step-tokens", "N", "Engine: the most that a step prefills (8192)",
         .integer = &to->step_tokens},
        {"context-ns", "NS", "Engine: a step's time per prompt token in decode (40)",
         .number = &to->context_ns},
        {"prefill-us", "US", "Engine: the time to prefill a token (32)", .number = &to->prefill_us},
        {"attention-ns", "NS", "Engine: more, for each token before it (1)",
         .number = &to->attention_ns},
        {"host-load-us", "US", "Engine: the time to fetch a token from the host (4)",
         .number = &to->host_load_us},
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
        {"turn-gap-s", "S", "Chats: the mean time between turns (30)",
         .number = &chats->turn_gap_s},
    };
    kvr_usage usage = {
        .synopsis = "sim [--trace FILE] [--policies DIR...] [options]",
        .about = "Replays a trace, or generated chats, through the real event path, index and\n"
                 "policies, against model engines in virtual time. Runs are repeatable.",
        .flags = flags,
        .flag_count = KVR_COUNT(flags)};
    return kvr_flags_parse(&usage, argc, argv, exit_status);
}

static bool are_one_file(const char *path, const char *other) {
    struct stat a;
    struct stat b;
    return path && other && stat(path, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

/* The bounds keep every time finite, and every count within its type. */
static int check_arguments(const arguments *given) {
    const kvr_chat_options *chats = &given->chats;
    const struct {
        const char *name;
        double value, least, most;
    } ranges[] = {
        {"workers", (double)given->workers, 1, KVR_MAX_WORKERS},
        {"speedup", given->speedup, 1e-3, 1e6},
        {"slowdown", given->slowdown, 1e-3, 1e6},
        {"event-delay-ms", given->event_delay_ms, 0, 1e9},
        {"cache-tokens", (double)given->cache_tokens, 1, INT32_MAX},
        {"host-tokens", (double)given->host_tokens, 0, INT32_MAX},
        {"step-ms", given->step_ms, 1e-3, 1e6},
        {"step-tokens", (double)given->step_tokens, 1, KVR_MAX_PROMPT_TOKENS},
        {"context-ns", given->context_ns, 0, 1e9},
        {"prefill-us", given->prefill_us, 0, 1e9},
        {"attention-ns", given->attention_ns, 0, 1e9},
        {"host-load-us", given->host_load_us, 0, 1e9},
        {"chats", (double)chats->chats, 1, KVR_MAX_TRACE_REQUESTS},
        {"systems", (double)chats->systems, 1, KVR_MAX_TRACE_REQUESTS},
        {"turns", chats->turns, 1, 1e6},
        {"start-gap-s", chats->start_gap_s, 0, 1e6},
        {"turn-gap-s", chats->turn_gap_s, 0, 1e6},
    };
    for (size_t i = 0; i < KVR_COUNT(ranges); i++) {
        if (ranges[i].value < ranges[i].least || ranges[i].value > ranges[i].most) {
            return kvr_usage_error("sim", "--%s must be from %.10g to %.10g", ranges[i].name,
                                   ranges[i].least, ranges[i].most);
        }
    }
    if (given->trace && !kvr_chats_are_default(chats)) {
        return kvr_usage_error("sim", "the options for generated chats do not apply to --trace");
    }
    if (are_one_file(given->html, given->trace)) {
        return kvr_usage_error("sim", "--html would overwrite the trace");
    }
    return 0;
}

static const char *workload_name(const arguments *given) {
    if (!given->trace) {
        return "Generated chats";
    }
    return strcmp(given->trace, "-") == 0 ? "standard input" : given->trace;
}

static kvr_status load_trace(comparison *run, kvr_error *error) {
    const char *path = run->given->trace;
    if (!path) {
        return kvr_chats_generate(&run->trace, &run->given->chats, run->given->seed, error);
    }
    if (strcmp(path, "-") == 0) {
        return kvr_trace_read(&run->trace, stdin, workload_name(run->given), error);
    }
    FILE *file = fopen(path, "rbe");
    if (!file) {
        return kvr_fail(error, KVR_EIO, "%s: %s", path, strerror(errno));
    }
    kvr_status status = kvr_trace_read(&run->trace, file, path, error);
    fclose(file);
    return status;
}

static bool add_name(comparison *run, const char *prefix, kvr_text name) {
    char *joined = NULL;
    return KVR_RESERVE(run->names, run->names.count + 1) &&
           asprintf(&joined, "%s%.*s", prefix, KVR_TEXT_ARG(name)) >= 0 &&
           KVR_PUSH(run->names, joined);
}

static bool add_built_in_names(comparison *run) {
    static const char library[] = "policies/library/";
    bool added = add_name(run, "", kvr_text_of(DEFAULT_POLICY));
    for (size_t i = 0; added && i < kvr_asset_count; i++) {
        if (kvr_text_starts(kvr_text_of(kvr_assets[i].path), library)) {
            const char *name = kvr_assets[i].path + strlen(library);
            size_t size = strcspn(name, "/");
            added = strcmp(name + size, "/score.lua") != 0 ||
                    add_name(run, "library:", (kvr_text){name, size});
        }
    }
    return added;
}

static kvr_status list_policies(comparison *run, kvr_error *error) {
    const kvr_words *words = &run->given->policies;
    bool added = words->count > 0 || add_built_in_names(run);
    for (size_t i = 0; added && i < words->count; i++) {
        added = add_name(run, "", kvr_text_of(words->items[i]));
    }
    added = added && KVR_RESERVE(run->results, run->names.count);
    return added ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory");
}

/* A directory that happens to be called "default" comes before the built-in policy. */
static kvr_policy *load_policy(const comparison *run, const char *name, kvr_error *error) {
    bool built_in = strcmp(name, DEFAULT_POLICY) == 0 &&
                    (run->given->policies.count == 0 || access(name, F_OK) != 0);
    kvr_policy_options options = {.seed = run->given->seed};
    return kvr_policy_load(built_in ? NULL : name, &options, error);
}

/* So that a mistake in the last policy does not wait for the runs of all the others. */
static kvr_status try_policies(const comparison *run, kvr_error *error) {
    for (size_t i = 0; i < run->names.count; i++) {
        kvr_policy *policy = load_policy(run, run->names.items[i], error);
        if (!policy) {
            return KVR_EINVAL;
        }
        kvr_policy_free(policy);
    }
    return KVR_OK;
}

/* So that a wrong path does not wait for the runs either. An earlier report stays as it is. */
static kvr_status try_report(const char *path, kvr_error *error) {
    FILE *file = path ? fopen(path, "ae") : NULL;
    if (path && (!file || fclose(file) != 0)) {
        return kvr_fail(error, KVR_EIO, "cannot write %s: %s", path, strerror(errno));
    }
    return KVR_OK;
}

/* The cursor is left at the line's start, so that a log line overwrites this one. */
static void show_progress(void *context, double done) {
    const comparison *run = context;
    fprintf(stderr, "policy %zu of %zu: %2.0f%%\033[K\r", run->results.count, run->names.count,
            100 * done);
}

static kvr_replay_options replay_options(comparison *run) {
    const arguments *given = run->given;
    double slow = given->slowdown;
    return (kvr_replay_options){.workers = (uint32_t)given->workers,
                                .speedup = given->speedup,
                                .speed = {.step_s = slow * given->step_ms / 1e3,
                                          .context_s = slow * given->context_ns / 1e9,
                                          .prefill_s = slow * given->prefill_us / 1e6,
                                          .attention_s = slow * given->attention_ns / 1e9,
                                          .host_load_s = slow * given->host_load_us / 1e6,
                                          .step_tokens = (uint32_t)given->step_tokens},
                                .cache_tokens = (uint32_t)given->cache_tokens,
                                .host_tokens = (uint32_t)given->host_tokens,
                                .event_delay_s = given->event_delay_ms / 1e3,
                                .poll_s = given->poll_ms / 1e3,
                                .progress = isatty(STDERR_FILENO) ? show_progress : NULL,
                                .context = run};
}

static kvr_status replay_each(comparison *run, kvr_error *error) {
    kvr_replay_options options = replay_options(run);
    kvr_status status = KVR_OK;
    for (size_t i = 0; i < run->names.count && status == KVR_OK; i++) {
        kvr_result *result = &run->results.items[run->results.count++];
        *result = (kvr_result){.policy = run->names.items[i]};
        kvr_policy *policy = load_policy(run, result->policy, error);
        status = policy ? kvr_replay(&run->trace, &options, policy, result, error) : KVR_EINVAL;
    }
    if (options.progress) {
        fputs("\033[K", stderr);
    }
    return status;
}

static const char *describe(comparison *run) {
    const arguments *given = run->given;
    const kvr_trace *trace = &run->trace;
    kvr_buf *out = &run->setting;
    size_t count = trace->requests.count;
    kvr_buf_printf(out, "%s: %zu request%s in %.0f s, on %u worker%s with %u tokens of cache%s",
                   workload_name(given), count, count > 1 ? "s" : "",
                   trace->requests.items[count - 1].time_s / given->speedup,
                   (unsigned)given->workers, given->workers > 1 ? "s" : "",
                   (unsigned)given->cache_tokens, given->workers > 1 ? " each" : "");
    if (given->host_tokens > 0) {
        kvr_buf_printf(out, ", and %u on the host", (unsigned)given->host_tokens);
    }
    if (given->slowdown != 1) {
        kvr_buf_printf(out, "; engine times x%g", given->slowdown);
    }
    if (given->event_delay_ms > 0) {
        kvr_buf_printf(out, "; events %g ms late", given->event_delay_ms);
    }
    kvr_buf_puts(out, ".");
    return kvr_buf_string(out);
}

static kvr_status write_out(const kvr_buf *text, FILE *file, const char *name, kvr_error *error) {
    if (text->failed) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    if (!file || fwrite(text->data, 1, text->size, file) != text->size || fflush(file) != 0) {
        return kvr_fail(error, KVR_EIO, "cannot write %s: %s", name, strerror(errno));
    }
    return KVR_OK;
}

/* A report outlasts the terminal, so it also says what was typed. */
static kvr_status write_report(comparison *run, kvr_error *error) {
    kvr_buf_puts(&run->setting, "\nkvroute");
    for (char **word = run->given->words; *word; word++) {
        kvr_buf_printf(&run->setting, " %s", *word);
    }
    kvr_buf page = {0};
    kvr_results_html(&page, run->results.items, run->results.count, kvr_buf_string(&run->setting));
    FILE *file = fopen(run->given->html, "we");
    kvr_status status = write_out(&page, file, run->given->html, error);
    if (file) {
        fclose(file);
    }
    kvr_buf_free(&page);
    return status;
}

static kvr_status print_results(comparison *run, kvr_error *error) {
    const char *setting = describe(run);
    kvr_buf text = {0};
    if (run->given->json) {
        kvr_results_json(&text, run->results.items, run->results.count);
    } else {
        kvr_results_table(&text, run->results.items, run->results.count, setting);
    }
    kvr_status status = write_out(&text, stdout, "the results", error);
    kvr_buf_free(&text);
    return status == KVR_OK && run->given->html ? write_report(run, error) : status;
}

static void release(comparison *run) {
    for (size_t i = 0; i < run->results.count; i++) {
        kvr_result_free(&run->results.items[i]);
    }
    for (size_t i = 0; i < run->names.count; i++) {
        free(run->names.items[i]);
    }
    free(run->results.items);
    free(run->names.items);
    kvr_trace_free(&run->trace);
    kvr_buf_free(&run->setting);
}

static int compare(const arguments *given) {
    kvr_watchdog_arm();
    comparison run = {.given = given};
    kvr_error error;
    bool done = list_policies(&run, &error) == KVR_OK && try_policies(&run, &error) == KVR_OK &&
                load_trace(&run, &error) == KVR_OK && try_report(given->html, &error) == KVR_OK &&
                replay_each(&run, &error) == KVR_OK && print_results(&run, &error) == KVR_OK;
    if (!done) {
        kvr_log(KVR_LOG_ERROR, "%s", error.message);
    }
    release(&run);
    kvr_watchdog_disarm();
    return done ? 0 : KVR_EXIT_FAILURE;
}

int kvr_command_sim(int argc, char **argv) {
    arguments given = default_arguments();
    given.words = argv;
    int exit_status = 0;
    if (parse(&given, argc, argv, &exit_status)) {
        exit_status = check_arguments(&given);
        exit_status = exit_status == 0 ? compare(&given) : exit_status;
    }
    free(given.policies.items);
    return exit_status;
}
