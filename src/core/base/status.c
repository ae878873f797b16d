#include "core/base/status.h"

#include <stdarg.h>
#include <stdio.h>

const char *kvr_version(void) {
    return KVR_VERSION;
}

const char *kvr_status_name(kvr_status status) {
    switch (status) {
    case KVR_OK:
        return "ok";
    case KVR_ENOMEM:
        return "out of memory";
    case KVR_EINVAL:
        return "invalid input";
    case KVR_ENOTFOUND:
        return "not found";
    case KVR_EEXIST:
        return "already exists";
    case KVR_ELIMIT:
        return "over a limit";
    case KVR_EMEDIUM:
        return "unknown medium";
    case KVR_EREFUSED:
        return "refused by the policy";
    case KVR_EUNAVAILABLE:
        return "no worker is up";
    case KVR_EIO:
        return "input or output failed";
    }
    return "unknown status";
}

void kvr_error_set(kvr_error *error, const char *format, ...) {
    if (!error) {
        return;
    }
    kvr_error fresh;
    va_list args;
    va_start(args, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, args);
    va_end(args);
    *error = fresh;
}
