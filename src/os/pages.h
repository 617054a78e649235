#ifndef MK_OS_PAGES_H
#define MK_OS_PAGES_H

#include "base/arena.h"
#include "base/error.h"

enum { MK_HUGE_PAGE = 2 << 20 };

/* Zeroed anonymous memory, in huge pages where the system has them. A page takes up memory only
 * once it is touched. */
struct mk_pages {
    uint8_t *data;
    int64_t bytes;
};

moekit_status mk_pages_create(struct mk_pages *pages, int64_t bytes, const char *what,
                              moekit_error *error);

/* The same, aligned to a huge page if it is at least as large. Direct reads gain from that: a huge
 * page is one segment to the disk's driver, where small pages are hundreds. */
bool mk_pages_create_aligned(struct mk_pages *pages, int64_t bytes);

void mk_pages_free(struct mk_pages *pages);

/* Returns to the system the whole pages within a range of such memory. They stay usable. */
void mk_pages_discard(uint8_t *data, int64_t bytes);

/* Takes the arrays that `object` needs from an arena. It is called twice: first to measure them,
 * then to place them. */
typedef void mk_carve(void *object, struct mk_arena *arena);

/* Places the arrays of `object` in `pages`, which grow if they must. Their contents are not
 * kept. */
moekit_status mk_pages_carve(struct mk_pages *pages, mk_carve *carve, void *object,
                             moekit_error *error);

#endif
