#include "base/arena.h"

#include "base/numbers.h"
#include "base/sanitizer.h"
#include <stddef.h>

/* Each piece is followed by a gap, in which AddressSanitizer catches an overrun. */
enum { GUARD_BYTES = MK_CACHE_LINE };

void *mk_arena_take(struct mk_arena *arena, int64_t bytes) {
    uint8_t *piece = arena->data ? arena->data + arena->used : NULL;
    int64_t room = mk_round_up(bytes, MK_CACHE_LINE) + GUARD_BYTES;
    arena->used += room;
    if (!piece) return NULL;
    MK_UNPOISON(piece, bytes);
    MK_POISON(piece + bytes, room - bytes);
    return piece;
}
