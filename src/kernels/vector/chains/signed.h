/* Weights that fill a signed byte, with any scales. They have 128 added to make them unsigned, and
 * are multiplied by struct mk_q8_pairs. `vpmaddwd` applies the pairs' multipliers as it widens each
 * quad's sums. */
#ifndef MK_KERNELS_VECTOR_CHAINS_SIGNED_H
#define MK_KERNELS_VECTOR_CHAINS_SIGNED_H

#include "kernels/vector/chains/panel.h"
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
                              int span, const struct mk_q8_pairs *const *x,
                              mk_ints totals[][MK_PARTS]) {
    int quads = tile.variant.span / MK_QUAD;
    MK_UNROLL
    for (int64_t quad = span * quads; quad < (span + 1) * quads; quad++) {
        mk_ints values[MK_PARTS];
        load_quad(tile, superblock, kblock, (int)quad, values);
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            mk_ints sums[MK_PARTS];
            multiply_quad(values, x[t]->kblock.codes + quad * MK_QUAD, sums);
            mk_ints multipliers = mk_broadcast(x[t]->multipliers + 2 * quad);
            MK_UNROLL
            for (int part = 0; part < MK_PARTS; part++)
                sums[part] = mk_multiply_halves(sums[part], multipliers);
            MK_UNROLL
            for (int part = 0; part < MK_PARTS; part++)
                totals[t][part] =
                    quad % quads ? mk_add_words(totals[t][part], sums[part]) : sums[part];
        }
    }
}

MK_INLINE void add_span(struct tile tile, const struct terms *terms, int sum_index,
                        const struct mk_q8_pairs *const *x, mk_ints totals[][MK_PARTS],
                        mk_panel_sums *sums) {
    mk_floats dots[TILE_TOKENS][MK_PARTS];
    convert_totals(tile, totals, dots);
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        const struct mk_q8 *token = &x[t]->kblock;
        mk_floats code_sum = mk_splat(token->sums[sum_index]);
        mk_floats scale = mk_splat(token->scale);
        float *sum = sums[t];
        MK_KEEP_POINTER(sum);
        MK_UNROLL
        for (int64_t part = 0; part < MK_PARTS; part++) {
            mk_floats dot =
                mk_fma(dots[t][part], terms->scales[part], terms->minimums[part] * code_sum);
            mk_store_floats(sum + part * MK_LANES,
                            mk_fma(dot, scale, mk_load_floats(sum + part * MK_LANES)));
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
            mk_ints totals[TILE_TOKENS][MK_PARTS];
            multiply_pairs(tile, superblock, kblock, span, x, totals);
            add_span(tile, &scales->spans[kblock * spans + span], spans == 1 ? 2 : span, x, totals,
                     sums);
        }
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) x[t]++;
    }
}

MK_SIGNED_VARIANTS(DEFINE_KERNEL)

static void set_kernels(struct mk_kernels *kernels) {
    enum mk_form form = MK_FORM_PAIRS;
    MK_SIGNED_VARIANTS(LIST_KERNEL)
    kernels->integer[mk_variant_sub_signed_table4_32] =
        kernels->integer[mk_variant_signed_table4_32];
    kernels->integer[mk_variant_sub_s8_16] = kernels->integer[mk_variant_s8_16];
}

#endif
