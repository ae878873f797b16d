/* flags.h: reading a command's arguments from a table, which also gives its --help. */
#ifndef KVR_CLI_FLAGS_H
#define KVR_CLI_FLAGS_H

#include "core/base/array.h"
#include "kvroute.h"

enum { KVR_EXIT_FAILURE = 1, KVR_EXIT_USAGE = 2 };

/* Borrows its strings from `argv`. The caller frees `items`, whatever the parse returned. */
typedef KVR_ARRAY(const char *) kvr_words;

/* Set exactly one of the destinations. It keeps its value unless the flag is given. */
typedef struct {
    const char *name;  /* without its dashes */
    const char *value; /* what --help calls the value */
    const char *help;
    bool *on;
    const char **string;
    uint64_t *integer;
    double *number;   /* finite, and not negative */
    kvr_words *words; /* the flag may repeat, and takes every word up to the next flag */
} kvr_flag;

typedef struct {
    const char *synopsis; /* after "kvroute ", such as "tap ENDPOINT [options]" */
    const char *about;
    const kvr_flag *flags;
    size_t flag_count;
    const char *operand_name; /* NULL, or the name of the one argument that is no flag */
    const char **operand;
} kvr_usage;

/* `argv[0]` is the command's name. Returns true if the command should run. Otherwise it has
 * printed the help or the error, and `exit_status` is set. */
bool kvr_flags_parse(const kvr_usage *usage, int argc, char **argv, int *exit_status);

/* Prints an error in the arguments, and returns KVR_EXIT_USAGE. */
int kvr_usage_error(const char *command, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
