#include "os/pages.h"

#include "base/numbers.h"
#include "base/sanitizer.h"
#include "os/primitives.h"

static moekit_status map(struct mk_pages *pages, int64_t bytes, bool aligned, const char *what,
                         moekit_error *error) {
    bool huge = bytes >= MK_HUGE_PAGE;
    bytes = huge ? mk_round_up(bytes, MK_HUGE_PAGE) : mk_max(bytes, 1);
    void *data = mk_map_memory(bytes, huge && aligned ? MK_HUGE_PAGE : 0);
    if (!data)
        return mk_fail(error, MOEKIT_ERR_MEMORY, "out of memory: %s needs %" PRId64 " bytes", what,
                       bytes);
    if (huge) mk_prefer_huge_pages(data, bytes);
    *pages = (struct mk_pages){data, bytes};
    return MOEKIT_OK;
}

moekit_status mk_pages_create(struct mk_pages *pages, int64_t bytes, const char *what,
                              moekit_error *error) {
    return map(pages, bytes, false, what, error);
}

bool mk_pages_create_aligned(struct mk_pages *pages, int64_t bytes) {
    return map(pages, bytes, true, "a buffer", NULL) == MOEKIT_OK;
}

void mk_pages_free(struct mk_pages *pages) {
    if (!pages->data) return;
    MK_UNPOISON(pages->data, pages->bytes);
    mk_unmap_memory(pages->data, pages->bytes);
    *pages = (struct mk_pages){0};
}

void mk_pages_discard(uint8_t *data, int64_t bytes) {
    int64_t page = mk_page_bytes();
    int64_t skipped = (int64_t)(-(uintptr_t)data % page);
    if (bytes - skipped >= page) mk_discard_memory(data + skipped, (bytes - skipped) / page * page);
}

moekit_status mk_pages_carve(struct mk_pages *pages, mk_carve *carve, void *object,
                             moekit_error *error) {
    struct mk_arena arena = {0};
    carve(object, &arena);
    if (!pages->data || arena.used > pages->bytes) {
        mk_pages_free(pages);
        MK_TRY(mk_pages_create(pages, arena.used, "scratch space", error));
    }
    arena = (struct mk_arena){.data = pages->data};
    carve(object, &arena);
    return MOEKIT_OK;
}
