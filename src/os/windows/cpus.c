/* A process is taken to stay in one processor group, of at most 64 CPUs, as its OpenMP does. */
#include "base/numbers.h"
#include "os/process.h"
#include "os/system.h"
#include "os/windows/win32.h"
#include <stdlib.h>

int64_t mk_last_cache_bytes(void) {
    DWORD bytes = 0;
    GetLogicalProcessorInformation(NULL, &bytes);
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION *parts = malloc(bytes);
    int64_t largest = 0;
    if (parts && GetLogicalProcessorInformation(parts, &bytes))
        for (size_t i = 0; i < bytes / sizeof *parts; i++)
            if (parts[i].Relationship == RelationCache && parts[i].Cache.Level == 3)
                largest = mk_max(largest, parts[i].Cache.Size);
    free(parts);
    return largest;
}

/* A job's cap is in ten-thousandths of the whole machine. */
int64_t mk_cpu_quota(const char *root) {
    (void)root;
    JOBOBJECT_CPU_RATE_CONTROL_INFORMATION rate = {0};
    if (!QueryInformationJobObject(NULL, JobObjectCpuRateControlInformation, &rate, sizeof rate,
                                   NULL) ||
        !(rate.ControlFlags & JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP))
        return INT64_MAX;
    int64_t cpus = GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    return mk_max(1, mk_ceil_div(rate.CpuRate * cpus, 10000));
}

/* Returns 0 if it is unknown, as it is for a process whose threads are in several groups. */
static uint64_t affinity(void) {
    DWORD_PTR process = 0;
    DWORD_PTR machine = 0;
    return GetProcessAffinityMask(GetCurrentProcess(), &process, &machine) ? process : 0;
}

int mk_allowed_cpus(void) {
    uint64_t mask = affinity();
    return mask ? __builtin_popcountll(mask) : (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

void mk_own_cpus(bool allowed[MK_LISTED_CPUS]) {
    uint64_t mask = affinity();
    for (int cpu = 0; cpu < MK_LISTED_CPUS; cpu++)
        allowed[cpu] = !mask || (cpu < 64 && mask >> cpu & 1);
}

/* Windows 10 has neither this function nor AMX. */
bool mk_request_tiles(void) {
    enum { TILE_DATA = 1 << 18 };
    BOOL(WINAPI * enable)
    (DWORD64) =
        mk_library_symbol(GetModuleHandleW(L"kernel32.dll"), "EnableProcessOptionalXStateFeatures");
    return enable && enable(TILE_DATA);
}
