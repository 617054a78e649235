#include "os/page_pool.h"

#include "base/sanitizer.h"
#include <stdlib.h>

/* Maps a huge page too much, and cuts off both ends. Direct reads gain from the alignment: a huge
 * page is one segment to the disk's driver, where small pages are hundreds. */
static bool map_aligned(struct mk_pages *pages, int64_t bytes) {
    int64_t slack = bytes >= MK_HUGE_PAGE ? MK_HUGE_PAGE : 0;
    struct mk_pages all;
    if (mk_pages_create(&all, bytes + slack, "a buffer", NULL) != MOEKIT_OK) return false;
    int64_t before = slack ? (int64_t)(-(uintptr_t)all.data % MK_HUGE_PAGE) : 0;
    *pages = (struct mk_pages){all.data + before, all.bytes - slack};
    if (before) mk_pages_free(&(struct mk_pages){all.data, before});
    if (slack) mk_pages_free(&(struct mk_pages){pages->data + pages->bytes, slack - before});
    return true;
}

void *mk_pool_allocate(struct mk_page_pool *pool, int64_t bytes) {
    if (!pool) return malloc(bytes);
    for (int i = 0; i < MK_POOL_BUFFERS; i++) {
        struct mk_pages *pages = &pool->buffers[i];
        if (pool->in_use[i]) continue;
        if (!pages->data || pages->bytes < bytes) {
            mk_pages_free(pages);
            if (!map_aligned(pages, bytes)) return NULL;
        }
        MK_UNPOISON(pages->data, pages->bytes);
        pool->in_use[i] = true;
        return pages->data;
    }
    return NULL;
}

void mk_pool_release(struct mk_page_pool *pool, void *buffer) {
    if (!pool) {
        free(buffer);
        return;
    }
    for (int i = 0; i < MK_POOL_BUFFERS; i++)
        if (pool->buffers[i].data == buffer) pool->in_use[i] = false;
}

void mk_pool_free(struct mk_page_pool *pool) {
    for (int i = 0; i < MK_POOL_BUFFERS; i++) mk_pages_free(&pool->buffers[i]);
    *pool = (struct mk_page_pool){0};
}
