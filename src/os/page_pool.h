/* Temporary buffers for a thread that must not call malloc().
 *
 * glibc reserves 64 MiB of address space for each thread that does. Under `ulimit -v`, a cache's
 * reader threads would then use up far more than its budget saves. */
#ifndef MK_OS_PAGE_POOL_H
#define MK_OS_PAGE_POOL_H

#include "os/pages.h"

enum { MK_POOL_BUFFERS = 5 }; /* a file window, and two buffers for each of two matrices */

/* Keeps its mappings for reuse. A zeroed one is empty. Not thread-safe. */
struct mk_page_pool {
    struct mk_pages buffers[MK_POOL_BUFFERS];
    bool in_use[MK_POOL_BUFFERS];
};

/* Returns uninitialised memory, or NULL. A buffer of at least a huge page is aligned to one. With a
 * NULL pool these two are malloc() and free(). */
void *mk_pool_allocate(struct mk_page_pool *pool, int64_t bytes);
void mk_pool_release(struct mk_page_pool *pool, void *buffer);

void mk_pool_free(struct mk_page_pool *pool);

#endif
