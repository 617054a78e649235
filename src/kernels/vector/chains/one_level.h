/* Weights with one level of scales, which are floats. `vpmaddwd` applies the activations' subscale,
 * and each span's integer dot product then becomes a float. A super-block's total is
 *
 *     x.scale * sum of (scale * subscale * dot  +  minimum * subscale * the sum of x's codes) */
#ifndef MK_KERNELS_VECTOR_CHAINS_ONE_LEVEL_H
#define MK_KERNELS_VECTOR_CHAINS_ONE_LEVEL_H

#include "kernels/vector/chains/panel.h"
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
                             mk_ints totals[][MK_PARTS]) {
    int quads = tile.variant.span / MK_QUAD;
    const int8_t *x[TILE_TOKENS];
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) x[t] = kblocks[t]->codes;
    MK_UNROLL
    for (int quad = 0; quad < quads; quad += tile.variant.chain) {
        mk_ints sums[TILE_TOKENS][MK_PARTS];
        multiply_chain(tile, superblock, kblock, span * quads + quad, x, sums);
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            mk_ints subscale = mk_broadcast(kblocks[t]->subscale);
            MK_UNROLL
            for (int part = 0; part < MK_PARTS; part++) {
                mk_ints sum = mk_multiply_halves(sums[t][part], subscale);
                totals[t][part] = quad ? totals[t][part] + sum : sum;
            }
        }
    }
}

MK_INLINE void add_span(struct tile tile, const struct terms *terms, int sum_index,
                        const struct mk_subscaled_kblock *const *kblocks,
                        mk_ints totals[][MK_PARTS], mk_floats partial[][MK_PARTS]) {
    mk_floats dots[TILE_TOKENS][MK_PARTS];
    convert_totals(tile, totals, dots);
    struct terms loaded = *terms;
    if (MK_PARTS > 1 && tile.tokens > 2) MK_KEEP_POINTER(partial); /* no registers are left */
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        mk_floats code_sum = mk_splat(kblocks[t]->sums[sum_index]);
        MK_UNROLL
        for (int part = 0; part < MK_PARTS; part++) {
            mk_floats sum = mk_fma(dots[t][part], loaded.scales[part], partial[t][part]);
            partial[t][part] = mk_fma(loaded.minimums[part], code_sum, sum);
        }
    }
}

MK_INLINE void multiply_superblock(struct tile tile, const struct superblock *superblock,
                                   const struct scales *scales,
                                   const struct mk_q8_subscaled *const *tokens,
                                   mk_panel_sums *sums) {
    int spans = MK_KBLOCK / tile.variant.span;
    mk_floats partial[TILE_TOKENS][MK_PARTS];
    MK_UNROLL
    for (int i = 0; i < MK_PARTS * tile.tokens; i++)
        partial[i / MK_PARTS][i % MK_PARTS] = (mk_floats){0};
    for (int64_t kblock = 0; kblock < superblock->kblocks; kblock++) {
        prefetch_kblock(tile, superblock, kblock);
        const struct mk_subscaled_kblock *kblocks[TILE_TOKENS];
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) kblocks[t] = &tokens[t]->kblocks[kblock];
        MK_UNROLL
        for (int span = 0; span < spans; span++) {
            mk_ints totals[TILE_TOKENS][MK_PARTS];
            multiply_span(tile, superblock, kblock, span, kblocks, totals);
            add_span(tile, &scales->spans[kblock * spans + span], spans == 1 ? 2 : span, kblocks,
                     totals, partial);
        }
    }
    MK_KEEP_POINTER(sums);
    MK_UNROLL
    for (int64_t i = 0; i < (int64_t)MK_PARTS * tile.tokens; i++) {
        float *sum = sums[i / MK_PARTS] + i % MK_PARTS * MK_LANES;
        mk_store_floats(sum, mk_fma(partial[i / MK_PARTS][i % MK_PARTS],
                                    mk_splat(tokens[i / MK_PARTS]->scale), mk_load_floats(sum)));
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

static void set_kernels(struct mk_kernels *kernels) {
    enum mk_form form = MK_FORM_SUBSCALED;
    MK_UNSIGNED_ONE_LEVEL_VARIANTS(LIST_KERNEL)
}

#endif
