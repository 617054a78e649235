/* Float scales: each span's integer sum becomes a float at once. */
#include "kernels/x86/integer_avx2.h"

struct scales {
    struct mk_terms spans[MK_SUPER / 16];
};

MK_INLINE void load_scales(struct mk_coding coding, const struct mk_layout *layout,
                           struct mk_scale_cursor *cursor, int64_t steps, struct scales *scales) {
    mk_next_terms_avx2(layout, cursor, coding.span, steps * MK_STEP / coding.span, scales->spans);
}

MK_INLINE void multiply_span(struct tile tile, const struct block *block, int64_t step, int span,
                             const int8_t *const *x, __m256i totals[][2]) {
    int quads = tile.coding.span / MK_QUAD;
    int chain = chain_quads(tile.coding);
    MK_UNROLL
    for (int quad = 0; quad < quads; quad += chain) {
        __m256i sums[TILE_TOKENS][2];
        multiply_chain(tile, block, step, span * quads + quad, x, sums);
        MK_UNROLL
        for (int i = 0; i < 2 * tile.tokens; i++) {
            __m256i sum = _mm256_madd_epi16(sums[i / 2][i % 2], _mm256_set1_epi16(1));
            if (quad == 0) totals[i / 2][i % 2] = sum;
            else if (chain == 1) MK_ADD_IN_PLACE("vpaddd", totals[i / 2][i % 2], sum);
            else totals[i / 2][i % 2] = _mm256_add_epi32(totals[i / 2][i % 2], sum);
        }
    }
}

MK_INLINE void multiply_tile(struct tile tile, const struct block *block,
                             const struct scales *scales, const void *const *rows,
                             mk_panel_sums *sums) {
    int spans = MK_STEP / tile.coding.span;
    const int8_t *x[TILE_TOKENS];
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++)
        x[t] = ((const struct mk_q8 *)rows[t])[block->first_step].codes;
    for (int64_t step = 0; step < block->steps; step++) {
        if (!tile.unpacked)
            mk_prefetch_step(step_codes(tile.coding, block, step), block->plane_stride,
                             tile.coding.bits);
        MK_UNROLL
        for (int span = 0; span < spans; span++) {
            __m256i totals[TILE_TOKENS][2];
            multiply_span(tile, block, step, span, x, totals);
            const struct mk_terms *terms = &scales->spans[step * spans + span];
            MK_UNROLL
            for (int64_t i = 0; i < (int64_t)2 * tile.tokens; i++) {
                const struct mk_q8 *token = (const struct mk_q8 *)x[i / 2];
                __m256 offset = terms->minimums[i % 2] * token->sums[spans == 1 ? 2 : span];
                __m256 dot = _mm256_fmadd_ps(_mm256_cvtepi32_ps(totals[i / 2][i % 2]),
                                             terms->scales[i % 2], offset);
                float *sum = sums[i / 2] + i % 2 * 8;
                _mm256_store_ps(
                    sum, _mm256_fmadd_ps(dot, _mm256_set1_ps(token->scale), _mm256_load_ps(sum)));
            }
        }
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) x[t] += sizeof(struct mk_q8);
    }
}

MK_ONE_LEVEL_CODINGS(DEFINE_KERNEL)

void mk_one_level_kernels_avx2(mk_panel_kernel *kernels[MK_CODING_COUNT]) {
    MK_ONE_LEVEL_CODINGS(LIST_KERNEL)
}
