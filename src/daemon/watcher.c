#include "daemon/watcher.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/base/hash.h"
#include "core/base/status.h"
#include "core/base/timer.h"

enum {
    POLL_NS = 100 * 1000 * 1000,
    MOST_UNSETTLED_POLLS = 4, /* a file that never stops changing is loaded all the same */
    MOST_DEPTH = 3,
    MOST_ENTRIES = 4096
};

enum { STAMP_UNKNOWN, STAMP_ABSENT, STAMP_PIPE, STAMP_EMPTY };

typedef struct {
    char *path;
    uint64_t loaded;
    uint64_t seen;
    unsigned unsettled_polls;
} watch;

struct kvr_watcher {
    kvr_watcher_options options;
    int wake_fd;
    struct event *wake;
    pthread_t thread;
    watch watches[KVR_RELOAD_TARGET_COUNT]; /* the thread's own */
    kvr_reload reload; /* the loop's while `delivering`, and else the thread's */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    uint64_t asked;
    bool delivering;
    bool stopping;
};

static uint64_t stamp_file(const char *name, const struct stat *file) {
    int64_t facts[] = {(int64_t)file->st_dev, (int64_t)file->st_ino, file->st_size,
                       file->st_mtim.tv_sec,  file->st_mtim.tv_nsec, file->st_ctim.tv_sec,
                       file->st_ctim.tv_nsec};
    return kvr_hash(name, strlen(name), kvr_hash(facts, sizeof facts, 0));
}

/* A policy loads neither its specs nor an editor's droppings, so those are no edits. */
static bool is_policy_file(const char *name) {
    size_t size = strlen(name);
    return name[0] != '.' && size > 4 && strcmp(name + size - 4, ".lua") == 0 &&
           (size < 9 || strcmp(name + size - 9, "_spec.lua") != 0);
}

typedef struct {
    uint64_t sum; /* entries come in no order */
    unsigned entries;
    bool blind; /* descriptors or memory ran out, which says nothing about the files */
} survey;

