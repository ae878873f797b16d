/* check.c: `kvroute check`, which finds the errors in a policy directory or a configuration. */
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/policy/inspect.h"
#include "daemon/config/config.h"

/* As a compiler would, so that editors can jump to the line. */
static void complain(const char *prefix, const char *message) {
    kvr_buf line = {0};
    kvr_log_escape(&line, kvr_text_of(message));
    fflush(stdout);
    fprintf(stderr, "%s%s\n", prefix, kvr_buf_string(&line));
    kvr_buf_free(&line);
}

static int report(const kvr_error *error) {
    complain("", error->message);
    return KVR_EXIT_FAILURE;
}

static int check_policy(const char *directory) {
    kvr_error error;
    kvr_policy *policy = kvr_policy_load_strictly(directory, NULL, &error);
    if (!policy) {
        return report(&error);
    }
    kvr_policy_info info;
    kvr_policy_get_info(policy, &info);
    printf("%s: ok, version %s\n", directory, info.version);
    const char *warning = "no file here defines a hook; gate.lua, key.lua, weight.lua, score.lua, "
                          "request.lua and queue.lua do";
    for (kvr_hook_id hook = 0; hook < KVR_ALL_HOOKS; hook++) {
        const char *location = kvr_policy_hook_location(policy, hook);
        printf("  %-8s%s\n", kvr_hook_list[hook].name, location ? location : "default");
        warning = location ? kvr_policy_warning(policy) : warning;
    }
    if (warning) {
        complain("warning: ", warning);
    }
    kvr_policy_free(policy);
    return 0;
}

static int check_config(const char *path) {
    kvr_error error;
    if (kvr_config_check(path, &error) != KVR_OK) {
        return report(&error);
    }
    printf("%s: ok\n", path);
    return 0;
}

/* A hook file stands for its directory, since it may require its siblings. */
static int check_file(const char *path) {
    const char *slash = strrchr(path, '/');
    for (kvr_hook_id hook = 0; hook < KVR_ALL_HOOKS; hook++) {
        if (strcmp(slash ? slash + 1 : path, kvr_hook_list[hook].file) == 0) {
            char copy[PATH_MAX];
            snprintf(copy, sizeof copy, "%s", path);
            return check_policy(dirname(copy));
        }
    }
    return check_config(path);
}

int kvr_command_check(int argc, char **argv) {
    const char *path = NULL;
    kvr_usage usage = {
        .synopsis = "check DIR | FILE",
        .about = "Loads a policy directory and tries its hooks on sample events and requests, or\n"
                 "reads a configuration file and the policies that it names. On an error it\n"
                 "prints the file and line, and exits with 1.",
        .operand_name = "DIR",
        .operand = &path};
    int status;
    if (!kvr_flags_parse(&usage, argc, argv, &status)) {
        return status;
    }
    kvr_watchdog_arm();
    struct stat about;
    return stat(path, &about) == 0 && !S_ISDIR(about.st_mode) ? check_file(path)
                                                              : check_policy(path);
}
