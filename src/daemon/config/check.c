/* What `kvroute check` makes of a configuration, beyond loading it. */
#include <errno.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/policy/inspect.h"
#include "daemon/config/config.h"
#include "dispatch/keys.h"
#include "io/net/address.h"

static kvr_status check_policy(const char *path, const char *key, const char *directory,
                               const kvr_policy_options *options, kvr_error *error) {
    kvr_error cause;
    kvr_policy *policy = kvr_policy_load_strictly(directory, options, &cause);
    if (!policy) {
        bool has_place = strstr(cause.message, ".lua:");
        return has_place ? kvr_fail(error, KVR_EINVAL, "%s", cause.message)
                         : kvr_fail(error, KVR_EINVAL, "%s: %s: %s", path, key, cause.message);
    }
    if (kvr_policy_warning(policy)) {
        kvr_log(KVR_LOG_WARN, "%s", kvr_policy_warning(policy));
    }
    kvr_policy_free(policy);
    return KVR_OK;
}

static void warn_if_unreadable(const char *path, const char *key, const char *file) {
    if (file && access(file, R_OK) != 0) {
        kvr_log(KVR_LOG_WARN, "%s: %s: %s: %s", path, key, file, strerror(errno));
    }
}

/* Each would stop the daemon, unless a flag, a variable or a mounted file supplies it there. */
static void log_warnings(const char *path, const kvr_config *config) {
    kvr_address listen;
    kvr_address_parse(kvr_text_of(kvr_config_listen(config)), &listen, NULL);
    if (!kvr_address_is_loopback(&listen) && !config->token_file && !config->no_auth) {
        kvr_log(KVR_LOG_WARN, "%s: listen: beyond loopback it needs token_file or KVROUTE_TOKEN",
                path);
    }
    if (listen.port != 0 && kvr_same_string(config->proxy, kvr_config_listen(config))) {
        kvr_log(KVR_LOG_WARN, "%s: proxy: the control port has the same address", path);
    }
    if (kvr_config_conflict(config)) {
        kvr_log(KVR_LOG_WARN, "%s: %s", path, kvr_config_conflict(config));
    }
    warn_if_unreadable(path, "tls_cert", config->tls_cert);
    warn_if_unreadable(path, "tls_key", config->tls_key);
    warn_if_unreadable(path, "token_file", config->token_file);
    warn_if_unreadable(path, "keys", config->keys);
    for (size_t i = 0; i < config->workers.count; i++) {
        warn_if_unreadable(path, "key_file", config->workers.items[i].key_file);
    }
    for (size_t i = 0; i < config->discover.count; i++) {
        warn_if_unreadable(path, "key_file", config->discover.items[i].key_file);
    }
}

kvr_status kvr_config_check(const char *path, kvr_error *error) {
    kvr_config config = {0};
    kvr_status status = kvr_config_load(&config, &(kvr_config_origin){.path = path}, error);
    kvr_policy_options options = kvr_config_policy_options(&config);
    if (status == KVR_OK) {
        status = check_policy(path, "policies", config.policies, &options, error);
    }
    if (status == KVR_OK && config.shadow) {
        status = check_policy(path, "shadow", config.shadow, &options, error);
    }
    if (status == KVR_OK && config.keys && access(config.keys, R_OK) == 0) {
        kvr_keys *keys = kvr_keys_load(config.keys, error);
        status = keys ? KVR_OK : KVR_EINVAL;
        kvr_keys_free(keys);
    }
    if (status == KVR_OK) {
        log_warnings(path, &config);
    }
    kvr_config_free(&config);
    return status;
}
