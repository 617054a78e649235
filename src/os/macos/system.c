/* macOS has no cgroups, affinity or NUMA nodes, and no huge pages to ask for. */
#include "os/system.h"

#include "base/numbers.h"
#include "os/primitives.h"
#include "os/process.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/sysctl.h>
#include <unistd.h>

const char mk_cuda_library[] = "libcuda.dylib";
const char mk_opencl_library[] = "/System/Library/Frameworks/OpenCL.framework/OpenCL";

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

bool mk_program_path(char path[MK_PATH_MAX]) {
    char given[MK_PATH_MAX];
    uint32_t room = sizeof given;
    return _NSGetExecutablePath(given, &room) == 0 && mk_resolve_path(given, path);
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
    int64_t kept = mk_round_up(bytes, mk_page_bytes());
    if (kept < pages->bytes) munmap(pages->data + kept, pages->bytes - kept);
    pages->bytes = bytes;
    return MOEKIT_OK;
}

/* MADV_DONTNEED frees nothing here, and after MADV_FREE the pages still count as the process's
 * until memory runs short. New pages in their place free them at once. */
void mk_discard_memory(void *data, int64_t bytes) {
    (void)mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

bool mk_exchange_paths(const char *one, const char *other) {
    return renamex_np(one, other, RENAME_SWAP) == 0;
}

/* F_NOCACHE applies to every use of an open file, so each read opens the file again. A second
 * descriptor that stayed open would take a checkpoint of many files past the limit of 256. The path
 * may name another file by now, and then the caller's buffered read takes over. */
int64_t mk_read_direct_at(int descriptor, int64_t offset, int64_t bytes, void *out) {
    char path[MK_PATH_MAX];
    int again = fcntl(descriptor, F_GETPATH, path) == 0 ? mk_open_for_reading(path) : -1;
    if (again < 0) return 0;
    struct mk_file_info first;
    struct mk_file_info second;
    bool ready = mk_descriptor_info(descriptor, &first) && mk_descriptor_info(again, &second) &&
                 mk_same_id(first.id, second.id) && fcntl(again, F_NOCACHE, 1) != -1;
    int64_t got = ready ? mk_read_at(again, offset, bytes, out) : 0;
    close(again);
    return mk_max(got, 0);
}

/* dlopen() would look for a bare name in the usual folders only, and torch's are not among them. */
void *mk_library_find(const char *name) {
    for (uint32_t i = 0; i < _dyld_image_count(); i++) {
        const char *path = _dyld_get_image_name(i);
        if (path && !strcmp(mk_base_name(path), name)) return dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    }
    return NULL;
}
