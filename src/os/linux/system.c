#include "os/system.h"

#include "base/numbers.h"
#include "base/sanitizer.h"
#include "os/primitives.h"
#include "os/process.h"
#include <ctype.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

const char mk_cuda_library[] = "libcuda.so.1";
const char mk_opencl_library[] = "libOpenCL.so.1";

static FILE *open_in(const char *folder, const char *name) {
    char path[2 * MK_PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "re");
}

/* Returns the number after `key` at the start of a line, or -1 if there is none, as for a limit of
 * "max". */
static int64_t read_number(const char *folder, const char *name, const char *key) {
    FILE *file = open_in(folder, name);
    if (!file) return -1;
    int64_t value = -1;
    char line[256];
    while (value < 0 && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        char *end = NULL;
        int64_t number = strtoll(line + strlen(key), &end, 10);
        if (end > line + strlen(key)) value = number;
    }
    fclose(file);
    return value;
}

/* Returns what one cgroup allows, or INT64_MAX. A cgroup has the files of version 1 or those of
 * version 2, never both. */
typedef int64_t group_limit(const char *folder);

/* Walks from a cgroup up to the root, because any parent may have the tightest limit, and a
 * container sees its own group as the root. */
static int64_t least_upward(const char *root, const char *mount, char *group, group_limit *limit) {
    int64_t least = INT64_MAX;
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = '\0';
        char folder[MK_PATH_MAX];
        snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, mount, group);
        least = mk_min(least, limit(folder));
    }
    return least;
}

static bool is_listed(char *list, const char *name) {
    for (const char *item; (item = strsep(&list, ","));)
        if (!strcmp(item, name)) return true;
    return false;
}

/* A line is "number:controllers:group", with no controllers in version 2. */
static int64_t least_in_groups(const char *root, const char *controller, group_limit *limit) {
    int64_t least = INT64_MAX;
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups) return least;
    char line[1024];
    while (fgets(line, sizeof line, groups)) {
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group) continue;
        const char *mount = *controllers ? controller : "";
        if (is_listed(controllers, mount))
            least = mk_min(least, least_upward(root, mount, group, limit));
    }
    fclose(groups);
    return least;
}

static int64_t memory_left(const char *folder) {
    static const struct {
        const char *limit, *usage, *file_caches[2];
    } kinds[] = {
        {"memory.max", "memory.current", {"active_file ", "inactive_file "}},
        {"memory.high", "memory.current", {"active_file ", "inactive_file "}},
        {"memory.limit_in_bytes",
         "memory.usage_in_bytes",
         {"total_active_file ", "total_inactive_file "}},
    };
    int64_t left = INT64_MAX;
    for (int k = 0; k < MK_COUNT(kinds); k++) {
        int64_t limit = read_number(folder, kinds[k].limit, "");
        if (limit < 0) continue;
        int64_t used = read_number(folder, kinds[k].usage, "");
        for (int i = 0; i < 2; i++)
            used -= mk_max(0, read_number(folder, "memory.stat", kinds[k].file_caches[i]));
        left = mk_min(left, mk_max(0, limit - mk_max(0, used)));
    }
    return left;
}

/* ZFS keeps files in a cache of its own, which MemAvailable counts as used although it shrinks on
 * demand, down to `c_min`. A line holds a name padded to 31 columns, a type and the value. */
static int64_t spare_zfs_cache(const char *root) {
    static const char statistics[] = "proc/spl/kstat/zfs/arcstats";
    int64_t values[2];
    const char *const names[] = {"size", "c_min"};
    for (int i = 0; i < 2; i++) {
        char key[40];
        snprintf(key, sizeof key, "%-31s 4 ", names[i]);
        values[i] = read_number(root, statistics, key);
        if (values[i] < 0) return 0;
    }
    return mk_max(0, values[0] - values[1]);
}

int64_t mk_free_memory(const char *root) {
    int64_t kib = read_number(root, "proc/meminfo", "MemAvailable:");
    int64_t left = kib >= 0 ? (kib << 10) + spare_zfs_cache(root) : mk_total_memory();
    return mk_min(left, least_in_groups(root, "memory", memory_left));
}

int64_t mk_address_space_left(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur > INT64_MAX) return INT64_MAX;
    int64_t kib = mk_max(0, read_number("", "proc/self/status", "VmSize:"));
    return mk_max(0, (int64_t)limit.rlim_cur - (kib << 10));
}

int64_t mk_last_cache_bytes(void) { return sysconf(_SC_LEVEL3_CACHE_SIZE); }

bool mk_program_path(char path[MK_PATH_MAX]) { return mk_resolve_path("/proc/self/exe", path); }

