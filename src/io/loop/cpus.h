/* cpus.h: how many CPUs this process can keep busy. */
#ifndef KVR_IO_LOOP_CPUS_H
#define KVR_IO_LOOP_CPUS_H

/* The least of its affinity and its cgroups' quotas, rounded up. */
unsigned kvr_usable_cpus(void);

/* The tightest quota, in CPUs, of the cgroups that `membership` lists in the format of
 * /proc/self/cgroup, and of their ancestors under `root`. INFINITY if there is none. */
double kvr_cgroup_cpu_quota(const char *membership, const char *root);

#endif
