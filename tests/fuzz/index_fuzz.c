/* Sequences of index operations, against the naive model. */
#include <stdio.h>
#include <stdlib.h>

#include "support/index_game.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    game_report report = {0};
    play_index_game(data, size, &report);
    if (report.mismatch.message[0] != '\0') {
        fprintf(stderr, "%s\n", report.mismatch.message);
        abort();
    }
    return 0;
}
