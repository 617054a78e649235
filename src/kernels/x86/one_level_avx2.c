/* Weights with one level of scales, which are floats. `vpmaddwd` applies the activations' subscale,
 * and each span's integer dot product then becomes a float. A super-block's total is
 *
 *     x.scale * sum of (scale * subscale * dot  +  minimum * subscale * the sum of x's codes) */
#include "kernels/x86/integer_avx2.h"

#include "kernels/vector/terms.h"

struct scales {
    int largest; /* the largest value that a weight's code can have */
    struct terms spans[MK_SUPERBLOCK / 16];
};

MK_INLINE void load_scales(struct mk_variant variant, const struct mk_layout *layout,
                           struct mk_scale_cursor *cursor, int64_t kblocks, struct scales *scales) {
    scales->largest = layout->largest;
    struct spans spans = {variant.span, kblocks * MK_KBLOCK / variant.span, layout->zero};
    next_terms(layout, cursor, spans, scales->spans);
}

MK_INLINE void multiply_span(struct tile tile, const struct superblock *superblock, int64_t kblock,
                             int span, const struct mk_subscaled_kblock *const *kblocks,
                             __m256i totals[][2]) {
    int quads = tile.variant.span / MK_QUAD;
    const int8_t *x[TILE_TOKENS];
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) x[t] = kblocks[t]->codes;
    MK_UNROLL
    for (int quad = 0; quad < quads; quad += tile.variant.chain) {
        __m256i sums[TILE_TOKENS][2];
        multiply_chain(tile, superblock, kblock, span * quads + quad, x, sums);
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            __m256i subscale = broadcast_word(kblocks[t]->subscale);
            MK_UNROLL
            for (int half = 0; half < 2; half++) {
                IN_ORDER("vpmaddwd", sums[t][half], subscale);
                totals[t][half] =
                    quad ? _mm256_add_epi32(totals[t][half], sums[t][half]) : sums[t][half];
            }
        }
    }
}

MK_INLINE void add_span(struct tile tile, const struct terms *terms, int sum_index,
                        const struct mk_subscaled_kblock *const *kblocks, __m256i totals[][2],
                        __m256 partial[][2]) {
    __m256 dots[TILE_TOKENS][2];
    convert_totals(tile, totals, dots);
    __m256 scales[2] = {terms->scales[0], terms->scales[1]};
    __m256 minimums[2] = {terms->minimums[0], terms->minimums[1]};
    if (tile.tokens > 2) MK_KEEP_POINTER(partial); /* no registers are left for them */
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        __m256 code_sum = _mm256_set1_ps(kblocks[t]->sums[sum_index]);
        MK_UNROLL
        for (int half = 0; half < 2; half++) {
            __m256 sum = _mm256_fmadd_ps(dots[t][half], scales[half], partial[t][half]);
            partial[t][half] = _mm256_fmadd_ps(minimums[half], code_sum, sum);
        }
    }
}

MK_INLINE void multiply_superblock(struct tile tile, const struct superblock *superblock,
                                   const struct scales *scales,
                                   const struct mk_q8_subscaled *const *tokens,
                                   mk_panel_sums *sums) {
    int spans = MK_KBLOCK / tile.variant.span;
    __m256 partial[TILE_TOKENS][2];
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) partial[t][0] = partial[t][1] = _mm256_setzero_ps();
    for (int64_t kblock = 0; kblock < superblock->kblocks; kblock++) {
        prefetch_kblock(tile, superblock, kblock);
        const struct mk_subscaled_kblock *kblocks[TILE_TOKENS];
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) kblocks[t] = &tokens[t]->kblocks[kblock];
        MK_UNROLL
        for (int span = 0; span < spans; span++) {
            __m256i totals[TILE_TOKENS][2];
            multiply_span(tile, superblock, kblock, span, kblocks, totals);
            add_span(tile, &scales->spans[kblock * spans + span], spans == 1 ? 2 : span, kblocks,
                     totals, partial);
        }
    }
    MK_KEEP_POINTER(sums);
    MK_UNROLL
    for (int64_t i = 0; i < (int64_t)2 * tile.tokens; i++) {
        float *sum = sums[i / 2] + i % 2 * 8;
        _mm256_store_ps(sum,
                        _mm256_fmadd_ps(partial[i / 2][i % 2], _mm256_set1_ps(tokens[i / 2]->scale),
                                        _mm256_load_ps(sum)));
    }
}

MK_INLINE void multiply_tile(struct tile tile, const struct superblock *superblock,
                             const struct scales *scales, const void *const *rows,
                             mk_panel_sums *sums) {
    const struct mk_q8_subscaled *tokens[TILE_TOKENS];
    bool safe = has_longer_chain(tile.variant);
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        tokens[t] =
            (const struct mk_q8_subscaled *)rows[t] + superblock->first_kblock / MK_SUPER_KBLOCKS;
        safe = safe && longer_chain_is_safe(tile.variant, scales->largest, tokens[t]->peaks);
    }
    if (safe) multiply_superblock(with_longer_chain(tile), superblock, scales, tokens, sums);
    else multiply_superblock(tile, superblock, scales, tokens, sums);
}

MK_UNSIGNED_ONE_LEVEL_VARIANTS(DEFINE_KERNEL)

void mk_one_level_kernels_avx2(struct mk_kernels *kernels) {
    enum mk_form form = MK_FORM_SUBSCALED;
    MK_UNSIGNED_ONE_LEVEL_VARIANTS(LIST_KERNEL)
}
