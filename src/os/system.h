/* The machine's memory and CPUs, as each operating system reports and places them. */
#ifndef MK_OS_SYSTEM_H
#define MK_OS_SYSTEM_H

#include "os/file.h"
#include "os/pages.h"

/* Returns the bytes that this process could take without swapping: the least that the machine and
 * each of its cgroups have left, with their file caches counted as free, ZFS's too. `root` is ""
 * except in tests. */
int64_t mk_free_memory(const char *root);

int64_t mk_total_memory(void);

/* Returns the size of the CPU's last-level cache, or at most 0 if it is unknown. */
int64_t mk_last_cache_bytes(void);

/* Returns this process's cgroup CPU quota in whole CPUs, rounded up, or INT64_MAX if it has
 * none. */
int64_t mk_cpu_quota(const char *root);

/* Returns how many CPUs at least one of this process's threads may run on. */
int mk_allowed_cpus(void);

enum { MK_LISTED_CPUS = 1024 };

/* Marks the CPUs that the calling thread may run on, or all of them if that is unknown. */
void mk_own_cpus(bool allowed[MK_LISTED_CPUS]);

/* Returns how many more bytes `ulimit -v` lets this process map, or INT64_MAX without a limit. */
int64_t mk_address_space_left(void);

/* Interleaves untouched pages over the NUMA nodes of the allowed CPUs. It is meant for weights,
 * which all threads read. It is only a hint, and does not override a policy that the user has
 * set. */
void mk_pages_spread(struct mk_pages pages);

enum { MK_MOST_NODES = 1024 };

struct mk_nodes {
    uint64_t words[MK_MOST_NODES / 64];
};

/* The two steps of mk_pages_spread() on Linux, exposed so that they can be tested on a machine with
 * one node. */
struct mk_nodes mk_nodes_with_cpus(const char *root, struct mk_nodes among);
void mk_pages_interleave(struct mk_pages pages, const struct mk_nodes *nodes);

/* Makes `pages` exactly `bytes` long, spread over the NUMA nodes. An existing mapping is resized,
 * so that its pages need not be faulted in again. Only new pages are zero. After a failure nothing
 * is mapped. */
moekit_status mk_pages_resize(struct mk_pages *pages, int64_t bytes, moekit_error *error);

struct mk_arm_extensions {
    bool dotprod, i8mm, bf16;
};

/* This exists only on Arm, where a program must ask the system instead of the CPU. */
struct mk_arm_extensions mk_arm_extensions(void);

/* Returns whether the system lets this process use AMX's tiles. Asking affects every thread: from
 * then on, Linux refuses signal stacks that have no room for the tiles. */
bool mk_request_tiles(void);

#endif
