/* macOS has no cgroups, affinity or NUMA nodes, and no huge pages to ask for. */
#include "os/system.h"

#include "base/numbers.h"
#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysctl.h>
#include <unistd.h>

/* Returns a sysctl's value, or 0 if there is no such name. A value of four bytes fills the low
 * half. */
static int64_t number_named(const char *name) {
    int64_t number = 0;
    size_t bytes = sizeof number;
    return sysctlbyname(name, &number, &bytes, NULL, 0) == 0 ? number : 0;
}

int64_t mk_free_memory(const char *root) {
    (void)root;
    vm_statistics64_data_t pages;
    mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
    mach_port_t host = mach_host_self();
    kern_return_t status = host_statistics64(host, HOST_VM_INFO64, (host_info64_t)&pages, &count);
    mach_port_deallocate(mach_task_self(), host);
    if (status != KERN_SUCCESS) return number_named("hw.memsize");
    /* Speculative pages, which were read ahead, are counted both as free and as file-backed. */
    return ((int64_t)pages.free_count - pages.speculative_count + pages.external_page_count) *
           (int64_t)vm_kernel_page_size;
}

int64_t mk_address_space_left(void) { return INT64_MAX; }

int64_t mk_last_cache_bytes(void) {
    return mk_max(number_named("hw.l3cachesize"), number_named("hw.perflevel0.l2cachesize"));
}

int64_t mk_cpu_quota(const char *root) {
    (void)root;
    return INT64_MAX;
}

int mk_allowed_cpus(void) { return (int)mk_max(1, number_named("hw.activecpu")); }

void mk_own_cpus(bool allowed[MK_LISTED_CPUS]) {
    for (int cpu = 0, count = mk_allowed_cpus(); cpu < MK_LISTED_CPUS; cpu++)
        allowed[cpu] = cpu < count;
}

bool mk_request_tiles(void) { return false; }

#ifdef __aarch64__
struct mk_arm_extensions mk_arm_extensions(void) {
    /* Every Arm Mac has dotprod, but macOS 11 has no sysctl for it. */
    return (struct mk_arm_extensions){true, number_named("hw.optional.arm.FEAT_I8MM") != 0,
                                      number_named("hw.optional.arm.FEAT_BF16") != 0};
}
#endif

bool mk_program_path(char path[PATH_MAX]) {
    char given[PATH_MAX];
    uint32_t room = sizeof given;
    return _NSGetExecutablePath(given, &room) == 0 && realpath(given, path);
}

/* Nothing needs to know here: LLVM's OpenMP starts new workers in a child by itself. */
bool mk_is_forked_main_thread(void) { return false; }

void mk_pages_spread(struct mk_pages pages) { (void)pages; }

void mk_prefer_huge_pages(void *data, int64_t bytes) { (void)data, (void)bytes; }

/* macOS has no mremap(), so a mapping of another size is replaced. */
moekit_status mk_pages_resize(struct mk_pages *pages, int64_t bytes, moekit_error *error) {
    if (pages->bytes == bytes) return MOEKIT_OK;
    mk_pages_free(pages);
    MK_TRY(mk_pages_create(pages, bytes, "an expert", error));
    int64_t kept = mk_round_up(bytes, sysconf(_SC_PAGESIZE));
    if (kept < pages->bytes) munmap(pages->data + kept, pages->bytes - kept);
    pages->bytes = bytes;
    return MOEKIT_OK;
}

bool mk_exchange_paths(const char *one, const char *other) {
    return renamex_np(one, other, RENAME_SWAP) == 0;
}

/* There are no direct reads here. F_NOCACHE applies to every use of an open file, and opening it a
 * second time takes its path, which may name another file by now. */
int64_t mk_file_read_direct(const struct mk_file *file, int64_t offset, int64_t bytes, void *out) {
    (void)file, (void)offset, (void)bytes, (void)out;
    return 0;
}
