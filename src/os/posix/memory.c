#include "os/primitives.h"
#include "os/system.h"
#include <sys/mman.h>
#include <unistd.h>

/* For an alignment, it maps that much more and cuts off both ends. */
void *mk_map_memory(int64_t bytes, int64_t alignment) {
    uint8_t *data = mmap(NULL, bytes + alignment, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) return NULL;
    if (!alignment) return data;
    int64_t before = (int64_t)(-(uintptr_t)data % alignment);
    if (before) munmap(data, before);
    munmap(data + before + bytes, alignment - before);
    return data + before;
}

void mk_unmap_memory(void *data, int64_t bytes) { munmap(data, bytes); }

int64_t mk_page_bytes(void) { return sysconf(_SC_PAGESIZE); }

int64_t mk_total_memory(void) { return sysconf(_SC_PHYS_PAGES) * mk_page_bytes(); }
