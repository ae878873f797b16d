/* sources.h: the files of a policy directory. They are read once and kept, so that a policy can be
 * restarted as it was loaded, with no disk access. */
#ifndef KVR_POLICY_SOURCES_H
#define KVR_POLICY_SOURCES_H

#include "core/base/array.h"
#include "core/base/buf.h"

enum { KVR_MAX_POLICY_FILES = 256, KVR_MAX_POLICY_FILE_BYTES = 1 << 20 };
enum { KVR_HOOK_FILE_COUNT = 4 };

extern const char *const kvr_hook_files[KVR_HOOK_FILE_COUNT];

typedef struct {
    char *name; /* from the directory, such as "score.lua" or "lib/cost.lua" */
    kvr_buf content;
    bool used;
} kvr_source;

/* Zeroed, it has no file. */
typedef struct {
    const char *directory; /* borrowed. Set it to NULL to end reading from subfolders */
    KVR_ARRAY(kvr_source) files;
} kvr_sources;

/* Reads the directory's Lua files, but for specs and hidden ones. "library:NAME" is the
 * built-in policies/library/NAME. Free `sources` either way. */
kvr_status kvr_sources_read(kvr_sources *sources, const char *directory, kvr_error *error);
void kvr_sources_free(kvr_sources *sources);

/* NULL if it has not been read. */
kvr_source *kvr_sources_find(const kvr_sources *sources, const char *name);

/* Marks a file as used and returns its text. A subfolder's files are read when first asked for.
 * "default/NAME" and "library/..." are otherwise the shipped files. KVR_ENOTFOUND leaves `error`
 * alone. */
kvr_status kvr_sources_get(kvr_sources *sources, const char *name, kvr_text *content,
                           kvr_error *error);

/* Covers the shipped files too, since they fill in for what is missing. */
uint64_t kvr_sources_digest(const kvr_sources *sources);

#endif
