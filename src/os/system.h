/* What each operating system offers in its own way: system.c for Linux, and system_macos.c. */
#ifndef MK_OS_SYSTEM_H
#define MK_OS_SYSTEM_H

#include "os/file.h"
#include "os/pages.h"
#include <limits.h>

/* Bytes that this process could take without swapping: the least that the machine and each of its
 * cgroups leave, with their file caches counted as free. `root` is "", but in tests. */
int64_t mk_free_memory(const char *root);

/* The size of the CPU's largest cache; not positive if it is unknown. */
int64_t mk_last_cache_bytes(void);

/* The CPUs' worth of time that this process's cgroups allow it, rounded up; INT64_MAX if any. */
int64_t mk_cpu_quota(const char *root);

/* How many CPUs one or another of this process's threads may run on. */
int mk_allowed_cpus(void);

enum { MK_LISTED_CPUS = 1024 };

/* Those that the calling thread may run on; all, if that is unknown. */
void mk_own_cpus(bool allowed[MK_LISTED_CPUS]);

/* Of the running program, with no links in it. */
bool mk_program_path(char path[PATH_MAX]);

/* Only a hint. */
void mk_prefer_huge_pages(void *data, int64_t bytes);

/* For weights, which all threads read: deals the pages that are not yet touched over the NUMA nodes
 * of those CPUs. It is only a hint, and yields to a policy that the user has set. */
void mk_pages_spread(struct mk_pages pages);

enum { MK_MOST_NODES = 1024 };

struct mk_nodes {
    uint64_t words[MK_MOST_NODES / 64];
};

/* Its two halves on Linux, which can be tested on one node. */
struct mk_nodes mk_nodes_with_cpus(const char *root, struct mk_nodes among);
void mk_pages_interleave(struct mk_pages pages, const struct mk_nodes *nodes);

/* Maps exactly `bytes`, spread, or moves what is mapped to that size, so that its pages need no
 * second fault. Only new pages are zero. After a failure nothing is mapped. */
moekit_status mk_pages_resize(struct mk_pages *pages, int64_t bytes, moekit_error *error);

/* Swaps two names in one step. False, with errno set, where the file system cannot. */
bool mk_exchange_paths(const char *one, const char *other);

struct mk_arm_extensions {
    bool dotprod, i8mm;
};

/* Only on Arm, where a program cannot ask the CPU. */
struct mk_arm_extensions mk_arm_extensions(void);

enum { MK_DISK_BLOCK = 4096 };

/* For direct reads, and for free(); `bytes` is a multiple of MK_HUGE_PAGE. A huge page is one piece
 * to the disk's driver, where small ones are hundreds: that tripled a virtual disk's rate. */
void *mk_direct_buffer(int64_t bytes);

/* Reads past the page cache; all three arguments are multiples of MK_DISK_BLOCK. Returns how many
 * bytes came, which is none where the file system has no such reads. */
int64_t mk_file_read_direct(const struct mk_file *file, int64_t offset, int64_t bytes, void *out);

#endif
