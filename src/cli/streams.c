#include "cli/streams.h"

#include <signal.h>

#include "cli/flags.h"
#include "core/base/array.h"
#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/timer.h"

static void on_signal(evutil_socket_t number, short what, void *base) {
    (void)number, (void)what;
    event_base_loopbreak(base);
}

kvr_status kvr_streams_open(kvr_streams *streams, kvr_error *error) {
    static const int NUMBERS[KVR_COUNT(streams->signals)] = {SIGINT, SIGTERM};
    *streams = (kvr_streams){.base = event_base_new()};
    streams->sockets = streams->base ? kvr_sockets_new(streams->base) : NULL;
    bool ready = streams->sockets != NULL;
    for (size_t i = 0; ready && i < KVR_COUNT(NUMBERS); i++) {
        streams->signals[i] = evsignal_new(streams->base, NUMBERS[i], on_signal, streams->base);
        ready = streams->signals[i] && event_add(streams->signals[i], NULL) == 0;
    }
    return ready ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory or descriptors");
}

void kvr_streams_close(kvr_streams *streams) {
    for (size_t i = 0; i < KVR_COUNT(streams->signals); i++) {
        kvr_event_free(streams->signals[i]);
    }
    kvr_sockets_free(streams->sockets);
    if (streams->base) {
        event_base_free(streams->base);
    }
}

int kvr_streams_exit(const char *command, kvr_status status, const kvr_error *error) {
    if (status == KVR_EINVAL) {
        return kvr_usage_error(command, "%s", error->message);
    }
    if (status != KVR_OK) {
        kvr_log(KVR_LOG_ERROR, "%s", error->message);
    }
    return status == KVR_OK ? 0 : KVR_EXIT_FAILURE;
}
