/* Up to MK_FEW_TOKENS tokens multiply the codes as they are unpacked. */
#ifndef MK_KERNELS_VECTOR_INTEGER_FEW_H
#define MK_KERNELS_VECTOR_INTEGER_FEW_H

#include "kernels/vector/integer_tile.h"

MK_INLINE void multiply_packed(struct tile tile, const struct mk_packed *w, int64_t panel,
                               const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    struct block block;
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    float zero = w->layout.zero + (float)value_bias(&w->layout);
    begin_panel(w, &block, tokens, sums);
    for (int64_t step = 0; step < w->steps; step += MK_SUPER_STEPS) {
        begin_block(tile, w, panel, step, zero, &cursor, &block);
#define PACKED_TILE(n) (tile.tokens = (n), multiply_tile(tile, &block, x, sums))
        MK_SWITCH_TILE(tokens, 1, MK_FEW_TOKENS, PACKED_TILE)
    }
}

#ifdef MK_ROLLED
static void multiply_few(const struct mk_packed *w, int64_t panel, const void *const *x,
                         int64_t tokens, mk_panel_sums *sums) {
    multiply_packed(tile_for(mk_codings[w->coding]), w, panel, x, tokens, sums);
}
#else
#define DEFINE_FEW(name, two_level, ...)                                                           \
    static void few_##name(const struct mk_packed *w, int64_t panel, const void *const *x,         \
                           int64_t tokens, mk_panel_sums *sums) {                                  \
        multiply_packed(tile_for((struct mk_coding){__VA_ARGS__, two_level}), w, panel, x, tokens, \
                        sums);                                                                     \
    }
#define DEFINE_ONE_LEVEL(name, ...) DEFINE_FEW(name, false, __VA_ARGS__)
#define DEFINE_TWO_LEVEL(name, ...) DEFINE_FEW(name, true, __VA_ARGS__)
MK_ONE_LEVEL_CODINGS(DEFINE_ONE_LEVEL)
MK_TWO_LEVEL_CODINGS(DEFINE_TWO_LEVEL)

static void multiply_few(const struct mk_packed *w, int64_t panel, const void *const *x,
                         int64_t tokens, mk_panel_sums *sums) {
#define LIST_FEW(name, ...) few_##name,
    static mk_panel_kernel *const kernels[MK_CODING_COUNT] = {MK_ONE_LEVEL_CODINGS(LIST_FEW)
                                                                  MK_TWO_LEVEL_CODINGS(LIST_FEW)};
    kernels[w->coding](w, panel, x, tokens, sums);
}
#endif

#endif
