#include "../system.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *system_find_function(const void *caller, const char *name) {
    Dl_info found;
    void *library =
        dladdr(caller, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    return dlsym(library ? library : RTLD_DEFAULT, name); /* the latter if it is the program */
}

const char *system_variable(const char *name) { return getenv(name); }

void system_expect_runs(const struct view *view) { madvise(view->start, view->bytes, MADV_NORMAL); }

size_t system_page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

void system_drop_pages(void *first, size_t bytes) {
    munlock(first, bytes);
    madvise(first, bytes, MADV_DONTNEED);
}

void *system_reserve(size_t bytes) {
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return data == MAP_FAILED ? NULL : data;
}

bool system_commit(void *data, size_t bytes) {
    (void)data, (void)bytes;
    return true;
}

void system_release(void *data, size_t bytes) { munmap(data, bytes); }
