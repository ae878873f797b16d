#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/policy/inspect.h"
#include "core/policy/state.h"
#include "core/policy/unused_files.h"

static const kvr_policy_options DEFAULTS = {.memory_bytes = 64 << 20, .time_limit_s = 0.05};
static const uint64_t LEAST_BYTES = 1 << 20;
static const uint64_t MOST_BYTES = UINT64_C(1) << 36;
static const double MOST_S = 3600;
static const double LINT_S = 20;

static kvr_status settle_options(kvr_policy_options *options, kvr_error *error) {
    options->memory_bytes = options->memory_bytes ? options->memory_bytes : DEFAULTS.memory_bytes;
    options->time_limit_s =
        options->time_limit_s != 0 ? options->time_limit_s : DEFAULTS.time_limit_s;
    if (options->memory_bytes < LEAST_BYTES || options->memory_bytes > MOST_BYTES) {
        return kvr_fail(error, KVR_EINVAL, "a policy's memory limit must be from 1 MiB to 64 GiB");
    }
    if (!(options->time_limit_s > 0 && options->time_limit_s <= MOST_S)) {
        return kvr_fail(error, KVR_EINVAL, "a policy's time limit must be from 0 to an hour");
    }
    return KVR_OK;
}

static bool start(kvr_policy *policy, kvr_hooks *hooks) {
    if (!kvr_vm_start(&hooks->vm)) {
        policy->last_error = hooks->vm.failure;
        return false;
    }
    memcpy(hooks->active, hooks->vm.defined, sizeof hooks->active);
    return true;
}

/* Tight limits are meant for the directory's hooks, and must not fail those that stand in. */
static bool start_shipped(kvr_policy *policy, kvr_policy_options options) {
    options.memory_bytes = DEFAULTS.memory_bytes;
    options.time_limit_s = KVR_MAX(options.time_limit_s, 10 * DEFAULTS.time_limit_s);
    policy->shipped.vm = (kvr_vm){.frame = &policy->host.frame,
                                  .sources = &policy->no_sources,
                                  .folder = "default/",
                                  .options = options};
    return start(policy, &policy->shipped);
}

/* Reading every line of a long file takes time that is not the policy's. */
static bool lint(kvr_policy *policy) {
    kvr_vm *vm = &policy->own.vm;
    double limit_s = vm->options.time_limit_s;
    vm->strict = true;
    vm->options.time_limit_s = LINT_S;
    bool passed = start(policy, &policy->own);
    vm->strict = false;
    vm->options.time_limit_s = limit_s;
    return passed;
}

/* Runs the files and their hooks, then the files again, so that the samples leave no state. */
static bool dry_run(kvr_policy *policy, bool strict) {
    policy->in_dry_run = true;
    policy->host.muted = true;
    if (!start(policy, &policy->own)) {
        return false;
    }
    policy->own.vm.may_compile = false;
    memcpy(policy->defined, policy->own.active, sizeof policy->defined);
    policy->warning = policy->own.vm.warning;
    kvr_error unused = {0};
    if (!kvr_policy_exercise(policy) || (strict && !lint(policy)) ||
        kvr_unused_files_check(&policy->sources, strict, &policy->last_error, &unused) != KVR_OK) {
        return false;
    }
    const kvr_error *ignored = unused.message[0] ? &unused : &policy->own.vm.warning;
    if (ignored->message[0] && !strict) { /* an ignored `accept` would let everything through */
        kvr_log(KVR_LOG_WARN, "%s/%s", policy->sources.directory, ignored->message);
    }
    policy->in_dry_run = false;
    policy->sources.directory = NULL;
    kvr_policy_host_free(&policy->host);
    kvr_policy_host_init(&policy->host);
    return start(policy, &policy->own) && start(policy, &policy->shipped);
}

/* A path that an editor can open. */
static void report(const kvr_policy *policy, const char *directory, const char *message,
                   kvr_error *error) {
    bool in_directory = strcspn(message, ":") < strcspn(message, " ") &&
                        !kvr_text_starts(kvr_text_of(message), policy->shipped.vm.folder);
    size_t size = strlen(directory);
    while (size > 0 && directory[size - 1] == '/') {
        size--;
    }
    if (in_directory) {
        kvr_error_set(error, "%.*s/%s", (int)size, directory, message);
    } else {
        kvr_error_set(error, "%s", message);
    }
}

