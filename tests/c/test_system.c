/* What is learnt from the system, mostly on a mock of its files. */
#include "os/system.h"
#include "support.h"
#include "threads/parallel.h"
#include <limits.h>
#include <linux/mempolicy.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char root[] = "mock-system";

static void put_file(const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/')) != NULL; *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static void free_memory_is_the_least_that_any_cgroup_leaves(void **state) {
    put_file("proc/meminfo", "MemTotal: 900 kB\nMemFree: 1 kB\nMemAvailable:   800 kB\n");
    put_file("proc/self/cgroup", "3:cpu:/a/b\n");
    put_file("sys/fs/cgroup/a/b/memory.max", "max\n");
    put_file("sys/fs/cgroup/a/memory.max", "500000\n");
    put_file("sys/fs/cgroup/a/memory.current", "300000\n");
    put_file("sys/fs/cgroup/a/memory.stat", "anon 9\ninactive_file 70000\nactive_file 30000\n");
    put_file("sys/fs/cgroup/c/memory.high", "1000\n");
    put_file("sys/fs/cgroup/c/memory.current", "2000\n");
    put_file("sys/fs/cgroup/memory/memory.limit_in_bytes", "100000\n");
    put_file("sys/fs/cgroup/memory/memory.usage_in_bytes", "50000\n");
    put_file("sys/fs/cgroup/memory/memory.stat", "active_file 1\ntotal_active_file 20000\n");
    assert_int_equal(mk_free_memory(root), 800 << 10);
    put_file("proc/self/cgroup", "0::/a/b\n");
    assert_int_equal(mk_free_memory(root), 300000);
    put_file("proc/self/cgroup", "0::/c\n");
    assert_int_equal(mk_free_memory(root), 0);
    put_file("proc/self/cgroup", "4:memory:/docker/not-visible-inside\n0::/\n");
    assert_int_equal(mk_free_memory(root), 70000);
}

static void the_cache_of_zfs_is_free_down_to_its_minimum(void **state) {
    put_file("proc/meminfo", "MemAvailable:   800 kB\n");
    put_file("proc/self/cgroup", "0::/\n");
    put_file("proc/spl/kstat/zfs/arcstats", "9 1 0x01 147 39984 5117394049 93516232418\n"
                                            "name                            type data\n"
                                            "c                               4    9000000\n"
                                            "c_min                           4    1000000\n"
                                            "c_max                           4    9900000\n"
                                            "size                            4    6000000\n"
                                            "compressed_size                 4    7\n");
    int64_t with_zfs = mk_free_memory(root);
    remove("mock-system/proc/spl/kstat/zfs/arcstats");
    assert_int_equal(with_zfs, (800 << 10) + 5000000);
}

static int64_t quota_in(const char *groups) {
    put_file("proc/self/cgroup", groups);
    return mk_cpu_quota(root);
}

