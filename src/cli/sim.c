/* kvroute sim: compares policies and fleets on a workload, in virtual time. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/sim_arguments.h"
#include "core/base/assets.h"
#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "sim/replay/fit.h"
#include "sim/report/report.h"
#include "sim/workload/read.h"

static const char DEFAULT_POLICY[] = "default";
static const double SHORTEST_MEAN_SESSION_S = 200; /* of generated agents, so that none repeats */

typedef struct {
    kvr_sim_arguments given;
    char **words; /* the command line, and then NULL */
    kvr_trace trace;
    kvr_buf fitted; /* what the fit found, in words */
    kvr_buf setting;
} command;

/* ---- Policies ---- */

static bool add_name(kvr_study *study, const char *prefix, kvr_text name) {
    char *joined = NULL;
    return KVR_RESERVE(study->policies, study->policies.count + 1) &&
           asprintf(&joined, "%s%.*s", prefix, KVR_TEXT_ARG(name)) >= 0 &&
           KVR_PUSH(study->policies, joined);
}

/* Assets are sorted, so a folder's files come together. */
static bool add_library(kvr_study *study) {
    static const char library[] = "policies/library/";
    kvr_text last = {0};
    bool added = true;
    for (size_t i = 0; added && i < kvr_asset_count; i++) {
        if (kvr_text_starts(kvr_text_of(kvr_assets[i].path), library)) {
            const char *path = kvr_assets[i].path + strlen(library);
            kvr_text name = {path, strcspn(path, "/")};
            added = kvr_text_equal(name, last) || add_name(study, "library:", name);
            last = name;
        }
    }
    return added;
}

/* A sweep runs each policy many times, so it takes the default alone unless told otherwise. */
static kvr_status list_policies(kvr_sim_arguments *given, kvr_error *error) {
    kvr_study *study = &given->study;
    bool sweeps = study->targets.count > 0 || study->prefill_workers.count > 1;
    bool added = given->policies.count > 0 || (add_name(study, "", kvr_text_of(DEFAULT_POLICY)) &&
                                               (sweeps || add_library(study)));
    for (size_t i = 0; added && i < given->policies.count; i++) {
        added = add_name(study, "", kvr_text_of(given->policies.items[i]));
    }
    return added ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory");
}

/* A directory that happens to be called "default" comes before the built-in policy. */
static kvr_policy *load_policy(void *context, const char *name, kvr_error *error) {
    const kvr_sim_arguments *given = &((command *)context)->given;
    bool built_in = strcmp(name, DEFAULT_POLICY) == 0 &&
                    (given->policies.count == 0 || access(name, F_OK) != 0);
    kvr_policy_options options = {.seed = given->seed};
    return kvr_policy_load(built_in ? NULL : name, &options, error);
}

/* So that an error in the last policy does not wait for the runs of all the others. */
static kvr_status try_policies(command *run, kvr_error *error) {
    const kvr_study *study = &run->given.study;
    for (size_t i = 0; i < study->policies.count; i++) {
        kvr_policy *policy = load_policy(run, study->policies.items[i], error);
        if (!policy) {
            return KVR_EINVAL;
        }
        kvr_policy_free(policy);
    }
    return KVR_OK;
}

/* ---- The workload and the engine ---- */

