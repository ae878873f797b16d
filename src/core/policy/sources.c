#include "core/policy/sources.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "core/base/assets.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/policy/hook_list.h"

static const char SHIPPED[] = "default/";
static const char LIBRARY[] = "library:";
static const char LIBRARY_FOLDER[] = "library/";
static const char LIBRARY_ASSETS[] = "policies/library/";

static bool ends_with(const char *name, const char *suffix) {
    size_t size = strlen(name);
    return size >= strlen(suffix) && strcmp(name + size - strlen(suffix), suffix) == 0;
}

kvr_policy_file *kvr_policy_files_find(const kvr_policy_files *sources, const char *name) {
    for (size_t i = 0; i < sources->files.count; i++) {
        if (strcmp(sources->files.items[i].name, name) == 0) {
            return &sources->files.items[i];
        }
    }
    return NULL;
}

static kvr_text shipped(const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "policies/%s", name);
    return kvr_asset_find(path);
}

/* Takes `content` over. */
static kvr_status add(kvr_policy_files *sources, const char *name, kvr_buf content,
                      kvr_error *error) {
    kvr_policy_file file = {kvr_text_dup(kvr_text_of(name)), content, false};
    if (!file.name || content.failed || !KVR_PUSH(sources->files, file)) {
        free(file.name);
        kvr_buf_free(&content);
        return kvr_fail(error, KVR_ENOMEM, "out of memory for %s", name);
    }
    return KVR_OK;
}

static kvr_status read_file(kvr_policy_files *sources, const char *name, kvr_error *error) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", sources->directory, name);
    struct stat about;
    if (stat(path, &about) != 0) {
        return kvr_fail(error, KVR_ENOTFOUND, "%s: %s", path, strerror(errno));
    }
    if (!S_ISREG(about.st_mode)) { /* opening a pipe would wait for a writer */
        return kvr_fail(error, KVR_EINVAL, "%s: not a regular file", path);
    }
    if (sources->files.count == KVR_MAX_POLICY_FILES) {
        return kvr_fail(error, KVR_ELIMIT, "%s: a policy can have at most %d Lua files",
                        sources->directory, KVR_MAX_POLICY_FILES);
    }
    kvr_buf content = {0};
    kvr_status status = kvr_buf_read_file(&content, path, KVR_MAX_POLICY_FILE_BYTES, error);
    if (status != KVR_OK) {
        kvr_buf_free(&content);
        return status;
    }
    return add(sources, name, content, error);
}

/* The library policy that an asset belongs to, or an empty text. */
static kvr_text library_folder(const kvr_asset *asset) {
    if (!kvr_text_starts(kvr_text_of(asset->path), LIBRARY_ASSETS)) {
        return (kvr_text){0};
    }
    const char *folder = asset->path + strlen(LIBRARY_ASSETS);
    const char *end = strchr(folder, '/');
    return (kvr_text){folder, end ? (size_t)(end - folder) : 0};
}

static kvr_status refuse_library_name(const char *name, kvr_error *error) {
    kvr_error_set(error, "no policy named '%.64s' is built in; there are", name);
    kvr_text last = kvr_text_of("");
    for (size_t i = 0; error && i < kvr_asset_count; i++) {
        kvr_text folder = library_folder(&kvr_assets[i]);
        if (folder.size > 0 && !kvr_text_equal(folder, last)) {
            kvr_error_set(error, "%s%s %.*s", error->message, last.size > 0 ? "," : "",
                          KVR_TEXT_ARG(folder));
            last = folder;
        }
    }
    return KVR_ENOTFOUND;
}

static kvr_status read_library(kvr_policy_files *sources, const char *name, kvr_error *error) {
    kvr_status status = KVR_OK;
    for (size_t i = 0; i < kvr_asset_count && status == KVR_OK; i++) {
        kvr_text folder = library_folder(&kvr_assets[i]);
        if (folder.size > 0 && kvr_text_equal(folder, (kvr_text){name, strlen(name)})) {
            kvr_buf content = {0};
            kvr_buf_add(&content, kvr_assets[i].content.data, kvr_assets[i].content.size);
            status = add(sources, folder.data + folder.size + 1, content, error);
        }
    }
    return status == KVR_OK && sources->files.count == 0 ? refuse_library_name(name, error)
                                                         : status;
}

/* Also takes "score.lau", "score.LUA" and "score.lua.txt", so that they are reported. */
static bool is_wanted(const char *name) {
    const char *dot = strrchr(name, '.');
    if (name[0] == '.' || !dot || ends_with(name, "_spec.lua")) {
        return false;
    }
    return kvr_text_is_nocase(kvr_text_of(dot), ".lua") || strcmp(dot, ".lau") == 0 ||
           ends_with(name, ".lua.txt");
}

kvr_status kvr_policy_files_read(kvr_policy_files *sources, const char *directory,
                                 kvr_error *error) {
    if (kvr_text_starts(kvr_text_of(directory), LIBRARY)) {
        return read_library(sources, directory + strlen(LIBRARY), error);
    }
    sources->directory = directory;
    DIR *folder = opendir(directory);
    if (!folder) {
        return kvr_fail(error, KVR_EIO, "%s: cannot read the policy directory: %s", directory,
                        strerror(errno));
    }
    kvr_status status = KVR_OK;
    for (struct dirent *entry; status == KVR_OK && (entry = readdir(folder));) {
        if (is_wanted(entry->d_name)) {
            status = read_file(sources, entry->d_name, error);
        }
    }
    closedir(folder);
    return status;
}

void kvr_policy_files_free(kvr_policy_files *sources) {
    for (size_t i = 0; i < sources->files.count; i++) {
        free(sources->files.items[i].name);
        kvr_buf_free(&sources->files.items[i].content);
    }
    free(sources->files.items);
    *sources = (kvr_policy_files){0};
}

kvr_status kvr_policy_files_get(kvr_policy_files *sources, const char *name, kvr_text *content,
                                kvr_error *error) {
    if (sources->directory && strchr(name, '/') && !kvr_policy_files_find(sources, name)) {
        kvr_error cause;
        kvr_status status = read_file(sources, name, &cause);
        if (status != KVR_OK && status != KVR_ENOTFOUND) {
            return kvr_fail(error, status, "%s", cause.message);
        }
    }
    kvr_policy_file *file = kvr_policy_files_find(sources, name);
    *content = (kvr_text){0};
    if (file) {
        file->used = true;
        *content = kvr_buf_text(&file->content);
    } else if (kvr_text_starts(kvr_text_of(name), SHIPPED)) {
        *content = shipped(name + strlen(SHIPPED));
    } else if (kvr_text_starts(kvr_text_of(name), LIBRARY_FOLDER)) {
        *content = shipped(name);
    }
    return content->data ? KVR_OK : KVR_ENOTFOUND;
}

static uint64_t digest_file(const char *name, kvr_text content) {
    return kvr_hash(content.data, content.size, kvr_hash(name, strlen(name), 0));
}

/* A sum, so that the order of a directory's entries does not matter. */
uint64_t kvr_policy_files_digest(const kvr_policy_files *sources) {
    uint64_t digest = 0;
    for (size_t i = 0; i < sources->files.count; i++) {
        const kvr_policy_file *file = &sources->files.items[i];
        digest += digest_file(file->name, kvr_buf_text(&file->content));
    }
    for (kvr_hook_id hook = 0; hook < KVR_ALL_HOOKS; hook++) {
        const char *name = kvr_hook_list[hook].file;
        if (kvr_hook_opens_file(hook) && !kvr_policy_files_find(sources, name)) {
            digest += digest_file(name, shipped(name));
        }
    }
    return digest;
}
