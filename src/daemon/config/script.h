/* script.h: running a configuration file, and reading the table that it returns. */
#ifndef KVR_DAEMON_CONFIG_SCRIPT_H
#define KVR_DAEMON_CONFIG_SCRIPT_H

#include "daemon/config/config.h"

enum {
    KVR_MAX_CONFIG_BYTES = 16 << 20,
    KVR_MAX_CONFIG_MEMORY_BYTES = 64 << 20,
    KVR_MAX_CONFIG_STEPS = 20 * 1000 * 1000,
    KVR_MAX_CONFIG_S = 3 /* of CPU time, on a thread that the watchdog guards */
};

struct lua_State;

/* Runs `source` in a sandbox. Returns a state for the caller to close, with the table on top; or
 * NULL. `path` only names it in errors. */
struct lua_State *kvr_script_run(const char *path, kvr_text source, kvr_error *error);
void kvr_script_close(struct lua_State *lua);

/* Runs `source` likewise, and sets in `config` what its table holds. */
kvr_status kvr_script_read(kvr_config *config, const char *path, kvr_text source, kvr_error *error);

/* Checks a finished entry of `workers` or `discover`, and moves it to that list in `config`. */
kvr_status kvr_config_add_spec(kvr_config *config, kvr_specs *list, kvr_spec *spec,
                               kvr_error *error);

/* The list of registrations that `field` is, or NULL if it is something else. */
kvr_specs *kvr_config_specs(kvr_config *config, const kvr_field *field);

#endif