static const char *name_of(const char *path) {
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

static kvr_status read_trace(kvr_trace *trace, const char *path, kvr_error *error) {
    return strcmp(path, "-") == 0 ? kvr_trace_read(trace, stdin, name_of(path), error)
                                  : kvr_trace_open(trace, path, error);
}

static void describe_fit(command *run, const kvr_fit *fit) {
    const kvr_engine_speed *speed = &fit->speed;
    kvr_buf_printf(
        &run->fitted,
        "Fitted to %u requests: their mean time on the engine is %.3f s, against %.3f s "
        "recorded, and one request is typically %.0f%% off. The engine is --step-ms %.3g "
        "--weights-ms %.3g --prefill-us %.3g --attention-ns %.3g --context-ns %.3g "
        "--request-ms %.3g --cache-tokens %u",
        fit->requests, fit->fitted_s, fit->observed_s, 100 * expm1(fit->typical_error),
        fmax(1e-3, speed->step_s * 1e3), speed->weights_s * 1e3, speed->token_s * 1e6,
        speed->attention_s * 1e9, speed->context_s * 1e9, speed->request_s * 1e3,
        run->given.study.options.engine.cache_tokens);
}

static kvr_status fit_to(command *run, const kvr_trace *trace, kvr_error *error) {
    kvr_sim_arguments *given = &run->given;
    kvr_engine_model *engine = &given->study.options.engine;
    kvr_engine_model recorded = *engine;
    uint32_t capacity = kvr_fit_capacity(trace);
    recorded.cache_tokens = capacity > 0 ? capacity : engine->cache_tokens;
    kvr_fit fit;
    kvr_error cause;
    kvr_status status = kvr_fit_engine(trace, &recorded, &fit, &cause);
    if (status != KVR_OK) {
        return kvr_fail(error, status, "%s: %s", name_of(given->fit), cause.message);
    }
    engine->speed = fit.speed;
    engine->cache_tokens = given->has_cache_tokens ? engine->cache_tokens : recorded.cache_tokens;
    if (!given->has_workers) {
        given->study.workers = KVR_MIN(trace->observed_workers, KVR_MAX_WORKERS);
    }
    describe_fit(run, &fit);
    return KVR_OK;
}

/* The recorded trace is the workload too, unless another is named. */
static kvr_status fit_engine(command *run, kvr_error *error) {
    kvr_sim_arguments *given = &run->given;
    bool is_workload =
        given->trace ? strcmp(given->trace, given->fit) == 0 : given->study.options.agents == 0;
    kvr_trace other = {0}, *trace = is_workload ? &run->trace : &other;
    given->trace = is_workload ? given->fit : given->trace;
    kvr_status status = read_trace(trace, given->fit, error);
    status = status == KVR_OK ? fit_to(run, trace, error) : status;
    kvr_trace_free(&other);
    return status;
}

static kvr_status generate(command *run, kvr_error *error) {
    const kvr_sim_arguments *given = &run->given;
    const kvr_sim_options *options = &given->study.options;
    kvr_status status = KVR_OK;
    if (options->agents > 0) {
        uint64_t each = 2 + (uint64_t)(options->duration_s / SHORTEST_MEAN_SESSION_S);
        status = kvr_generate_agents(&run->trace, options->agents * each, given->seed, error);
    }
    if (status == KVR_OK && (options->agents == 0 || given->has_chats)) {
        status = kvr_generate_chats(&run->trace, &given->chats, given->seed, error);
    }
    return status;
}

static kvr_status prepare(command *run, kvr_error *error) {
    kvr_sim_arguments *given = &run->given;
    kvr_sim_options *options = &given->study.options;
    kvr_status status = given->fit ? fit_engine(run, error) : KVR_OK;
    if (status == KVR_OK && run->trace.requests.count == 0) {
        status = given->trace ? read_trace(&run->trace, given->trace, error) : generate(run, error);
    }
    if (status == KVR_OK && !kvr_trace_finish(&run->trace, given->trace && options->agents > 0)) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    options->engine.speed = kvr_speed_slowed(options->engine.speed, given->slowdown);
    return status;
}

/* ---- Output ---- */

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
    const kvr_study *study = &((command *)context)->given.study;
    size_t at = 0;
    while (study->policies.items[at] != study->results.items[study->results.count - 1].policy) {
        at++;
    }
    fprintf(stderr, "policy %zu of %zu: %2.0f%%\033[K\r", at + 1, study->policies.count,
            100 * done);
}

static void describe_workload(command *run) {
    const kvr_sim_arguments *given = &run->given;
    const kvr_sim_options *options = &given->study.options;
    const kvr_trace *trace = &run->trace;
    kvr_buf *out = &run->setting;
    const char *generated = options->agents == 0 ? "Generated chats"
                            : given->has_chats   ? "Generated agents and chats"
                                                 : "Generated agents";
    kvr_buf_puts(out, given->trace ? name_of(given->trace) : generated);
    if (trace->form) {
        kvr_buf_printf(out, ", in %s's form", trace->form);
    }
    if (options->agents > 0) {
        kvr_buf_printf(out, ": %u session%s at a time", options->agents,
                       options->agents > 1 ? "s" : "");
        return;
    }
    size_t count = trace->requests.count, starts = trace->arrivals.count;
    kvr_buf_printf(out, ": %zu request%s", count, count > 1 ? "s" : "");
    if (starts < count) {
        kvr_buf_printf(out, ", of which %zu wait for an answer and the rest arrive",
                       count - starts);
    }
    kvr_buf_printf(out, " in %.0f s",
                   kvr_trace_at(trace, trace->arrivals.items[starts - 1])->time_s /
                       options->speedup);
}

