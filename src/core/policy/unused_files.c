#include "core/policy/unused_files.h"

#include <stdio.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/policy/hook_list.h"

enum { WORD_BYTES = 32, ALIKE_START = 4 };

static const char UNREAD[] = "kvroute reads no such file, and no other file requires it";

/* A misspelling of the hook's name, or another form of it, such as "scoring". */
static bool is_named_after(const kvr_policy_file *file, kvr_hook_id hook) {
    const char *name = kvr_hook_list[hook].name;
    kvr_text stem = {file->name, strcspn(file->name, ".")};
    char start[ALIKE_START + 1];
    snprintf(start, sizeof start, "%s", name);
    return kvr_text_suggest(stem, &name, 1) ||
           kvr_text_is_nocase((kvr_text){stem.data, KVR_MIN(stem.size, strlen(start))}, start);
}

/* Whether it has "score = function", "function score(" or "function policy.score(". */
static bool seems_to_define(const kvr_policy_file *file, kvr_hook_id hook) {
    static const char *const forms[][2] = {
        {" ", " = function"}, {"{", "=function"}, {"function ", "("}, {".", "("}};
    kvr_text text = kvr_buf_text(&file->content);
    bool found = false;
    for (size_t i = 0; i < KVR_COUNT(forms); i++) {
        char form[WORD_BYTES];
        snprintf(form, sizeof form, "%s%s%s", forms[i][0], kvr_hook_list[hook].name, forms[i][1]);
        found = found || memmem(text.data, text.size, form, strlen(form));
    }
    return found;
}

static kvr_status check_file(const kvr_policy_files *sources, const kvr_policy_file *file,
                             bool strict, kvr_error *error) {
    for (kvr_hook_id hook = 0; hook < KVR_HOOK_COUNT; hook++) {
        const char *proper = kvr_hook_list[hook].file;
        bool has_file = kvr_policy_files_find(sources, proper);
        bool defines = seems_to_define(file, hook);
        if (!has_file && (defines || is_named_after(file, hook))) {
            return kvr_fail(error, KVR_EINVAL, "%s:1: %s; did you mean %s?", file->name, UNREAD,
                            proper);
        }
        if (strict && (defines || is_named_after(file, hook))) {
            return kvr_fail(error, KVR_EINVAL,
                            "%s:1: %s; `%s` belongs in %s, and a draft's name starts with '_'",
                            file->name, UNREAD, kvr_hook_list[hook].name, proper);
        }
    }
    return KVR_OK;
}

/* The later hooks have everyday names, which a working policy's spare files may use too. So a file
 * counts only if it both defines such a hook and is named like the hook or its missing file. */
static bool seems_misnamed(const kvr_policy_files *sources, const kvr_policy_file *file,
                           kvr_error *error) {
    for (kvr_hook_id hook = KVR_HOOK_COUNT; hook < KVR_ALL_HOOKS; hook++) {
        const char *proper = kvr_hook_list[hook].file;
        if (!kvr_policy_files_find(sources, proper) && seems_to_define(file, hook) &&
            (is_named_after(file, hook) || kvr_text_suggest(kvr_text_of(file->name), &proper, 1))) {
            kvr_error_set(error, "%s:1: %s; did you mean %s?", file->name, UNREAD, proper);
            return true;
        }
    }
    return false;
}

kvr_status kvr_unused_files_check(const kvr_policy_files *sources, bool strict, kvr_error *error,
                                  kvr_error *warning) {
    kvr_status status = KVR_OK;
    for (size_t i = 0; i < sources->files.count && status == KVR_OK; i++) {
        const kvr_policy_file *file = &sources->files.items[i];
        if (!file->used && file->name[0] != '_') {
            status = check_file(sources, file, strict, error);
            if (status == KVR_OK && seems_misnamed(sources, file, strict ? error : warning)) {
                status = strict ? KVR_EINVAL : KVR_OK;
            }
        }
    }
    return status;
}
