/* An engine's reply or stream: what is picked from it does not depend on how it is cut. */
#include <math.h>

#include "core/base/array.h"
#include "dispatch/usage.h"
#include "support/fuzzing.h"

static kvr_usage_scan scan(kvr_text input, size_t piece, kvr_api api, bool wants_ending) {
    kvr_usage_scan usage;
    kvr_usage_start(&usage, api, wants_ending);
    for (size_t at = 0; at < input.size; at += piece) {
        kvr_usage_read(&usage, (kvr_text){input.data + at, KVR_MIN(piece, input.size - at)});
    }
    return usage;
}

static bool same_count(double a, double b) {
    return isnan(a) ? isnan(b) : a == b && a >= 0 && a < 0x1p53;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text input = {(const char *)data, size};
    kvr_stream_opens_with_failure(input);
    for (int variant = 0; variant < 2; variant++) {
        kvr_api api = variant ? KVR_API_RESPONSES : KVR_API_MESSAGES;
        kvr_usage_scan whole = scan(input, size, api, size & 1);
        kvr_usage_scan cut = scan(input, piece_size(size), api, size & 1);
        REQUIRE(same_count(whole.output_tokens, cut.output_tokens));
        REQUIRE(same_count(whole.cached_tokens, cut.cached_tokens));
        REQUIRE(same_count(kvr_usage_prompt_tokens(&whole), kvr_usage_prompt_tokens(&cut)));
        REQUIRE(whole.has_output == cut.has_output && whole.has_ending == cut.has_ending);
        REQUIRE(whole.has_error == cut.has_error && whole.id_digest == cut.id_digest);
    }
    return 0;
}