static DIR *open_directory(int parent, const char *path, survey *found) {
    int fd = openat(parent, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *directory = fd >= 0 ? fdopendir(fd) : NULL;
    if (!directory) {
        found->blind |= errno == EMFILE || errno == ENFILE || errno == ENOMEM;
        found->sum++;
        if (fd >= 0) {
            close(fd);
        }
    }
    return directory;
}

/* Files come before folders, so that a huge folder cannot crowd out the hooks beside it. */
static void survey_directory(int parent, const char *path, unsigned depth, survey *found) {
    DIR *directory = open_directory(parent, path, found);
    if (!directory) {
        return;
    }
    struct stat file;
    for (struct dirent *entry; (entry = readdir(directory));) {
        found->entries++;
        if (is_policy_file(entry->d_name) &&
            fstatat(dirfd(directory), entry->d_name, &file, 0) == 0) {
            found->sum += stamp_file(entry->d_name, &file);
        }
    }
    rewinddir(directory);
    for (struct dirent *entry;
         depth < MOST_DEPTH && found->entries < MOST_ENTRIES && (entry = readdir(directory));) {
        if (entry->d_name[0] != '.' && entry->d_type != DT_REG &&
            fstatat(dirfd(directory), entry->d_name, &file, 0) == 0 && S_ISDIR(file.st_mode)) {
            survey_directory(dirfd(directory), entry->d_name, depth + 1, found);
        }
    }
    closedir(directory);
}

uint64_t kvr_watcher_stamp(const char *path) {
    struct stat file;
    if (!path || stat(path, &file) != 0) {
        return STAMP_ABSENT;
    }
    if (!S_ISDIR(file.st_mode)) {
        return S_ISREG(file.st_mode) ? stamp_file(path, &file) : STAMP_PIPE;
    }
    survey found = {.sum = STAMP_EMPTY};
    survey_directory(AT_FDCWD, path, 1, &found);
    return found.blind ? STAMP_UNKNOWN : found.sum;
}

/* An edit is loaded once it has stood for one poll, so that a half-written file is not. */
static bool is_due(watch *target, bool asked) {
    uint64_t stamp = kvr_watcher_stamp(target->path);
    if (stamp == STAMP_PIPE || (stamp == STAMP_UNKNOWN && !asked)) { /* a pipe is read only once */
        return false;
    }
    bool settled = stamp == target->seen || ++target->unsettled_polls >= MOST_UNSETTLED_POLLS;
    target->seen = stamp;
    if (!asked && (stamp == target->loaded || !settled)) {
        return false;
    }
    *target = (watch){.path = target->path, .loaded = stamp, .seen = stamp};
    return true;
}

static void discard(kvr_reload *reload) {
    for (kvr_reload_target target = 0; target < KVR_RELOAD_TARGET_COUNT; target++) {
        kvr_policy_free(reload->targets[target].policy);
        kvr_keys_free(reload->targets[target].keys);
        kvr_config_free(&reload->targets[target].config);
        reload->targets[target] = (kvr_loaded){0};
    }
}

static bool load(const kvr_watcher_options *options, kvr_reload_target target, kvr_loaded *loaded) {
    if (target == KVR_RELOAD_CONFIG) {
        return kvr_config_load(&loaded->config, options->origin, &loaded->error) == KVR_OK;
    }
    if (target == KVR_RELOAD_KEYS) {
        loaded->keys = kvr_keys_load(loaded->path, &loaded->error);
        return loaded->keys;
    }
    if (target == KVR_RELOAD_SHADOW && !loaded->path) {
        return true;
    }
    loaded->policy = kvr_policy_load(loaded->path, &options->policy, &loaded->error);
    return loaded->policy;
}

/* Has `target` watch `path`, which may be NULL. True if that is a change. */
static bool follow(watch *target, const char *path) {
    char *copy = path && !kvr_same_string(target->path, path) ? strdup(path) : NULL;
    if (!copy && (path || !target->path)) {
        return false;
    }
    free(target->path);
    uint64_t stamp = kvr_watcher_stamp(copy);
    *target = (watch){.path = copy, .loaded = stamp, .seen = stamp};
    return true;
}

static bool load_if_due(kvr_watcher *watcher, kvr_reload_target target, bool asked, bool moved) {
    watch *watched = &watcher->watches[target];
    kvr_loaded *loaded = &watcher->reload.targets[target];
    loaded->path = watched->path;
    loaded->tried = moved || (watched->path && is_due(watched, asked));
    loaded->ok = loaded->tried && load(&watcher->options, target, loaded);
    return loaded->tried;
}

/* The configuration comes first, since it names the policies. */
static bool load_edits(kvr_watcher *watcher, bool asked) {
    const kvr_loaded *fresh = &watcher->reload.targets[KVR_RELOAD_CONFIG];
    bool any = load_if_due(watcher, KVR_RELOAD_CONFIG, asked, false);
    bool moved = fresh->ok && follow(&watcher->watches[KVR_RELOAD_POLICY], fresh->config.policies);
    any |= load_if_due(watcher, KVR_RELOAD_POLICY, asked, moved);
    moved = fresh->ok && follow(&watcher->watches[KVR_RELOAD_SHADOW], fresh->config.shadow);
    any |= load_if_due(watcher, KVR_RELOAD_SHADOW, asked, moved);
    any |= load_if_due(watcher, KVR_RELOAD_KEYS, asked, false);
    return any || asked;
}

/* Returns with the lock held: false to stop, and true for the next poll. */
static bool wait_for_turn(kvr_watcher *watcher) {
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + POLL_NS) / 1000000000;
    deadline.tv_nsec = (deadline.tv_nsec + POLL_NS) % 1000000000;
    for (bool late = false; !watcher->stopping;) {
        if (watcher->delivering) {
            pthread_cond_wait(&watcher->changed, &watcher->lock);
        } else if (late || watcher->asked != watcher->reload.serial) {
            return true;
        } else {
            late = pthread_cond_clockwait(&watcher->changed, &watcher->lock, CLOCK_MONOTONIC,
                                          &deadline) == ETIMEDOUT;
        }
    }
    return false;
}

