/* Windows promises memory when it is mapped, from what its RAM and page file have together. A page
 * still takes up RAM only once it is touched. Huge pages need a privilege that users lack. */
#include "base/numbers.h"
#include "os/primitives.h"
#include "os/system.h"
#include "os/windows/win32.h"
#include <psapi.h>

/* For an alignment, it reserves that much more address space and uses a part of it. */
void *mk_map_memory(int64_t bytes, int64_t alignment) {
    if (!alignment) return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    uint8_t *reserved = VirtualAlloc(NULL, bytes + alignment, MEM_RESERVE, PAGE_NOACCESS);
    if (!reserved) return NULL;
    void *data = VirtualAlloc(reserved + -(uintptr_t)reserved % alignment, bytes, MEM_COMMIT,
                              PAGE_READWRITE);
    if (!data) VirtualFree(reserved, 0, MEM_RELEASE);
    return data;
}

void mk_unmap_memory(void *data, int64_t bytes) {
    (void)bytes;
    MEMORY_BASIC_INFORMATION region;
    if (VirtualQuery(data, &region, sizeof region))
        VirtualFree(region.AllocationBase, 0, MEM_RELEASE);
}

/* The reset says that the contents need not be kept. Unlocking pages that are not locked takes
 * them out of the working set at once. */
void mk_discard_memory(void *data, int64_t bytes) {
    VirtualAlloc(data, bytes, MEM_RESET, PAGE_READWRITE);
    VirtualUnlock(data, bytes);
}

int64_t mk_page_bytes(void) { return 4096; }

void mk_prefer_huge_pages(void *data, int64_t bytes) { (void)data, (void)bytes; }

void mk_pages_spread(struct mk_pages pages) { (void)pages; }

/* A mapping cannot be resized, so one of another size is replaced. */
moekit_status mk_pages_resize(struct mk_pages *pages, int64_t bytes, moekit_error *error) {
    if (pages->bytes == bytes) return MOEKIT_OK;
    mk_pages_free(pages);
    uint8_t *data = mk_map_memory(bytes, 0);
    if (!data) return mk_fail_memory(error, "an expert");
    *pages = (struct mk_pages){data, bytes};
    return MOEKIT_OK;
}

static MEMORYSTATUSEX memory_status(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    GlobalMemoryStatusEx(&status);
    return status;
}

int64_t mk_total_memory(void) { return (int64_t)memory_status().ullTotalPhys; }

/* A job is Windows' counterpart of a cgroup. Only this process's use of it is known. */
static int64_t left_in_job(void) {
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION job = {0};
    PROCESS_MEMORY_COUNTERS own;
    if (!QueryInformationJobObject(NULL, JobObjectExtendedLimitInformation, &job, sizeof job,
                                   NULL) ||
        !GetProcessMemoryInfo(GetCurrentProcess(), &own, sizeof own))
        return INT64_MAX;
    DWORD limits = job.BasicLimitInformation.LimitFlags;
    int64_t limit = limits & JOB_OBJECT_LIMIT_JOB_MEMORY ? (int64_t)job.JobMemoryLimit : INT64_MAX;
    if (limits & JOB_OBJECT_LIMIT_PROCESS_MEMORY)
        limit = mk_min(limit, (int64_t)job.ProcessMemoryLimit);
    return mk_max(0, limit - (int64_t)own.PagefileUsage);
}

/* The file cache counts as available. Other programs may have been promised the rest. */
int64_t mk_free_memory(const char *root) {
    (void)root;
    MEMORYSTATUSEX status = memory_status();
    return mk_min(mk_min((int64_t)status.ullAvailPhys, (int64_t)status.ullAvailPageFile),
                  left_in_job());
}

int64_t mk_address_space_left(void) { return INT64_MAX; }
