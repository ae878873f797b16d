/* The configuration reader: it accepts a file, or refuses it under the file's name. */
#include "core/base/text.h"
#include "daemon/config/script.h"
#include "support/fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_config config = {0};
    kvr_error error = {0};
    bool read =
        kvr_script_read(&config, "file", (kvr_text){(const char *)data, size}, &error) == KVR_OK;
    REQUIRE(read ? !kvr_config_needs_restart(&config, &config)
                 : kvr_text_starts(kvr_text_of(error.message), "file:"));
    kvr_config_free(&config);
    return 0;
}
