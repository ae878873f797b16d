#include "core/policy/unused_files.h"

#include <stdio.h>

#include "core/base/status.h"
#include "core/base/text.h"

enum { WORD_BYTES = 32, ALIKE_START = 4 };

static const char UNREAD[] = "kvroute reads no such file, and no other file requires it";

/* Indexes of kvr_hook_files. */
static const int homes[KVR_HOOK_COUNT] = {0, 1, 1, 2, 3, 3, 3};

/* A misspelling of the hook's name, or another form of it, such as "scoring". */
static bool is_named_after(const kvr_source *file, kvr_hook hook) {
    const char *name = kvr_hook_name(hook);
    kvr_text stem = {file->name, strcspn(file->name, ".")};
    char start[ALIKE_START + 1];
    snprintf(start, sizeof start, "%s", name);
    return kvr_text_suggest(stem, &name, 1) ||
           kvr_text_is_nocase((kvr_text){stem.data, KVR_MIN(stem.size, strlen(start))}, start);
}

/* Whether it has "score = function", "function score(" or "function policy.score(". */
static bool seems_to_define(const kvr_source *file, kvr_hook hook) {
    static const char *const forms[][2] = {
        {" ", " = function"}, {"{", "=function"}, {"function ", "("}, {".", "("}};
    kvr_text text = kvr_buf_text(&file->content);
    bool found = false;
    for (size_t i = 0; i < KVR_COUNT(forms); i++) {
        char form[WORD_BYTES];
        snprintf(form, sizeof form, "%s%s%s", forms[i][0], kvr_hook_name(hook), forms[i][1]);
        found = found || memmem(text.data, text.size, form, strlen(form));
    }
    return found;
}

static kvr_status check_file(const kvr_sources *sources, const kvr_source *file, bool strict,
                             kvr_error *error) {
    for (kvr_hook hook = 0; hook < KVR_HOOK_COUNT; hook++) {
        const char *home = kvr_hook_files[homes[hook]];
        bool has_home = kvr_sources_find(sources, home);
        bool defines = seems_to_define(file, hook);
        if (!has_home && (defines || is_named_after(file, hook))) {
            return kvr_fail(error, KVR_EINVAL, "%s:1: %s; did you mean %s?", file->name, UNREAD,
                            home);
        }
        if (strict && (defines || is_named_after(file, hook))) {
            return kvr_fail(error, KVR_EINVAL,
                            "%s:1: %s; `%s` belongs in %s, and a draft's name starts with '_'",
                            file->name, UNREAD, kvr_hook_name(hook), home);
        }
    }
    return KVR_OK;
}

kvr_status kvr_strays_check(const kvr_sources *sources, bool strict, kvr_error *error) {
    kvr_status status = KVR_OK;
    for (size_t i = 0; i < sources->files.count && status == KVR_OK; i++) {
        const kvr_source *file = &sources->files.items[i];
        if (!file->used && file->name[0] != '_') {
            status = check_file(sources, file, strict, error);
        }
    }
    return status;
}