static bool load_directory(kvr_policy *policy, const char *directory, kvr_policy_options options,
                           bool strict, kvr_error *error) {
    if (kvr_policy_files_read(&policy->sources, directory, error) != KVR_OK) {
        return false;
    }
    if (policy->sources.files.count == 0 && !strict) { /* `kvroute check` has its own words */
        kvr_log(KVR_LOG_WARN, "%s has no Lua file, so every hook is the default", directory);
    }
    policy->own.vm = (kvr_vm){.frame = &policy->host.frame,
                              .sources = &policy->sources,
                              .folder = "",
                              .options = options};
    if (!dry_run(policy, strict)) {
        report(policy, directory, policy->last_error.message, error);
        return false;
    }
    report(policy, directory, policy->warning.message, &policy->warning);
    return true;
}

static kvr_policy *load(const char *directory, const kvr_policy_options *options, bool strict,
                        kvr_error *error) {
    kvr_policy_options settled = options ? *options : DEFAULTS;
    if (settle_options(&settled, error) != KVR_OK) {
        return NULL;
    }
    kvr_policy *policy = calloc(1, sizeof *policy);
    if (!policy) {
        kvr_error_set(error, "out of memory");
        return NULL;
    }
    kvr_policy_host_init(&policy->host);
    bool loaded = start_shipped(policy, settled);
    if (!loaded) {
        kvr_error_set(error, "%s", policy->last_error.message);
    }
    if (!loaded || (directory && !load_directory(policy, directory, settled, strict, error))) {
        kvr_policy_free(policy);
        return NULL;
    }
    policy->epoch_s = NAN;
    policy->random = settled.seed;
    policy->generation = kvr_policy_next_generation();
    snprintf(policy->version, sizeof policy->version, "%016" PRIx64,
             kvr_policy_files_digest(&policy->sources));
    return policy;
}

kvr_policy *kvr_policy_load(const char *directory, const kvr_policy_options *options,
                            kvr_error *error) {
    return load(directory, options, false, error);
}

kvr_policy *kvr_policy_load_strictly(const char *directory, const kvr_policy_options *options,
                                     kvr_error *error) {
    return load(directory, options, true, error);
}

const char *kvr_policy_hook_location(const kvr_policy *policy, kvr_hook_id hook) {
    return policy->defined[hook] ? policy->own.vm.locations[hook] : NULL;
}

const char *kvr_policy_warning(const kvr_policy *policy) {
    return policy->warning.message[0] ? policy->warning.message : NULL;
}

void kvr_policy_free(kvr_policy *policy) {
    if (policy) {
        kvr_vm_close(&policy->own.vm);
        kvr_vm_close(&policy->shipped.vm);
        kvr_policy_files_free(&policy->sources);
        kvr_policy_host_free(&policy->host);
        free(policy);
    }
}

const char *kvr_policy_version(const kvr_policy *policy) {
    return policy->version;
}

uint64_t kvr_policy_generation(const kvr_policy *policy) {
    return policy->generation;
}

uint64_t kvr_policy_slow_warnings(const kvr_policy *policy) {
    return policy->slow_warnings;
}

void kvr_policy_get_info(kvr_policy *policy, kvr_policy_info *info) {
    *info = (kvr_policy_info){
        .version = policy->version,
        .last_error = policy->last_error.message[0] ? policy->last_error.message : NULL,
        .memory_bytes = kvr_vm_bytes(&policy->own.vm) + kvr_vm_bytes(&policy->shipped.vm),
        .counters = policy->host.counters,
        .counter_count = policy->host.counter_count};
    for (int hook = 0; hook < KVR_HOOK_COUNT; hook++) {
        info->errors[hook] = policy->errors[hook];
        info->defined[hook] = policy->defined[hook];
        info->set_aside[hook] = policy->defined[hook] && !policy->own.active[hook];
    }
}

bool kvr_policy_get_hook(const kvr_policy *policy, uint32_t hook, kvr_hook_info *info) {
    if (hook >= KVR_ALL_HOOKS) {
        return false;
    }
    *info = (kvr_hook_info){.name = kvr_hook_list[hook].name,
                            .file = kvr_hook_list[hook].file,
                            .errors = policy->errors[hook],
                            .defined = policy->defined[hook],
                            .set_aside = policy->defined[hook] && !policy->own.active[hook]};
    return true;
}
