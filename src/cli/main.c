#include <signal.h>
#include <stdio.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "core/base/text.h"

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *about;
} commands[] = {
    {"serve", kvr_command_serve, "Run the router"},
    {"demo", kvr_command_demo, "Watch a router and simulated engines at work"},
    {"init", kvr_command_init, "Write a starter policy, its spec and editor stubs"},
    {"check", kvr_command_check, "Find the errors in a policy directory or a configuration"},
    {"sim", kvr_command_sim, "Compare policies on a trace, in virtual time"},
    {"tap", kvr_command_tap, "Print an engine's events, each with its verdict"},
    {"relay", kvr_command_relay, "Consolidate an engine's streams into a GPU-only one"},
};

static void print_help(FILE *out) {
    fputs("kvroute sends each LLM request to the engine that can answer it soonest.\n\n"
          "Usage: kvroute COMMAND [options]\n\nCommands:\n",
          out);
    for (size_t i = 0; i < KVR_COUNT(commands); i++) {
        fprintf(out, "  %-8s%s\n", commands[i].name, commands[i].about);
    }
    fputs("\n'kvroute COMMAND --help' lists a command's options, and 'kvroute --version' prints "
          "the version.\n",
          out);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_help(stderr);
        return KVR_EXIT_USAGE;
    }
    kvr_text word = kvr_text_of(argv[1]);
    if (kvr_text_is(word, "--help") || kvr_text_is(word, "-h") || kvr_text_is(word, "help")) {
        print_help(stdout);
        return 0;
    }
    if (kvr_text_is(word, "--version")) {
        printf("kvroute %s\n", kvr_version());
        return 0;
    }
    signal(SIGPIPE, SIG_IGN);
    const char *names[KVR_COUNT(commands)];
    for (size_t i = 0; i < KVR_COUNT(commands); i++) {
        if (kvr_text_is(word, commands[i].name)) {
            return commands[i].run(argc - 1, argv + 1);
        }
        names[i] = commands[i].name;
    }
    const char *close = kvr_text_suggest(word, names, KVR_COUNT(names));
    if (close) {
        return kvr_usage_error("", "unknown command '%s'; did you mean '%s'?", argv[1], close);
    }
    return kvr_usage_error("", "unknown %s '%s'", argv[1][0] == '-' ? "flag" : "command", argv[1]);
}
