/* Float scales: each span's integer sum becomes a float at once. Signed values, whatever their
 * scales, meet struct mk_q8_pairs, whose multipliers go into the instruction that widens sums. */
#include "kernels/x86/integer_avx2.h"

struct scales {
    struct mk_terms spans[MK_SUPER / 16];
};

MK_INLINE void load_scales(struct mk_coding coding, const struct mk_layout *layout,
                           struct mk_scale_cursor *cursor, int64_t steps, struct scales *scales) {
    struct mk_layout raised;
    if (!coding.chain) {
        raised = *layout;
        raised.zero += SIGNED_RAISE;
        layout = &raised;
    }
    mk_next_terms_avx2(layout, cursor, coding.span, steps * MK_STEP / coding.span, scales->spans);
}

MK_INLINE void multiply_span(struct tile tile, const struct block *block, int64_t step, int span,
                             const int8_t *const *x, __m256i totals[][2]) {
    int quads = tile.coding.span / MK_QUAD;
    MK_UNROLL
    for (int quad = 0; quad < quads; quad += tile.coding.chain) {
        __m256i sums[TILE_TOKENS][2];
        multiply_chain(tile, block, step, span * quads + quad, x, sums);
        MK_UNROLL
        for (int i = 0; i < 2 * tile.tokens; i++) {
            __m256i sum = _mm256_madd_epi16(sums[i / 2][i % 2], _mm256_set1_epi16(1));
            totals[i / 2][i % 2] = quad ? _mm256_add_epi32(totals[i / 2][i % 2], sum) : sum;
        }
    }
}

MK_INLINE void multiply_pairs(struct tile tile, const struct block *block, int64_t step, int span,
                              const int8_t *const *x, __m256i totals[][2]) {
    int quads = tile.coding.span / MK_QUAD;
    MK_UNROLL
    for (int64_t quad = span * quads; quad < (span + 1) * quads; quad++) {
        __m256i values[2];
        load_quad(tile, block, step, (int)quad, values);
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            const struct mk_q8_pairs *token = (const struct mk_q8_pairs *)x[t];
            __m256i sums[2];
            multiply_quad(values, token->step.codes + quad * MK_QUAD, sums);
            __m256i multipliers = broadcast_word(token->multipliers + 2 * quad);
            MK_UNROLL
            for (int half = 0; half < 2; half++) IN_ORDER("vpmaddwd", sums[half], multipliers);
            MK_UNROLL
            for (int half = 0; half < 2; half++)
                if (quad % quads) IN_ORDER("vpaddd", totals[t][half], sums[half]);
                else totals[t][half] = sums[half];
        }
    }
}

MK_INLINE void add_span(struct tile tile, const struct mk_terms *terms, int sum_index,
                        const int8_t *const *x, __m256i totals[][2], mk_panel_sums *sums) {
    __m256 dots[TILE_TOKENS][2];
    MK_UNROLL
    for (int i = 0; i < 2 * tile.tokens; i++) {
        dots[i / 2][i % 2] = _mm256_cvtepi32_ps(totals[i / 2][i % 2]);
        __asm__ volatile("" : "+x"(dots[i / 2][i % 2]));
    }
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        const struct mk_q8 *token = (const struct mk_q8 *)x[t];
        __m256 code_sum = _mm256_set1_ps(token->sums[sum_index]);
        __m256 scale = _mm256_set1_ps(token->scale);
        float *sum = sums[t];
        MK_HIDE_POINTER(sum);
        MK_UNROLL
        for (int64_t half = 0; half < 2; half++) {
            __m256 dot = _mm256_fmadd_ps(dots[t][half], terms->scales[half],
                                         terms->minimums[half] * code_sum);
            _mm256_store_ps(sum + 8 * half,
                            _mm256_fmadd_ps(dot, scale, _mm256_load_ps(sum + 8 * half)));
        }
    }
}

MK_INLINE void multiply_tile(struct tile tile, const struct block *block,
                             const struct scales *scales, const void *const *rows,
                             mk_panel_sums *sums) {
    int spans = MK_STEP / tile.coding.span;
    int64_t step_bytes = tile.coding.chain ? sizeof(struct mk_q8) : sizeof(struct mk_q8_pairs);
    const int8_t *x[TILE_TOKENS];
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++)
        x[t] = (const int8_t *)rows[t] + block->first_step * step_bytes;
    for (int64_t step = 0; step < block->steps; step++) {
        prefetch_step(tile, block, step);
        MK_UNROLL
        for (int span = 0; span < spans; span++) {
            __m256i totals[TILE_TOKENS][2];
            if (tile.coding.chain) multiply_span(tile, block, step, span, x, totals);
            else multiply_pairs(tile, block, step, span, x, totals);
            add_span(tile, &scales->spans[step * spans + span], spans == 1 ? 2 : span, x, totals,
                     sums);
        }
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) x[t] += step_bytes;
    }
}

MK_ONE_LEVEL_CODINGS(DEFINE_KERNEL)

void mk_one_level_kernels_avx2(mk_panel_kernel *kernels[MK_CODING_COUNT]) {
    MK_ONE_LEVEL_CODINGS(LIST_KERNEL)
    kernels[mk_coding_sub_signed_table4_32] = panel_signed_table4_32_avx2;
}