static void *run_thread(void *context) {
    kvr_watcher *watcher = context;
    kvr_watchdog_arm();
    pthread_mutex_lock(&watcher->lock);
    while (wait_for_turn(watcher)) {
        bool asked = watcher->asked != watcher->reload.serial;
        watcher->reload.serial = watcher->asked;
        pthread_mutex_unlock(&watcher->lock);
        discard(&watcher->reload);
        bool any = load_edits(watcher, asked);
        pthread_mutex_lock(&watcher->lock);
        watcher->delivering = any;
        if (any) {
            eventfd_write(watcher->wake_fd, 1);
        }
    }
    pthread_mutex_unlock(&watcher->lock);
    kvr_watchdog_disarm();
    return NULL;
}

/* The descriptor stays readable, and so brings the loop back here, until the reload is done. */
static void on_wake(evutil_socket_t fd, short what, void *context) {
    (void)what;
    kvr_watcher *watcher = context;
    /* The thread is idle until `delivering` ends, but taking the lock makes its writes visible. */
    pthread_mutex_lock(&watcher->lock);
    pthread_mutex_unlock(&watcher->lock);
    if (watcher->options.on_reload(watcher->options.context, &watcher->reload)) {
        return;
    }
    eventfd_t count;
    eventfd_read(fd, &count);
    pthread_mutex_lock(&watcher->lock);
    watcher->delivering = false;
    pthread_cond_signal(&watcher->changed);
    pthread_mutex_unlock(&watcher->lock);
}

static void release(kvr_watcher *watcher) {
    kvr_event_free(watcher->wake);
    if (watcher->wake_fd >= 0) {
        close(watcher->wake_fd);
    }
    discard(&watcher->reload);
    for (kvr_reload_target target = 0; target < KVR_RELOAD_TARGET_COUNT; target++) {
        free(watcher->watches[target].path);
    }
    free(watcher);
}

kvr_watcher *kvr_watcher_new(const kvr_watcher_options *options, kvr_error *error) {
    kvr_watcher *watcher = malloc(sizeof *watcher);
    if (!watcher) {
        kvr_error_set(error, "out of memory");
        return NULL;
    }
    *watcher = (kvr_watcher){.options = *options,
                             .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                             .lock = PTHREAD_MUTEX_INITIALIZER,
                             .changed = PTHREAD_COND_INITIALIZER};
    bool ok = watcher->wake_fd >= 0;
    for (kvr_reload_target target = 0; target < KVR_RELOAD_TARGET_COUNT; target++) {
        const char *path = options->paths[target];
        uint64_t stamp = options->stamps[target];
        watcher->watches[target] = (watch){path ? strdup(path) : NULL, stamp, stamp, 0};
        ok = ok && (!path || watcher->watches[target].path);
    }
    if (ok) {
        watcher->wake =
            event_new(options->base, watcher->wake_fd, EV_READ | EV_PERSIST, on_wake, watcher);
    }
    if (!watcher->wake || event_add(watcher->wake, NULL) != 0 ||
        pthread_create(&watcher->thread, NULL, run_thread, watcher) != 0) {
        kvr_error_set(error, "cannot start watching for edits: out of descriptors or threads");
        release(watcher);
        return NULL;
    }
    return watcher;
}

void kvr_watcher_free(kvr_watcher *watcher) {
    if (!watcher) {
        return;
    }
    pthread_mutex_lock(&watcher->lock);
    watcher->stopping = true;
    pthread_cond_signal(&watcher->changed);
    pthread_mutex_unlock(&watcher->lock);
    pthread_join(watcher->thread, NULL);
    release(watcher);
}

uint64_t kvr_watcher_ask(kvr_watcher *watcher) {
    pthread_mutex_lock(&watcher->lock);
    uint64_t serial = ++watcher->asked;
    pthread_cond_signal(&watcher->changed);
    pthread_mutex_unlock(&watcher->lock);
    return serial;
}
