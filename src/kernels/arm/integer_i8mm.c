/* smmla multiplies two tokens by two rows over eight columns, which is twice the work of sdot. A
 * cell is therefore two tokens. Its two sum vectors hold rows 0 and 1, and rows 2 and 3, of a part,
 * each first for one token and then for the other. */
#ifndef __ARM_FEATURE_MATMUL_INT8
#error "compile with -march=armv8.2-a+dotprod+i8mm"
#endif

#define MK_CELL 2

#include "kernels/arm/neon.h"

MK_INLINE void mk_arrange_cell(mk_bytes quads[MK_CELL]) {
    uint32x4_t first = (uint32x4_t)quads[0];
    uint32x4_t second = (uint32x4_t)quads[1];
    quads[0] = (mk_bytes)vzip1q_u32(first, second);
    quads[1] = (mk_bytes)vzip2q_u32(first, second);
}

MK_INLINE void mk_transpose_cell(mk_ints sums[MK_CELL]) {
    int64x2_t first = (int64x2_t)sums[0];
    int64x2_t second = (int64x2_t)sums[1];
    sums[0] = (mk_ints)vzip1q_s64(first, second);
    sums[1] = (mk_ints)vzip2q_s64(first, second);
}

MK_INLINE void mk_dot_cell(mk_ints sums[MK_CELL], const mk_bytes quads[MK_CELL],
                           const int8_t *const kblocks[MK_CELL], int64_t quad) {
    mk_ints x[MK_CELL] = {(mk_ints)mk_load_quads(kblocks[0], quad),
                          (mk_ints)mk_load_quads(kblocks[1], quad)};
    mk_transpose_cell(x);
    int8x16_t tokens = (int8x16_t)x[quad / 2 % 2];
    sums[0] = vmmlaq_s32(sums[0], tokens, (int8x16_t)quads[0]);
    sums[1] = vmmlaq_s32(sums[1], tokens, (int8x16_t)quads[1]);
}

#include "kernels/vector/integer_gemm.h"

/* For a few tokens, rearranging the weights would cost as much as smmla saves, so they use sdot. */
static void multiply(const struct mk_packed *w, int64_t panel, const void *const *x, int64_t tokens,
                     mk_panel_sums *sums) {
    (tokens > MK_GEMV_TOKENS ? multiply_gemm : mk_panel_integer_neon)(w, panel, x, tokens, sums);
}

void mk_integer_kernels_i8mm(struct mk_kernels *kernels) { set_kernels(kernels, multiply); }
