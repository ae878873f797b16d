/* An engine's reply or stream: what is picked from it does not depend on how it is cut. */
#include <math.h>

#include "core/base/array.h"
#include "core/base/text.h"
#include "dispatch/reply_scan.h"
#include "support/fuzzing.h"

static kvr_reply_scan scan(kvr_text input, size_t piece, kvr_api api) {
    kvr_reply_scan reply;
    kvr_reply_scan_start(&reply, api, 200, kvr_text_of("text/event-stream"), false);
    for (size_t at = 0; at < input.size; at += piece) {
        kvr_reply_scan_read(&reply, (kvr_text){input.data + at, KVR_MIN(piece, input.size - at)});
    }
    kvr_reply_scan_free(&reply);
    REQUIRE(reply.error_status == 0 || (reply.error_status >= 400 && reply.error_status < 600));
    return reply;
}

static bool same_count(double a, double b) {
    return isnan(a) ? isnan(b) : a == b && a >= 0 && a < 0x1p53;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text input = {(const char *)data, size};
    for (int variant = 0; variant < 2; variant++) {
        kvr_api api = variant ? KVR_API_RESPONSES : KVR_API_MESSAGES;
        kvr_usage_scan whole = scan(input, size, api).usage;
        kvr_usage_scan cut = scan(input, piece_size(size), api).usage;
        REQUIRE(same_count(whole.output_tokens, cut.output_tokens));
        REQUIRE(same_count(whole.cached_tokens, cut.cached_tokens));
        REQUIRE(same_count(kvr_usage_prompt_tokens(&whole), kvr_usage_prompt_tokens(&cut)));
        REQUIRE(whole.has_ending == cut.has_ending);
        REQUIRE(whole.has_error == cut.has_error && whole.id_digest == cut.id_digest);
    }
    return 0;
}
