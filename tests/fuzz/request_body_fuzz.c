/* A client's body, or its path: what routing takes from it is bounded, and is what a JSON library
 * finds there. */
#include <jansson.h>

#include "core/base/bounds.h"
#include "core/base/text.h"
#include "dispatch/request_body.h"
#include "support/fuzzing.h"

static bool is_within(kvr_text part, kvr_text whole) {
    return part.data >= whole.data && part.size <= whole.size &&
           part.data + part.size <= whole.data + whole.size;
}

static void check_name(kvr_text found, const json_t *body, const char *field) {
    const json_t *value = json_object_get(body, field);
    REQUIRE(kvr_text_equal(found, (kvr_text){json_string_value(value), json_string_length(value)}));
}

static void check_body(kvr_text body, kvr_api api, const json_t *parsed) {
    kvr_request_body read = {0};
    kvr_error error = {0};
    kvr_status status = kvr_request_body_read(&read, api, body, &error);
    REQUIRE(status == KVR_OK || error.message[0]);
    REQUIRE(read.model.size <= KVR_MAX_NAME_BYTES && read.cache_salt.size <= KVR_MAX_NAME_BYTES);
    for (size_t i = 0; i < read.texts.count; i++) {
        REQUIRE(read.texts.items[i].size > 0 && is_within(read.texts.items[i], body));
    }
    for (size_t i = 0; i < read.pieces.count; i++) {
        REQUIRE(is_within(read.pieces.items[i].text, body));
    }
    for (size_t i = 0; i < read.members.count; i++) {
        const kvr_body_member *member = &read.members.items[i];
        REQUIRE(is_within(member->whole, body) && is_within(member->value, member->whole));
        REQUIRE(!json_is_object(parsed) ||
                json_object_getn(parsed, member->name.data, member->name.size));
    }
    if (json_is_object(parsed) && status == KVR_OK) {
        check_name(read.model, parsed, "model");
        check_name(read.cache_salt, parsed, "cache_salt");
    } else if (json_is_object(parsed) && body.size <= KVR_MAX_NAME_BYTES) {
        REQUIRE(status == KVR_ELIMIT);
    }
    kvr_request_body_hash(&read, 0);
    kvr_request_body_free(&read);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text input = {(const char *)data, size};
    json_t *parsed =
        memchr(data, 0, size) ? NULL : json_loadb(input.data, size, JSON_REJECT_DUPLICATES, NULL);
    for (kvr_api api = 0; api <= KVR_API_BY_LOAD; api++) {
        check_body(input, api, parsed);
    }
    json_decref(parsed);

    kvr_request_body form = {0};
    kvr_request_body_read_form(&form, input);
    REQUIRE(!form.model.data || is_within(form.model, input));
    kvr_text response_id;
    if (kvr_path_find(input, &response_id)) {
        REQUIRE(!memchr(data, '.', size) && !memchr(data, '%', size));
    }
    return 0;
}
