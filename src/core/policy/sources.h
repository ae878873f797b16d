/* sources.h: the files of a policy directory. They are read once and kept, so that a policy can be
 * restarted as it was loaded, with no disk access. */
#ifndef KVR_CORE_POLICY_SOURCES_H
#define KVR_CORE_POLICY_SOURCES_H

#include "core/base/array.h"
#include "core/base/buf.h"

enum { KVR_MAX_POLICY_FILES = 256, KVR_MAX_POLICY_FILE_BYTES = 1 << 20 };

typedef struct {
    char *name; /* from the directory, such as "score.lua" or "lib/cost.lua" */
    kvr_buf content;
    bool used;
} kvr_policy_file;

/* Zeroed, it has no file. */
typedef struct {
    const char *directory; /* borrowed. Set it to NULL to end reading from subfolders */
    KVR_ARRAY(kvr_policy_file) files;
} kvr_policy_files;

/* Reads the directory's Lua files, but for specs and hidden ones. "library:NAME" is the
 * built-in policies/library/NAME. Free `sources` either way. */
kvr_status kvr_policy_files_read(kvr_policy_files *sources, const char *directory,
                                 kvr_error *error);
void kvr_policy_files_free(kvr_policy_files *sources);

/* NULL if it has not been read. */
kvr_policy_file *kvr_policy_files_find(const kvr_policy_files *sources, const char *name);

/* Marks a file as used and returns its text. A subfolder's files are read when first asked for.
 * "default/NAME" and "library/..." are otherwise the shipped files. KVR_ENOTFOUND leaves `error`
 * alone. */
kvr_status kvr_policy_files_get(kvr_policy_files *sources, const char *name, kvr_text *content,
                                kvr_error *error);

/* Covers the shipped files too, since they fill in for what is missing. */
uint64_t kvr_policy_files_digest(const kvr_policy_files *sources);

#endif
