/* The GEMV path, for up to MK_GEMV_TOKENS tokens. It multiplies the codes as it unpacks them, and
 * stores none. */
#ifndef MK_KERNELS_VECTOR_INTEGER_GEMV_H
#define MK_KERNELS_VECTOR_INTEGER_GEMV_H

#include "kernels/vector/integer_tile.h"

MK_INLINE void multiply_packed(struct tile tile, const struct mk_packed *w, int64_t panel,
                               const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    struct superblock superblock;
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    float zero = w->layout.zero + (float)value_bias(&w->layout);
    begin_panel(w, &superblock, tokens, sums);
    for (int64_t kblock = 0; kblock < w->kblocks; kblock += MK_SUPER_KBLOCKS) {
        begin_superblock(tile, w, panel, kblock, zero, &cursor, &superblock);
#define PACKED_TILE(n) (tile.tokens = (n), multiply_tile(tile, &superblock, x, sums))
        MK_SWITCH_TILE(tokens, 1, MK_GEMV_TOKENS, PACKED_TILE)
    }
}

#ifdef MK_ROLLED
static void multiply_gemv(const struct mk_packed *w, int64_t panel, const void *const *x,
                          int64_t tokens, mk_panel_sums *sums) {
    multiply_packed(tile_for(mk_variants[w->variant]), w, panel, x, tokens, sums);
}
#else
#define DEFINE_GEMV(name, two_level, ...)                                                          \
    static void gemv_##name(const struct mk_packed *w, int64_t panel, const void *const *x,        \
                            int64_t tokens, mk_panel_sums *sums) {                                 \
        multiply_packed(tile_for((struct mk_variant){__VA_ARGS__, two_level}), w, panel, x,        \
                        tokens, sums);                                                             \
    }
#define DEFINE_ONE_LEVEL(name, ...) DEFINE_GEMV(name, false, __VA_ARGS__)
#define DEFINE_TWO_LEVEL(name, ...) DEFINE_GEMV(name, true, __VA_ARGS__)
MK_ONE_LEVEL_VARIANTS(DEFINE_ONE_LEVEL)
MK_TWO_LEVEL_VARIANTS(DEFINE_TWO_LEVEL)

static void multiply_gemv(const struct mk_packed *w, int64_t panel, const void *const *x,
                          int64_t tokens, mk_panel_sums *sums) {
#define LIST_GEMV(name, ...) gemv_##name,
    static mk_panel_kernel *const kernels[MK_VARIANT_COUNT] = {
        MK_ONE_LEVEL_VARIANTS(LIST_GEMV) MK_TWO_LEVEL_VARIANTS(LIST_GEMV)};
    kernels[w->variant](w, panel, x, tokens, sums);
}
#endif

#endif
