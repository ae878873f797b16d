#include "ha/snapshot/registrations.h"

#include "core/base/hash.h"
#include "core/base/log.h"

static void put_all(const kvr_fleet *fleet, bool declared_too, kvr_buf *out) {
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
                kvr_snapshot_put_registration(
                    out, &(kvr_saved_registration){declared, kvr_buf_text(&json)});
            }
        }
    }
    out->failed |= json.failed;
    kvr_buf_free(&json);
}

void kvr_registrations_put(const kvr_fleet *fleet, kvr_buf *out) {
    put_all(fleet, true, out);
}

uint64_t kvr_registrations_digest(const kvr_fleet *fleet) {
    kvr_buf records = {0};
    put_all(fleet, false, &records);
    uint64_t digest = kvr_hash(kvr_buf_text(&records).data, records.size, 0);
    kvr_buf_free(&records);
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
