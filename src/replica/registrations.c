#include "replica/registrations.h"

#include "base/hash.h"
#include "base/log.h"

/* False if memory ran out. */
static bool visit_all(const kvr_fleet *fleet, bool declared_too,
                      void (*visit)(void *context, const kvr_saved_registration *saved),
                      void *context) {
    kvr_buf json = {0};
    for (size_t i = 0; i < kvr_fleet_count(fleet); i++) {
        const kvr_instance *instance = kvr_fleet_at(fleet, i);
        for (size_t j = 0; j < instance->specs.count; j++) {
            kvr_spec spec = *instance->specs.items[j];
            bool declared = spec.origin != KVR_ORIGIN_API;
            if (declared_too || !declared) {
                spec.drain = instance->draining;
                json.size = 0;
                kvr_spec_write_json(&spec, &json);
                visit(context, &(kvr_saved_registration){declared, kvr_buf_text(&json)});
            }
        }
    }
    bool ok = !json.failed;
    kvr_buf_free(&json);
    return ok;
}

static void put_one(void *writer, const kvr_saved_registration *saved) {
    kvr_snapshot_put_registration(writer, saved);
}

void kvr_registrations_put(const kvr_fleet *fleet, kvr_snapshot_writer *writer) {
    if (!visit_all(fleet, true, put_one, writer)) {
        writer->failed = true;
    }
}

static void digest_one(void *context, const kvr_saved_registration *saved) {
    uint64_t *digest = context;
    *digest = kvr_hash(saved->json.data, saved->json.size, *digest);
}

uint64_t kvr_registrations_digest(const kvr_fleet *fleet) {
    uint64_t digest = 0;
    visit_all(fleet, false, digest_one, &digest);
    return digest;
}

static kvr_status restore_one(kvr_fleet *fleet, kvr_text json, kvr_error *error) {
    kvr_spec spec = {.origin = KVR_ORIGIN_API};
    kvr_status status = kvr_spec_read_json(&spec, json, error);
    if (status == KVR_OK) {
        status = kvr_fleet_add(fleet, &spec, error);
    }
    kvr_spec_free(&spec);
    return status;
}

void kvr_registrations_restore(kvr_fleet *fleet, const kvr_snapshot *snapshot, bool declared_too) {
    for (size_t i = 0; i < snapshot->registrations.count; i++) {
        const kvr_saved_registration *saved = &snapshot->registrations.items[i];
        if (saved->declared && !declared_too) {
            continue;
        }
        kvr_error error;
        kvr_status status = restore_one(fleet, saved->json, &error);
        if (status != KVR_OK && status != KVR_EEXIST) {
            kvr_log(KVR_LOG_WARN, "skipped a saved registration; register it again: %s",
                    error.message);
        }
    }
}
