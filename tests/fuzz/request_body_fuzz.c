/* A client's body, or its path: what routing takes from it is bounded, and is what a JSON library
 * finds there. */
#include <jansson.h>

#include "core/base/bounds.h"
#include "core/base/text.h"
#include "ports/proxy/order.h"
#include "support/fuzzing.h"

static bool is_within(kvr_text part, kvr_text whole) {
    return part.data >= whole.data && part.size <= whole.size &&
           part.data + part.size <= whole.data + whole.size;
}

static void check_name(kvr_text found, const json_t *body, const char *field) {
    const json_t *value = json_object_get(body, field);
    REQUIRE(kvr_text_equal(found, (kvr_text){json_string_value(value), json_string_length(value)}));
}

static void check_order(kvr_text body, kvr_api api, const json_t *parsed) {
    kvr_order order = {0};
    kvr_error error = {0};
    kvr_status status = kvr_order_read(&order, api, body, &error);
    REQUIRE(status == KVR_OK || error.message[0]);
    REQUIRE(order.model.size <= KVR_MAX_NAME_BYTES && order.cache_salt.size <= KVR_MAX_NAME_BYTES);
    for (size_t i = 0; i < order.texts.count; i++) {
        REQUIRE(order.texts.items[i].size > 0 && is_within(order.texts.items[i], body));
    }
    if (json_is_object(parsed) && status == KVR_OK) {
        check_name(order.model, parsed, "model");
        check_name(order.cache_salt, parsed, "cache_salt");
    } else if (json_is_object(parsed) && body.size <= KVR_MAX_NAME_BYTES) {
        REQUIRE(status == KVR_ELIMIT);
    }
    kvr_order_free(&order);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text input = {(const char *)data, size};
    json_t *parsed =
        memchr(data, 0, size) ? NULL : json_loadb(input.data, size, JSON_REJECT_DUPLICATES, NULL);
    for (kvr_api api = 0; api <= KVR_API_BY_LOAD; api++) {
        check_order(input, api, parsed);
    }
    json_decref(parsed);
    kvr_order_digest(input, 0);

    kvr_order form = {0};
    kvr_order_read_form(&form, input);
    REQUIRE(!form.model.data || is_within(form.model, input));
    kvr_text response_id;
    if (kvr_path_find(input, &response_id)) {
        REQUIRE(!memchr(data, '.', size) && !memchr(data, '%', size));
    }
    return 0;
}
