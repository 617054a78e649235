/* Helpers for the loops of every vector instruction set. */
#ifndef MK_KERNELS_LOOPS_H
#define MK_KERNELS_LOOPS_H

#include "kernels/kernels.h"

/* Sanitized and SIMDe builds leave the loops rolled, because they would take minutes to compile
 * otherwise. */
#if defined(MK_SANITIZED) || defined(MK_SIMDE)
#define MK_ROLLED
#define MK_UNROLL
#elif defined(__clang__) /* given a count, clang would unroll before the bounds are constant */
#define MK_UNROLL _Pragma("clang loop unroll(full)")
#else
#define MK_UNROLL _Pragma("GCC unroll 32")
#endif

MK_INLINE int mk_float_bits(enum mk_values kind) {
    if (kind == MK_FLOAT32) return 32;
    return kind == MK_FLOAT8 ? 8 : 16;
}

/* Floats have more bytes per plane than integers do, and a core has only so many reads in flight.
 * Prefetching them further ahead than this is slower. */
enum { MK_FLOAT_PREFETCH_BYTES = 256 };

/* A position in a panel's scales. */
struct mk_scale_cursor {
    const uint8_t *record;
    int64_t columns_left; /* in the current group */
};

MK_INLINE struct mk_scale_cursor mk_panel_scales(const struct mk_packed *w, int64_t panel) {
    return (struct mk_scale_cursor){w->scales + panel * w->panel_scale_bytes, w->layout.group};
}

/* `kblock` must be the first of a super-block. */
MK_INLINE struct mk_scale_cursor mk_scales_from(const struct mk_packed *w, int64_t panel,
                                                int64_t kblock) {
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    struct mk_scale_place place = mk_group_place(&w->layout, kblock * MK_KBLOCK / w->layout.group);
    cursor.record += mk_is_two_level(&w->layout) ? place.super_scales : place.scales;
    cursor.columns_left -= kblock * MK_KBLOCK % w->layout.group;
    return cursor;
}

#endif
