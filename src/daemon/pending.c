/* Stands in for the parts that are not built yet. Each section goes when its part arrives. */
#include "base/status.h"
#include "daemon/state.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

#if !__has_include("replica/replica.c")
kvr_status kvr_replica_check(const kvr_replica_options *options, kvr_error *error) {
    return KVR_OK;
}
kvr_replica *kvr_replica_new(const kvr_replica_options *options, kvr_error *error) {
    return (kvr_replica *)options->base;
}
void kvr_replica_start(kvr_replica *replica, bool has_workers) {
}
const char *kvr_replica_waiting_for(const kvr_replica *replica) {
    return NULL;
}
void kvr_replica_serve_snapshot(kvr_replica *replica, kvr_http_call *call,
                                const kvr_http_request *request) {
    kvr_http_abort(call);
}
void kvr_replica_write_metrics(const kvr_replica *replica, kvr_prom *prom) {
}
bool kvr_replica_save(kvr_replica *replica) {
    return true;
}
void kvr_replica_free(kvr_replica *replica) {
}
#endif

#if !__has_include("discovery/discovery.c")
kvr_status kvr_discovery_check_spec(const kvr_spec *spec, kvr_error *error) {
    return KVR_OK;
}
kvr_status kvr_discovery_check_resolver(const char *resolver, kvr_error *error) {
    return KVR_OK;
}
kvr_discovery *kvr_discovery_new(const kvr_discovery_options *options, kvr_error *error) {
    return (kvr_discovery *)options->base;
}
kvr_status kvr_discovery_update(kvr_discovery *discovery, const kvr_discovery_options *options,
                                kvr_error *error) {
    return KVR_OK;
}
bool kvr_discovery_ready(const kvr_discovery *discovery) {
    return true;
}
void kvr_discovery_write_metrics(const kvr_discovery *discovery, kvr_prom *prom) {
}
void kvr_discovery_free(kvr_discovery *discovery) {
}
#endif
