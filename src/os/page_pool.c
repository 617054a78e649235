#include "os/page_pool.h"

#include "base/sanitizer.h"
#include <stdlib.h>

void *mk_pool_allocate(struct mk_page_pool *pool, int64_t bytes) {
    if (!pool) return malloc(bytes);
    for (int i = 0; i < MK_POOL_BUFFERS; i++) {
        struct mk_pages *pages = &pool->buffers[i];
        if (pool->in_use[i]) continue;
        if (!pages->data || pages->bytes < bytes) {
            mk_pages_free(pages);
            if (!mk_pages_create_aligned(pages, bytes)) return NULL;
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