static void describe_fleet(command *run) {
    const kvr_study *study = &run->given.study;
    const kvr_sim_options *options = &study->options;
    kvr_buf *out = &run->setting;
    bool many = study->workers > 1 || study->targets.count > 0;
    kvr_buf_puts(out, ", on ");
    if (study->targets.count == 0) {
        kvr_buf_printf(out, "%u ", study->workers);
    }
    kvr_buf_printf(out, "worker%s with %u tokens of cache%s", many ? "s" : "",
                   options->engine.cache_tokens, many ? " each" : "");
    kvr_buf_puts(out, options->group_count > 0 ? " unless their pool differs" : "");
    if (options->engine.host_tokens > 0) {
        kvr_buf_printf(out, ", and %u on the host", options->engine.host_tokens);
    }
    if (run->given.slowdown != 1) {
        kvr_buf_printf(out, "; engine times x%g", run->given.slowdown);
    }
    if (options->event_delay_s > 0) {
        kvr_buf_printf(out, "; events %g ms late", options->event_delay_s * 1e3);
    }
    if (options->warmup_s > 0 || isfinite(options->duration_s)) {
        kvr_buf_printf(out, "; measured from %g s", options->warmup_s);
    }
    if (isfinite(options->duration_s)) {
        kvr_buf_printf(out, " to %g s", options->duration_s);
    }
    kvr_buf_puts(out, ".");
}

static const char *describe(command *run) {
    describe_workload(run);
    describe_fleet(run);
    double observed_s = kvr_trace_observed_latency_s(&run->trace);
    if (!isnan(observed_s)) {
        kvr_buf_printf(&run->setting, "\nThe trace recorded a mean latency of %.3f s%s.",
                       observed_s,
                       run->given.fit ? "" : "; to model its engines, give it to --fit");
    }
    if (run->given.fit) {
        kvr_buf_printf(&run->setting, "\n%s", kvr_buf_string(&run->fitted));
    }
    return kvr_buf_string(&run->setting);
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
static kvr_status write_report(command *run, kvr_error *error) {
    kvr_buf_puts(&run->setting, "\nkvroute");
    for (char **word = run->words; *word; word++) {
        kvr_buf_printf(&run->setting, " %s", *word);
    }
    kvr_buf page = {0};
    kvr_report_html(&page, &run->given.study, kvr_buf_string(&run->setting));
    FILE *file = fopen(run->given.html, "we");
    kvr_status status = write_out(&page, file, run->given.html, error);
    if (file) {
        fclose(file);
    }
    kvr_buf_free(&page);
    return status;
}

static kvr_status print_results(command *run, kvr_error *error) {
    const char *setting = describe(run);
    kvr_buf text = {0};
    if (run->given.json && run->given.fit) {
        kvr_log(KVR_LOG_INFO, "%s", kvr_buf_string(&run->fitted));
    }
    if (run->given.json) {
        kvr_report_json(&text, &run->given.study);
    } else {
        kvr_report_table(&text, &run->given.study, setting);
    }
    kvr_status status = write_out(&text, stdout, "the results", error);
    kvr_buf_free(&text);
    return status == KVR_OK && run->given.html ? write_report(run, error) : status;
}

static kvr_status run_study(command *run, kvr_error *error) {
    kvr_study *study = &run->given.study;
    study->trace = &run->trace;
    study->load = load_policy;
    study->options.context = run;
    study->options.progress = isatty(STDERR_FILENO) ? show_progress : NULL;
    kvr_status status = kvr_study_run(study, error);
    if (study->options.progress) {
        fputs("\033[K", stderr);
    }
    return status;
}

static int simulate(command *run) {
    kvr_watchdog_arm();
    kvr_error error;
    bool done = list_policies(&run->given, &error) == KVR_OK &&
                try_policies(run, &error) == KVR_OK && prepare(run, &error) == KVR_OK &&
                try_report(run->given.html, &error) == KVR_OK && run_study(run, &error) == KVR_OK &&
                print_results(run, &error) == KVR_OK;
    if (!done) {
        kvr_log(KVR_LOG_ERROR, "%s", error.message);
    }
    kvr_watchdog_disarm();
    return done ? 0 : KVR_EXIT_FAILURE;
}

int kvr_command_sim(int argc, char **argv) {
    command run = {.words = argv};
    int exit_status = 0;
    if (kvr_sim_arguments_parse(&run.given, argc, argv, &exit_status)) {
        exit_status = simulate(&run);
    }
    kvr_sim_arguments_free(&run.given);
    kvr_trace_free(&run.trace);
    kvr_buf_free(&run.fitted);
    kvr_buf_free(&run.setting);
    return exit_status;
}
