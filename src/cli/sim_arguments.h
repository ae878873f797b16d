/* sim_arguments.h: the command line of kvroute sim. */
#ifndef KVR_CLI_SIM_ARGUMENTS_H
#define KVR_CLI_SIM_ARGUMENTS_H

#include "cli/flags.h"
#include "sim/replay/study.h"
#include "sim/workload/generate.h"

/* Its strings are borrowed from `argv`. */
typedef struct {
    const char *trace;
    const char *fit;
    const char *html;
    bool json;
    kvr_words policies;
    uint64_t seed;
    double slowdown;
    kvr_chat_options chats;
    bool has_chats; /* one of their options was given */
    bool has_workers;
    bool has_cache_tokens;
    KVR_ARRAY(kvr_sim_group) groups;
    kvr_study study; /* but for its trace and its policies; its engine is not slowed yet */
} kvr_sim_arguments;

/* Returns true if the command should run; otherwise `exit_status` is set. Either way, free `to`. */
bool kvr_sim_arguments_parse(kvr_sim_arguments *to, int argc, char **argv, int *exit_status);
void kvr_sim_arguments_free(kvr_sim_arguments *arguments);

#endif
