/* A report that is accepted must survive being written and read again. The same bytes also serve as
 * a store's URL. */
#include <stdlib.h>

#include "core/base/text.h"
#include "ha/shared_load/load_report.h"
#include "ha/shared_load/store_url.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check_round_trip(kvr_load_report *report) {
    kvr_buf first = {0};
    kvr_buf second = {0};
    kvr_load_report_write(report, &first);
    bool read_again = kvr_load_report_read(report, kvr_buf_text(&first));
    kvr_load_report_write(report, &second);
    if (!read_again || !kvr_text_equal(kvr_buf_text(&first), kvr_buf_text(&second))) {
        abort();
    }
    kvr_buf_free(&first);
    kvr_buf_free(&second);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text text = {(const char *)data, size};
    kvr_load_report report = {0};
    if (kvr_load_report_read(&report, text)) {
        check_round_trip(&report);
    }
    free(report.ranks.items);

    kvr_store_url url;
    char *string = kvr_text_dup(text);
    if (kvr_store_url_parse(string, &url, NULL) == KVR_OK && !url.address.host[0]) {
        abort();
    }
    free(string);
    return 0;
}
