#include "io/loop/cpus.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/buf.h"

/* Sets as many of the two numbers as the file begins with. */
static void read_numbers(const char *folder, const char *name, double *first, double *second) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    kvr_buf text = {0};
    if (kvr_buf_read_file(&text, path, 256, NULL) == KVR_OK) {
        char *rest;
        *first = strtod(kvr_buf_string(&text), &rest);
        *second = *rest == ' ' ? strtod(rest, NULL) : *second;
    }
    kvr_buf_free(&text);
}

/* No quota is "max" in version 2, and -1 in version 1. */
static double quota_of(const char *folder) {
    double quota = 0;
    double period = 0;
    read_numbers(folder, "cpu.max", &quota, &period);
    read_numbers(folder, "cpu.cfs_quota_us", &quota, &period);
    read_numbers(folder, "cpu.cfs_period_us", &period, &period);
    return quota > 0 && period > 0 ? quota / period : INFINITY;
}

/* A line is "ID:CONTROLLERS:PATH". A container may see only the last folder, as its root. */
static double quota_of_line(const char *line, const char *root) {
    const char *controllers = line + strcspn(line, ":\n");
    const char *path = *controllers == ':' ? controllers + 1 + strcspn(controllers + 1, ":\n") : "";
    if (*path != ':') {
        return INFINITY;
    }
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/%.*s%.*s", root, (int)(path - controllers - 1),
             controllers + 1, (int)strcspn(path + 1, "\n"), path + 1);
    double quota = INFINITY;
    for (char *slash; (slash = strrchr(folder + strlen(root), '/')); *slash = '\0') {
        quota = fmin(quota, quota_of(folder));
    }
    return quota;
}

double kvr_cgroup_cpu_quota(const char *membership, const char *root) {
    double quota = INFINITY;
    for (const char *line = membership; line; line = strchr(line, '\n')) {
        line += *line == '\n';
        quota = fmin(quota, quota_of_line(line, root));
    }
    return quota;
}

unsigned kvr_usable_cpus(void) {
    cpu_set_t allowed;
    double cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : (double)sysconf(_SC_NPROCESSORS_ONLN);
    kvr_buf membership = {0};
    kvr_buf_read_file(&membership, "/proc/self/cgroup", 1 << 16, NULL);
    double quota = kvr_cgroup_cpu_quota(kvr_buf_string(&membership), "/sys/fs/cgroup");
    kvr_buf_free(&membership);
    return (unsigned)fmax(ceil(fmin(cpus, quota)), 1);
}