void *mk_library_find(const char *name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

/* Returns an empty line if there is no such file. */
static char *read_line(const char *folder, const char *name, char *line, int room) {
    FILE *file = open_in(folder, name);
    if (!file || !fgets(line, room, file)) *line = '\0';
    if (file) fclose(file);
    return line;
}

bool mk_is_forked_main_thread(void) {
    enum { FLAGS_FIELD = 9, FORKED_WITHOUT_EXEC = 0x40 }; /* the kernel's PF_FORKNOEXEC */
    if (syscall(SYS_gettid) != getpid()) return false;
    char line[512];
    /* Field 2 is the program's name in parentheses, which may itself hold spaces. */
    const char *field = strrchr(read_line("", "proc/self/stat", line, sizeof line), ')');
    for (int i = 2; field && i < FLAGS_FIELD; i++) field = strchr(field + 1, ' ');
    return field && strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC;
}

static int64_t cpus_in_quota(const char *folder) {
    char line[64];
    char *rest = read_line(folder, "cpu.max", line, sizeof line);
    int64_t quota = *line ? strtoll(line, &rest, 10) : read_number(folder, "cpu.cfs_quota_us", "");
    if (quota <= 0) return INT64_MAX;
    int64_t period = *line ? strtoll(rest, NULL, 10) : read_number(folder, "cpu.cfs_period_us", "");
    return period > 0 ? (quota - 1) / period + 1 : INT64_MAX;
}

int64_t mk_cpu_quota(const char *root) { return least_in_groups(root, "cpu", cpus_in_quota); }

enum { MOST_CPUS = 8192 };

struct cpus {
    cpu_set_t sets[MOST_CPUS / CPU_SETSIZE];
};

/* Unites the affinity masks of all threads. The caller's own is not enough, because OpenMP or a
 * host may have pinned it to one CPU. */
static struct cpus allowed_cpus(void) {
    struct cpus all = {0};
    for (int place = 0; place < omp_get_num_places(); place++) {
        int ids[mk_max(1, omp_get_place_num_procs(place))];
        omp_get_place_proc_ids(place, ids);
        for (int i = 0; i < omp_get_place_num_procs(place); i++)
            CPU_SET_S(ids[i], sizeof all, all.sets);
    }
    DIR *threads = opendir("/proc/self/task");
    const struct dirent *entry = NULL;
    do {
        struct cpus own;
        pid_t thread = entry ? (pid_t)strtol(entry->d_name, NULL, 10) : 0; /* 0 is the caller */
        if (sched_getaffinity(thread, sizeof own, own.sets) == 0)
            CPU_OR_S(sizeof all, all.sets, all.sets, own.sets);
    } while (threads && (entry = readdir(threads)));
    if (threads) closedir(threads);
    return all;
}

int mk_allowed_cpus(void) {
    struct cpus cpus = allowed_cpus();
    return (int)mk_max(CPU_COUNT_S(sizeof cpus, cpus.sets), omp_get_num_procs());
}

void mk_own_cpus(bool allowed[MK_LISTED_CPUS]) {
    cpu_set_t own;
    bool known = sched_getaffinity(0, sizeof own, &own) == 0;
    for (int cpu = 0; cpu < MK_LISTED_CPUS; cpu++) allowed[cpu] = !known || CPU_ISSET(cpu, &own);
}

/* Says whether a list such as "0-3,8" has any of `cpus`. */
static bool lists_any(char *list, const struct cpus *cpus) {
    while (isdigit((unsigned char)*list)) {
        int64_t first = strtoll(list, &list, 10);
        int64_t last = *list == '-' ? strtoll(list + 1, &list, 10) : first;
        for (int64_t cpu = first; cpu <= last && cpu < MOST_CPUS; cpu++)
            if (CPU_ISSET_S(cpu, sizeof *cpus, cpus->sets)) return true;
        list += *list == ',';
    }
    return false;
}

struct mk_nodes mk_nodes_with_cpus(const char *root, struct mk_nodes among) {
    struct cpus cpus = allowed_cpus();
    for (int node = 0; node < MK_MOST_NODES; node++) {
        uint64_t bit = (uint64_t)1 << node % 64;
        if (!(among.words[node / 64] & bit)) continue;
        char name[64];
        char list[4096];
        snprintf(name, sizeof name, "sys/devices/system/node/node%d/cpulist", node);
        if (!lists_any(read_line(root, name, list, sizeof list), &cpus))
            among.words[node / 64] &= ~bit;
    }
    return among;
}

/* The NUMA system calls read one bit fewer than `maxnode` says. */
static const unsigned long node_bits = MK_MOST_NODES + 1;

static struct mk_nodes near_nodes;
static int near_node_count;

static void find_near_nodes(void) {
    if (syscall(SYS_get_mempolicy, NULL, near_nodes.words, node_bits, NULL, MPOL_F_MEMS_ALLOWED))
        return;
    near_nodes = mk_nodes_with_cpus("", near_nodes);
    for (int i = 0; i < MK_COUNT(near_nodes.words); i++)
        near_node_count += __builtin_popcountll(near_nodes.words[i]);
}

void mk_pages_interleave(struct mk_pages pages, const struct mk_nodes *nodes) {
    int policy = MPOL_DEFAULT;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) == 0 && policy == MPOL_DEFAULT)
        syscall(SYS_mbind, pages.data, pages.bytes, MPOL_INTERLEAVE, nodes->words, node_bits, 0U);
}

