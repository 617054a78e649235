#ifndef MK_OS_PAGES_H
#define MK_OS_PAGES_H

#include "base/arena.h"
#include "base/error.h"

enum { MK_HUGE_PAGE = 2 << 20 };

/* Zeroed pages, huge ones where the system has them, that take up memory once they are touched. */
struct mk_pages {
    uint8_t *data;
    int64_t bytes;
};

moekit_status mk_pages_create(struct mk_pages *pages, int64_t bytes, const char *what,
                              moekit_error *error);
void mk_pages_free(struct mk_pages *pages);

/* Gives back the whole pages within a part of such memory. They stay usable. */
void mk_pages_discard(uint8_t *data, int64_t bytes);

/* Takes the pieces that `object` needs. It runs twice: to measure them, then to place them. */
typedef void mk_carve(void *object, struct mk_arena *arena);

/* Carves `object` out of `pages`, which grow if they must. Their contents are not kept. */
moekit_status mk_pages_carve(struct mk_pages *pages, mk_carve *carve, void *object,
                             moekit_error *error);

#endif
