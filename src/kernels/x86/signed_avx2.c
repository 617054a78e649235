/* Weights that fill a signed byte, with any scales. They have 128 added to make them unsigned, and
 * are multiplied by struct mk_q8_pairs. `vpmaddwd` applies the pairs' multipliers as it widens each
 * quad's sums. */
#include "kernels/x86/integer_avx2.h"

#include "kernels/vector/terms.h"

struct scales {
    struct terms spans[MK_SUPERBLOCK / 16];
};

MK_INLINE void load_scales(struct mk_variant variant, const struct mk_layout *layout,
                           struct mk_scale_cursor *cursor, int64_t kblocks, struct scales *scales) {
    struct spans spans = {variant.span, kblocks * MK_KBLOCK / variant.span,
                          layout->zero + SIGNED_RAISE};
    next_terms(layout, cursor, spans, scales->spans);
}

MK_INLINE void multiply_pairs(struct tile tile, const struct superblock *superblock, int64_t kblock,
                              int span, const struct mk_q8_pairs *const *x, __m256i totals[][2]) {
    int quads = tile.variant.span / MK_QUAD;
    MK_UNROLL
    for (int64_t quad = span * quads; quad < (span + 1) * quads; quad++) {
        __m256i values[2];
        load_quad(tile, superblock, kblock, (int)quad, values);
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            __m256i sums[2];
            multiply_quad(values, x[t]->kblock.codes + quad * MK_QUAD, sums);
            __m256i multipliers = broadcast_word(x[t]->multipliers + 2 * quad);
            MK_UNROLL
            for (int half = 0; half < 2; half++) IN_ORDER("vpmaddwd", sums[half], multipliers);
            MK_UNROLL
            for (int half = 0; half < 2; half++)
                if (quad % quads) IN_ORDER("vpaddd", totals[t][half], sums[half]);
                else totals[t][half] = sums[half];
        }
    }
}

MK_INLINE void add_span(struct tile tile, const struct terms *terms, int sum_index,
                        const struct mk_q8_pairs *const *x, __m256i totals[][2],
                        mk_panel_sums *sums) {
    __m256 dots[TILE_TOKENS][2];
    convert_totals(tile, totals, dots);
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        const struct mk_q8 *token = &x[t]->kblock;
        __m256 code_sum = _mm256_set1_ps(token->sums[sum_index]);
        __m256 scale = _mm256_set1_ps(token->scale);
        float *sum = sums[t];
        MK_KEEP_POINTER(sum);
        MK_UNROLL
        for (int64_t half = 0; half < 2; half++) {
            __m256 dot = _mm256_fmadd_ps(dots[t][half], terms->scales[half],
                                         terms->minimums[half] * code_sum);
            _mm256_store_ps(sum + 8 * half,
                            _mm256_fmadd_ps(dot, scale, _mm256_load_ps(sum + 8 * half)));
        }
    }
}

MK_INLINE void multiply_tile(struct tile tile, const struct superblock *superblock,
                             const struct scales *scales, const void *const *rows,
                             mk_panel_sums *sums) {
    int spans = MK_KBLOCK / tile.variant.span;
    const struct mk_q8_pairs *x[TILE_TOKENS];
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++)
        x[t] = (const struct mk_q8_pairs *)rows[t] + superblock->first_kblock;
    for (int64_t kblock = 0; kblock < superblock->kblocks; kblock++) {
        prefetch_kblock(tile, superblock, kblock);
        MK_UNROLL
        for (int span = 0; span < spans; span++) {
            __m256i totals[TILE_TOKENS][2];
            multiply_pairs(tile, superblock, kblock, span, x, totals);
            add_span(tile, &scales->spans[kblock * spans + span], spans == 1 ? 2 : span, x, totals,
                     sums);
        }
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) x[t]++;
    }
}

MK_SIGNED_VARIANTS(DEFINE_KERNEL)

void mk_signed_kernels_avx2(struct mk_kernels *kernels) {
    enum mk_form form = MK_FORM_PAIRS;
    MK_SIGNED_VARIANTS(LIST_KERNEL)
    kernels->integer[mk_variant_sub_signed_table4_32] =
        kernels->integer[mk_variant_signed_table4_32];
}