void mk_pages_spread(struct mk_pages pages) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_near_nodes);
    if (near_node_count > 1) mk_pages_interleave(pages, &near_nodes);
}

void mk_prefer_huge_pages(void *data, int64_t bytes) { madvise(data, bytes, MADV_HUGEPAGE); }

void mk_discard_memory(void *data, int64_t bytes) { madvise(data, bytes, MADV_DONTNEED); }

static void *map_anonymous(int64_t bytes) {
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* A disk fills huge pages several times as fast as small ones. An expert is no whole number of
 * them, and a mapping of its own would get small pages at both ends. So experts are cut, one after
 * another, from a larger mapping, and neighbours share a huge page. Each piece can be
 * resized and unmapped by itself. */
static void *map_beside_the_last(int64_t bytes) {
    enum { SMALLEST = 256 << 10, STOCK_BYTES = 128 << 20, LARGEST = STOCK_BYTES / 4, TRIES = 1000 };
    static atomic_flag busy = ATOMIC_FLAG_INIT;
    static struct mk_pages stock;
    if (bytes < SMALLEST || bytes > LARGEST || bytes % sysconf(_SC_PAGESIZE) ||
        mk_address_space_left() != INT64_MAX)
        return map_anonymous(bytes);
    /* The wait is bounded, since in a forked child the flag may be set for good. */
    for (int tries = 0; atomic_flag_test_and_set(&busy); tries++, sched_yield())
        if (tries == TRIES) return map_anonymous(bytes);
    if (stock.bytes < bytes) {
        mk_pages_free(&stock);
        void *data = map_anonymous(STOCK_BYTES);
        if (data != MAP_FAILED) {
            stock = (struct mk_pages){data, STOCK_BYTES};
            mk_prefer_huge_pages(data, STOCK_BYTES);
            mk_pages_spread(stock);
        }
    }
    uint8_t *piece = stock.data;
    if (piece)
        stock = (struct mk_pages){stock.bytes > bytes ? piece + bytes : NULL, stock.bytes - bytes};
    atomic_flag_clear(&busy);
    return piece ? piece : map_anonymous(bytes);
}

moekit_status mk_pages_resize(struct mk_pages *pages, int64_t bytes, moekit_error *error) {
    MK_UNPOISON(pages->data, pages->bytes);
    if (pages->bytes == bytes) return MOEKIT_OK;
#ifdef __SANITIZE_THREAD__
    /* ThreadSanitizer does not see mremap(), and would take an address's new use for a race. */
    mk_pages_free(pages);
#endif
    void *data = pages->data ? mremap(pages->data, pages->bytes, bytes, MREMAP_MAYMOVE)
                             : map_beside_the_last(bytes);
    if (data == MAP_FAILED) {
        mk_pages_free(pages);
        return mk_fail_memory(error, "an expert");
    }
    mk_prefer_huge_pages(data, bytes);
    *pages = (struct mk_pages){data, bytes};
    mk_pages_spread(*pages);
    return MOEKIT_OK;
}

bool mk_exchange_paths(const char *one, const char *other) {
    return renameat2(AT_FDCWD, one, AT_FDCWD, other, RENAME_EXCHANGE) == 0;
}

/* Linux refuses before 5.16, and if a thread's signal stack has no room for the tiles. */
bool mk_request_tiles(void) {
#ifdef __x86_64__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; /* old kernel headers lack these */
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

#ifdef __aarch64__
struct mk_arm_extensions mk_arm_extensions(void) {
    enum { DOTPROD = 1 << 20, I8MM = 1 << 13, BF16 = 1 << 14 }; /* old C libraries lack these */
    return (struct mk_arm_extensions){getauxval(AT_HWCAP) & DOTPROD, getauxval(AT_HWCAP2) & I8MM,
                                      getauxval(AT_HWCAP2) & BF16};
}
#endif

/* O_DIRECT belongs to a descriptor, and buffered reads use the file's own. Opening a second one for
 * each read costs microseconds, and keeps a checkpoint of many files within the limit on open
 * files. */
int64_t mk_read_direct_at(int descriptor, int64_t offset, int64_t bytes, void *out) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    int direct = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    if (direct < 0) return 0;
    int64_t got = pread(direct, out, bytes, offset);
    close(direct);
    return mk_max(got, 0);
}
