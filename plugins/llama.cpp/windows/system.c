#define NTDDI_VERSION 0x0A000002 /* Windows 10 of 2016, for QueryVirtualMemoryInformation() */

#include "../system.h"

#include "os/descriptor.h"
#include "os/process.h"
#include "os/windows/win32.h"
#include <psapi.h>
#include <stdatomic.h>
#include <stdlib.h>

/* The module stays loaded from now on. */
static HMODULE module_at(const void *address) {
    HMODULE module = NULL;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                       address, &module);
    return module;
}

/* Unlike dlsym(), GetProcAddress() does not go on to the libraries that a module imports. */
void *system_find_function(const void *caller, const char *name) {
    char *module = (char *)module_at(caller);
    if (!module) return NULL;
    void *function = mk_library_symbol(module, name);
    const IMAGE_NT_HEADERS *headers = (void *)(module + ((IMAGE_DOS_HEADER *)module)->e_lfanew);
    DWORD table =
        headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
    for (const IMAGE_IMPORT_DESCRIPTOR *import = (void *)(module + table);
         !function && table && import->Name; import++) {
        void *library = mk_library_find(module + import->Name);
        if (library) function = mk_library_symbol(library, name);
    }
    return function;
}

const char *system_variable(const char *name) {
    wchar_t wide_name[64], wide[MK_PATH_MAX] = L"";
    char value[3 * MK_PATH_MAX];
    if (!mk_to_utf16(name, wide_name, 64)) return NULL;
    DWORD length = GetEnvironmentVariableW(wide_name, wide, MK_PATH_MAX);
    if (length >= MK_PATH_MAX) return getenv(name); /* too long for anything, and refused later */
    return length && mk_to_utf8(wide, value, sizeof value) ? strdup(value) : NULL;
}

enum { MOST_AT_EXIT = 8 };
static void (*at_exit[MOST_AT_EXIT])(void);
static atomic_int at_exit_count;

static void run_at_exit(void) {
    for (int count = atomic_exchange(&at_exit_count, 0); count > 0;) at_exit[--count]();
}

/* A library's atexit() runs only after Windows has killed the other threads, whatever they held.
 * The program's own list runs before that, so the plug-in joins those of both C libraries too.
 */
void system_at_exit(void (*function)(void)) {
    module_at((const void *)function);
    if (at_exit_count == 0) {
        int (*old_atexit)(void (*)(void)) =
            mk_library_symbol(mk_library_find("msvcrt.dll"), "atexit");
        if (old_atexit) old_atexit(run_at_exit);
        _crt_atexit(run_at_exit);
        atexit(run_at_exit);
    }
    if (at_exit_count < MOST_AT_EXIT) at_exit[at_exit_count++] = function;
}

static bool has_magic(const char *path, const char magic[4]) {
    char start[4];
    int descriptor = mk_open_for_reading(path);
    if (descriptor < 0) return false;
    bool same = mk_read_at(descriptor, 0, 4, start) == 4 && memcmp(start, magic, 4) == 0;
    mk_close(descriptor);
    return same;
}

/* Windows documents no list of a process's handles. But they are small multiples of four, so each
 * is tried, until all have been seen and a long gap has followed. Only files on disks are asked for
 * their names, since a pipe might not answer. */
void system_visit_open_files(const char magic[4], open_file_visitor *visit, void *context) {
    enum { GAP = 256, MOST_HANDLES = 1 << 16 };
    DWORD count = 0, seen = 0, flags = 0;
    GetProcessHandleCount(GetCurrentProcess(), &count);
    for (int index = 1, last = 0; index < MOST_HANDLES && (seen < count || index < last + GAP);
         index++) {
        HANDLE handle = mk_handle_of(4 * index);
        if (!GetHandleInformation(handle, &flags)) continue;
        seen++;
        last = index;
        if (GetFileType(handle) != FILE_TYPE_DISK) continue;
        wchar_t wide[MK_PATH_MAX];
        char path[MK_PATH_MAX];
        DWORD length = GetFinalPathNameByHandleW(handle, wide, MK_PATH_MAX, 0);
        if (length && length < MK_PATH_MAX && mk_narrow_path(wide, path) && has_magic(path, magic))
            visit(path, path, context);
    }
}

/* Windows tells a view's file by name, and not its offset. llama.cpp and the plug-in map whole
 * files, so a view is taken to begin at 0, and only views of one size count as of the same file. */
static bool describe_view(uint8_t *start, size_t bytes, struct view *view) {
    wchar_t name[MK_PATH_MAX];
    DWORD length = GetMappedFileNameW(GetCurrentProcess(), start, name, MK_PATH_MAX);
    uint64_t hash = 0xCBF29CE484222325; /* FNV-1a */
    for (DWORD i = 0; i < length; i++) hash = (hash ^ name[i]) * 0x100000001B3;
    *view = (struct view){start, bytes, .file = {bytes, hash}};
    return length > 0;
}

/* VirtualQuery() looks at every page of a region, which is slow for a model. So it is asked only
 * where the quicker function, which describes a whole allocation, finds none. */
bool system_find_view(bool (*visit)(const struct view *view, void *context), void *context) {
    __typeof__(QueryVirtualMemoryInformation) *query =
        mk_library_symbol(GetModuleHandleW(L"kernelbase.dll"), "QueryVirtualMemoryInformation");
    for (uint8_t *address = NULL;;) {
        WIN32_MEMORY_REGION_INFORMATION whole;
        MEMORY_BASIC_INFORMATION part;
        if (!query ||
            !query(GetCurrentProcess(), address, MemoryRegionInfo, &whole, sizeof whole, NULL) ||
            whole.AllocationBase != address || !whole.RegionSize) {
            if (!VirtualQuery(address, &part, sizeof part)) return false;
            whole.AllocationProtect = part.AllocationBase == address ? part.AllocationProtect : 0;
            whole.RegionSize = part.RegionSize;
        }
        struct view view;
        if (whole.AllocationProtect == PAGE_READONLY &&
            describe_view(address, whole.RegionSize, &view) && visit(&view, context))
            return true;
        address += whole.RegionSize;
    }
}

void system_expect_runs(const struct view *view) { (void)view; }

size_t system_page_bytes(void) { return 4096; }

/* The first call unlocks the pages if they are locked. For pages that are not, it takes them out of
 * the working set, and reports a failure. */
void system_drop_pages(void *first, size_t bytes) {
    if (VirtualUnlock(first, bytes)) VirtualUnlock(first, bytes);
}

void *system_reserve(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE, PAGE_READWRITE);
}

bool system_commit(void *data, size_t bytes) {
    return !bytes || VirtualAlloc(data, bytes, MEM_COMMIT, PAGE_READWRITE);
}

void system_release(void *data, size_t bytes) {
    (void)bytes;
    VirtualFree(data, 0, MEM_RELEASE);
}
