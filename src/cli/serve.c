/* kvroute serve. Its flags are the configuration's settings that have one. */
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "daemon/daemon.h"
#include "daemon/watcher.h"

enum { MOST_FLAGS = 96 };

/* What the command line said of one setting. */
typedef struct {
    const kvr_field *field;
    bool on;
    const char *value;
    kvr_words values;
} given;

typedef KVR_ARRAY(kvr_override) overrides;

static kvr_flag flag_for(given *setting) {
    const kvr_field *field = setting->field;
    kvr_flag flag = {.name = field->flag[0], .value = field->flag[1], .help = field->flag[2]};
    if (field->type == KVR_FIELD_BOOL) {
        flag.on = &setting->on;
    } else if (field->type == KVR_FIELD_LIST || field->type == KVR_FIELD_MAP) {
        flag.words = &setting->values;
    } else {
        flag.string = &setting->value;
    }
    return flag;
}

/* Frees the setting's list. False if memory ran out. */
static bool collect(given *setting, overrides *flags) {
    const char *value = setting->on ? "true" : setting->value;
    bool ok = !value || KVR_PUSH(*flags, (kvr_override){setting->field, value});
    for (size_t i = 0; ok && i < setting->values.count; i++) {
        ok = KVR_PUSH(*flags, (kvr_override){setting->field, setting->values.items[i]});
    }
    free(setting->values.items);
    return ok;
}

/* As kvr_flags_parse. */
static bool parse(int argc, char **argv, const char **path, overrides *found, int *exit_status) {
    given settings[MOST_FLAGS] = {0};
    kvr_flag flags[MOST_FLAGS] = {
        {"config", "FILE", "A Lua table of settings; flags win over it", .string = path}};
    size_t count = 1;
    for (size_t i = 0; i < kvr_config_fields.count && count < MOST_FLAGS; i++) {
        if (kvr_config_fields.items[i].flag[0]) {
            settings[count].field = &kvr_config_fields.items[i];
            flags[count] = flag_for(&settings[count]);
            count++;
        }
    }
    kvr_usage usage = {.synopsis = "serve [options]",
                       .about =
                           "Follows the engines' caches, and routes each request by them:\n\n"
                           "  kvroute serve --proxy 127.0.0.1:8000 --worker http://a:8000 --worker "
                           "http://b:8000",
                       .flags = flags,
                       .flag_count = count};
    bool run = kvr_flags_parse(&usage, argc, argv, exit_status);
    for (size_t i = 1; i < count; i++) {
        if (!collect(&settings[i], found) && run) {
            *exit_status = kvr_usage_error("serve", "out of memory");
            run = false;
        }
    }
    return run;
}

static int serve(const kvr_config_origin *origin) {
    kvr_config config = {0};
    kvr_error error;
    uint64_t stamp = kvr_watcher_stamp(origin->path);
    int exit_status;
    kvr_watchdog_arm();
    if (kvr_config_load(&config, origin, &error) != KVR_OK) {
        exit_status = kvr_usage_error("serve", "%s", error.message);
    } else {
        exit_status = kvr_daemon_run(&config, origin, stamp) ? 0 : KVR_EXIT_FAILURE;
    }
    kvr_config_free(&config);
    return exit_status;
}

int kvr_command_serve(int argc, char **argv) {
    const char *path = NULL;
    overrides flags = {0};
    int exit_status;
    if (parse(argc, argv, &path, &flags, &exit_status)) {
        exit_status = serve(&(kvr_config_origin){path, flags.items, flags.count});
    }
    free(flags.items);
    return exit_status;
}
