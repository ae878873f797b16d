/* init.c: `kvroute init`, which writes a starter policy, its spec and what editors need. */
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "core/base/assets.h"
#include "core/base/buf.h"
#include "core/base/status.h"

static const struct {
    const char *name;
    const char *asset;
    const char *about;
} files[] = {
    {"score.lua", "src/cli/assets/init/score.lua", "the policy"},
    {"score_spec.lua", "src/cli/assets/init/score_spec.lua", "its spec"},
    {"types/kvroute.lua", "lua/kvroute/types.lua", "every field, for completion in an editor"},
    {".luarc.json", "src/cli/assets/init/luarc.json", "settings of lua-language-server"},
    {".luacheckrc", "src/cli/assets/init/luacheckrc", "settings of luacheck"},
};

static kvr_status make_parents(char *path, kvr_error *error) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) != 0 && errno != EEXIST) {
            return kvr_fail(error, KVR_EIO, "cannot make %s: %s", path, strerror(errno));
        }
        *slash = '/';
    }
    return KVR_OK;
}

/* A file that is there already is the user's, and stays as it is. */
static kvr_status write_new(const char *directory, const char *name, kvr_text content,
                            const char *about, kvr_error *error) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", directory, name) >= (int)sizeof path) {
        return kvr_fail(error, KVR_ELIMIT, "the directory's name is too long");
    }
    if (make_parents(path, error) != KVR_OK) {
        return KVR_EIO;
    }
    FILE *file = fopen(path, "wx");
    if (!file && errno == EEXIST) {
        printf("  %-19skept: it was there already\n", name);
        return KVR_OK;
    }
    bool written = file && fwrite(content.data, 1, content.size, file) == content.size;
    if ((file && fclose(file) != 0) || !written) {
        return kvr_fail(error, KVR_EIO, "cannot write %s: %s", path, strerror(errno));
    }
    printf("  %-19s%s\n", name, about);
    return KVR_OK;
}

/* The Lua modules that came with this executable, in a checkout or an installation. */
static bool find_modules(char modules[PATH_MAX]) {
    static const char *const places[] = {"../share/lua/5.1", "../lua"};
    char executable[PATH_MAX];
    const char *folder = realpath("/proc/self/exe", executable) ? dirname(executable) : NULL;
    for (size_t i = 0; folder && i < KVR_COUNT(places); i++) {
        char kit[PATH_MAX];
        snprintf(kit, sizeof kit, "%s/%s/kvroute/testing.lua", folder, places[i]);
        if (realpath(kit, modules)) {
            *strrchr(modules, '/') = '\0';
            *strrchr(modules, '/') = '\0';
            return true;
        }
    }
    return false;
}

static kvr_status write_busted_settings(const char *directory, kvr_error *error) {
    kvr_buf text = {0};
    char modules[PATH_MAX];
    kvr_buf_puts(&text, "return {\n  _all = {\n    lua = \"luajit\",\n    ROOT = { \".\" },\n");
    if (find_modules(modules)) {
        kvr_buf_printf(&text, "    lpath = [[./?.lua;%s/?.lua;%s/?/init.lua]],\n", modules,
                       modules);
    }
    kvr_buf_puts(&text, "  },\n}\n");
    kvr_status status = text.failed ? kvr_fail(error, KVR_ENOMEM, "out of memory")
                                    : write_new(directory, ".busted", kvr_buf_text(&text),
                                                "settings of busted", error);
    kvr_buf_free(&text);
    return status;
}

static kvr_status write_all(const char *directory, kvr_error *error) {
    for (size_t i = 0; i < KVR_COUNT(files); i++) {
        kvr_text content = kvr_asset_find(files[i].asset);
        kvr_status status = write_new(directory, files[i].name, content, files[i].about, error);
        if (status != KVR_OK) {
            return status;
        }
    }
    return write_busted_settings(directory, error);
}

int kvr_command_init(int argc, char **argv) {
    const char *directory = NULL;
    kvr_usage usage = {.synopsis = "init DIR",
                       .about = "Writes a starter policy, its spec and type stubs for editors. It "
                                "replaces no file.",
                       .operand_name = "DIR",
                       .operand = &directory};
    int status;
    if (!kvr_flags_parse(&usage, argc, argv, &status)) {
        return status;
    }
    if (directory[0] == '\0') {
        return kvr_usage_error("init", "DIR is empty");
    }
    kvr_error error;
    if (write_all(directory, &error) != KVR_OK) {
        fprintf(stderr, "kvroute init: %s\n", error.message);
        return KVR_EXIT_FAILURE;
    }
    printf("\nEdit %s/score.lua, then:\n"
           "  kvroute check %s\n"
           "  busted -C %s\n"
           "  kvroute sim --policies %s library:lmetric\n"
           "  kvroute serve --policies %s --worker URL\n",
           directory, directory, directory, directory, directory);
    return 0;
}
