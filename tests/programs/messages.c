/* Writes a busy fleet's messages to standard output for as long as it is read, each after a line
 * with its size. Usage: messages RESIDENT_PROMPTS */
#include <stdio.h>
#include <stdlib.h>

#include "support/traffic.h"

int main(int argc, char **argv) {
    uint64_t resident = argc == 2 ? strtoull(argv[1], NULL, 10) : 0;
    if (resident == 0 || resident % TRAFFIC_WORKERS != 0) {
        fprintf(stderr, "usage: messages RESIDENT_PROMPTS, a multiple of %d\n", TRAFFIC_WORKERS);
        return 2;
    }
    traffic *fleet = traffic_new(TRAFFIC_DENSE);
    for (uint64_t number = 0; !ferror(stdout); number++) {
        kvr_text message = traffic_message(fleet, number, resident);
        printf("%zu\n", message.size);
        fwrite(message.data, 1, message.size, stdout);
    }
    traffic_free(fleet);
    return 0;
}