static void the_quota_is_the_least_of_any_cgroup(void **state) {
    put_file("sys/fs/cgroup/a/cpu.max", "400000 100000\n");
    put_file("sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
    put_file("sys/fs/cgroup/a/b/looser/cpu.max", "800000 100000\n");
    put_file("sys/fs/cgroup/a/b/tighter/cpu.max", "75000 50000\n");
    put_file("sys/fs/cgroup/c/cpu.max", "1000 100000\n");
    put_file("sys/fs/cgroup/d/cpu.max", "100000 0\n");
    assert_int_equal(quota_in("0::/a/b\n"), 4);
    assert_int_equal(quota_in("0::/a/b/looser\n"), 4);
    assert_int_equal(quota_in("0::/a/b/tighter\n"), 2);
    assert_int_equal(quota_in("0::/c\n"), 1);
    assert_int_equal(quota_in("0::/d\n"), INT64_MAX);
    assert_int_equal(quota_in("nonsense\n0::/\n"), INT64_MAX);

    put_file("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "600000\n");
    put_file("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    put_file("sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "250000\n");
    put_file("sys/fs/cgroup/cpu/a/cpu.cfs_period_us", "100000\n");
    put_file("sys/fs/cgroup/cpu/a/b/cpu.cfs_quota_us", "-1\n");
    put_file("sys/fs/cgroup/cpu/a/b/cpu.cfs_period_us", "100000\n");
    assert_int_equal(quota_in("2:cpu,cpuacct:/a/b\n0::/\n"), 3);
    assert_int_equal(quota_in("2:cpuacct,cpu:/docker/not-visible-inside\n"), 6);
    assert_int_equal(quota_in("3:cpuset:/a\n2:cpuacct:/a\n"), INT64_MAX);
    assert_int_equal(mk_cpu_quota("no-system"), INT64_MAX);
}

/* Also run with OMP_PROC_BIND, which pins this thread but leaves the parent as it was. */
static void the_default_follows_affinity_and_openmp(void **state) {
    cpu_set_t parents;
    assert_int_equal(sched_getaffinity(getppid(), sizeof parents, &parents), 0);
    assert_int_equal(mk_allowed_cpus(), CPU_COUNT(&parents));
    omp_set_num_threads(MOEKIT_MAX_THREADS);
    assert_int_equal(mk_default_threads(), mk_min(CPU_COUNT(&parents), mk_cpu_quota("")));
    omp_set_num_threads(1);
    assert_int_equal(mk_default_threads(), 1);
}

static void nodes_without_an_allowed_cpu_are_left_out(void **state) {
    char ours[32];
    snprintf(ours, sizeof ours, "8000-8003,%d\n", sched_getcpu());
    put_file("sys/devices/system/node/node0/cpulist", "0-7999\n");
    put_file("sys/devices/system/node/node1/cpulist", "8000-8100,8191\n");
    put_file("sys/devices/system/node/node2/cpulist", "\n"); /* memory alone */
    put_file("sys/devices/system/node/node3/cpulist", ours);
    put_file("sys/devices/system/node/node65/cpulist", ours);
    struct mk_nodes nodes = mk_nodes_with_cpus(root, (struct mk_nodes){{1 | 2 | 4 | 16, 2}});
    assert_memory_equal(&nodes, (&(struct mk_nodes){{1, 2}}), sizeof nodes);
}

static int policy_at(const void *address) {
    int policy = -1;
    syscall(SYS_get_mempolicy, &policy, NULL, 0UL, address, address ? MPOL_F_ADDR : 0UL);
    return policy;
}

static void pages_are_interleaved_unless_the_user_has_a_policy(void **state) {
    if (policy_at(NULL) != MPOL_DEFAULT) skip(); /* containers may forbid these calls */
    struct mk_nodes all;
    memset(&all, 0xFF, sizeof all);
    all = mk_nodes_with_cpus("", all);
    struct mk_pages pages;
    OK(mk_pages_create(&pages, MK_HUGE_PAGE, "weights", &failure));
    assert_int_equal(syscall(SYS_set_mempolicy, MPOL_LOCAL, NULL, 0UL), 0);
    mk_pages_interleave(pages, &all);
    assert_int_equal(syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0UL), 0);
    assert_int_equal(policy_at(pages.data), MPOL_DEFAULT);
    mk_pages_interleave(pages, &all);
    assert_int_equal(policy_at(pages.data + pages.bytes - 1), MPOL_INTERLEAVE);
    mk_pages_free(&pages);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(free_memory_is_the_least_that_any_cgroup_leaves),
        TEST(the_cache_of_zfs_is_free_down_to_its_minimum),
        TEST(the_quota_is_the_least_of_any_cgroup),
        TEST(the_default_follows_affinity_and_openmp),
        TEST(nodes_without_an_allowed_cpu_are_left_out),
        TEST(pages_are_interleaved_unless_the_user_has_a_policy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
