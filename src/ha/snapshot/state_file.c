#include "ha/snapshot/state_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "core/base/status.h"

enum { SUFFIX_BYTES = 32, LOCK_TRIES = 300, LOCK_PAUSE_NS = 10 * 1000 * 1000 };

typedef struct {
    char text[PATH_MAX + SUFFIX_BYTES];
} file_name;

static file_name with_suffix(const kvr_state_file *file, const char *suffix) {
    file_name name;
    snprintf(name.text, sizeof name.text, "%s%s", file->path, suffix);
    return name;
}

static kvr_status cannot(kvr_error *error, const char *verb, const char *path) {
    return kvr_fail(error, KVR_EIO, "cannot %s %s: %s", verb, path, strerror(errno));
}

bool kvr_state_file_try_lock(const kvr_state_file *file) {
    return flock(file->lock_fd, LOCK_EX | LOCK_NB) == 0;
}

kvr_status kvr_state_file_lock(const kvr_state_file *file, kvr_error *error) {
    for (int tries = 0; tries < LOCK_TRIES; tries++) {
        if (kvr_state_file_try_lock(file)) {
            return KVR_OK;
        }
        if (errno != EWOULDBLOCK) {
            return cannot(error, "lock", file->path);
        }
        nanosleep(&(struct timespec){.tv_nsec = LOCK_PAUSE_NS}, NULL);
    }
    return kvr_fail(error, KVR_EEXIST,
                    "another kvroute uses the state file %s: give each replica its own",
                    file->path);
}

/* A rename would replace a symbolic link, not the file behind it, and would replace /dev/null. */
static kvr_status find(kvr_state_file *file, const char *path, kvr_error *error) {
    struct stat info;
    if (path[0] == '\0' || strlen(path) >= sizeof file->path) {
        return kvr_fail(error, KVR_EINVAL, "the state file's path is empty or too long");
    }
    if (stat(path, &info) != 0) {
        memcpy(file->path, path, strlen(path) + 1);
        return errno == ENOENT ? KVR_OK : cannot(error, "use the state file", path);
    }
    if (!S_ISREG(info.st_mode)) {
        return kvr_fail(error, KVR_EINVAL, "the state file %s is not a regular file", path);
    }
    return realpath(path, file->path) ? KVR_OK : cannot(error, "use the state file", path);
}

kvr_status kvr_state_file_open(kvr_state_file *file, const char *path, kvr_error *error) {
    file->lock_fd = -1;
    kvr_status status = find(file, path, error);
    if (status != KVR_OK) {
        return status;
    }
    file_name name = with_suffix(file, ".lock");
    file->lock_fd = open(name.text, O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
    return file->lock_fd >= 0 ? KVR_OK : cannot(error, "write beside the state file", path);
}

void kvr_state_file_close(kvr_state_file *file) {
    if (file->lock_fd >= 0) {
        close(file->lock_fd);
        file->lock_fd = -1;
    }
}

/* The file is always new, so that it has our mode and is no link to another. */
static kvr_status write_new(const char *path, kvr_state_fill_fn fill, void *context,
                            kvr_error *error) {
    unlink(path);
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (fd < 0) {
        return cannot(error, "create", path);
    }
    kvr_status status = fill(context, fd) && fsync(fd) == 0 ? KVR_OK : cannot(error, "write", path);
    close(fd);
    return status;
}

/* Some file systems cannot sync a directory, and say EINVAL. */
static kvr_status sync_directory(const kvr_state_file *file, kvr_error *error) {
    file_name copy = with_suffix(file, "");
    const char *path = dirname(copy.text);
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) {
        return cannot(error, "open", path);
    }
    kvr_status status = fsync(fd) == 0 || errno == EINVAL ? KVR_OK : cannot(error, "sync", path);
    close(fd);
    return status;
}

kvr_status kvr_state_file_replace(const kvr_state_file *file, kvr_state_fill_fn fill, void *context,
                                  kvr_error *error) {
    file_name temporary = with_suffix(file, ".tmp");
    kvr_status status = write_new(temporary.text, fill, context, error);
    if (status == KVR_OK && rename(temporary.text, file->path) != 0) {
        status = cannot(error, "replace", file->path);
    }
    if (status != KVR_OK) {
        unlink(temporary.text);
        return status;
    }
    return sync_directory(file, error);
}

kvr_status kvr_state_file_set_aside(const kvr_state_file *file, kvr_buf *new_path,
                                    kvr_error *error) {
    file_name name;
    struct stat info;
    unsigned number = 0;
    do {
        snprintf(name.text, sizeof name.text, "%s.unreadable-%u", file->path, ++number);
    } while (lstat(name.text, &info) == 0);
    if (rename(file->path, name.text) != 0) {
        return cannot(error, "set aside the unreadable", file->path);
    }
    kvr_buf_puts(new_path, name.text);
    return KVR_OK;
}
