#include <stdio.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "sim/demo/demo.h"

int kvr_command_demo(int argc, char **argv) {
    bool keep = false;
    const kvr_flag flags[] = {
        {"keep", NULL, "Stay up afterwards, and print a curl to try", .on = &keep},
    };
    const kvr_usage usage = {
        .synopsis = "demo [options]",
        .about =
            "Runs the router and three simulated engines on loopback, shows them at work, and\n"
            "checks what it shows. It needs no GPU and downloads nothing.",
        .flags = flags,
        .flag_count = KVR_COUNT(flags),
    };
    int status = 0;
    if (!kvr_flags_parse(&usage, argc, argv, &status)) {
        return status;
    }
    kvr_error error;
    if (kvr_demo_run(keep, &error) != KVR_OK) {
        fprintf(stderr, "kvroute demo: %s\n", error.message);
        return KVR_EXIT_FAILURE;
    }
    return 0;
}
