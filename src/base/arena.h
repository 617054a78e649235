#ifndef MK_BASE_ARENA_H
#define MK_BASE_ARENA_H

#include <stdint.h>

enum { MK_CACHE_LINE = 64 };

/* Cuts a buffer into aligned pieces. With no buffer it only adds up their sizes. */
struct mk_arena {
    uint8_t *data;
    int64_t used;
};

void *mk_arena_take(struct mk_arena *arena, int64_t bytes);

#define MK_TAKE(arena, type, count) ((type *)mk_arena_take(arena, (count) * (int64_t)sizeof(type)))

#endif
