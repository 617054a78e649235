#ifndef MK_BASE_MEMORY_H
#define MK_BASE_MEMORY_H

#include "base/error.h"

enum { MK_CACHE_LINE = 64, MK_HUGE_PAGE = 2 << 20 };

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

/* An object of another part, and how to let go of it. */
struct mk_owner {
    void *object;
    void (*release)(void *object);
};

static inline void mk_release(struct mk_owner owner) {
    if (owner.release) owner.release(owner.object);
}

/* Cuts a buffer into aligned pieces. With no buffer it only adds up their sizes. */
struct mk_arena {
    uint8_t *data;
    int64_t used;
};

void *mk_arena_take(struct mk_arena *arena, int64_t bytes);

#define MK_TAKE(arena, type, count) ((type *)mk_arena_take(arena, (count) * (int64_t)sizeof(type)))

/* Takes the pieces that `object` needs. It runs twice: to measure them, then to place them. */
typedef void mk_carve(void *object, struct mk_arena *arena);

/* Carves `object` out of `pages`, which grow if they must. Their contents are not kept. */
moekit_status mk_pages_carve(struct mk_pages *pages, mk_carve *carve, void *object,
                             moekit_error *error);

#endif
