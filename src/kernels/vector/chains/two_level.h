/* Weights with two levels of scales: a small integer per group, and a float per super-block.
 * `vpmaddwd` applies the group's scale as it widens a chain's sums, so only the super-block's total
 * becomes a float:
 *
 *     x.scale * (d * sum of (scale * dot)  +  m * sum of (minimum * the sum of x's codes)) */
#ifndef MK_KERNELS_VECTOR_CHAINS_TWO_LEVEL_H
#define MK_KERNELS_VECTOR_CHAINS_TWO_LEVEL_H

#include "kernels/vector/chains/panel.h"

struct scales {
    int largest; /* the largest value that a weight's code can have */
    mk_floats d[MK_PARTS], m[MK_PARTS];
    mk_ints groups[MK_SUPERBLOCK / 16][MK_PARTS];   /* a row's scale in both halves of its lane */
    mk_ints minimums[MK_SUPERBLOCK / 32][MK_PARTS]; /* of two groups per lane */
};

/* Gives each of a part's rows its own byte of 16, in those bytes of its lane that `places` marks
 * with 1. The others become zeros. */
MK_INLINE mk_shorts spread_bytes(const uint8_t *bytes, int64_t part, uint32_t places) {
    static const uint32_t rows[MK_PANEL] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    mk_words order = (mk_words)mk_load_bytes(rows + part * MK_LANES) * places;
    order |= (0x01010101 - places) * 0x80;
    return (mk_shorts)mk_look_up(mk_table((const int8_t *)bytes), (mk_bytes)order);
}

enum { LOW_HALF = 1, HIGH_HALF = 1 << 16 };

/* Loads a group's scale, or its minimum, into the chosen halves of each lane. */
MK_INLINE mk_ints load_group(enum mk_scaling scaling, const uint8_t *record, int64_t part,
                             bool minimum, uint32_t halves) {
    typedef MK_VECTOR(int16_t, MK_VECTOR_BYTES) signed_shorts;
    if (scaling == MK_SCALE_SUB_I8)
        return (mk_ints)((signed_shorts)spread_bytes(record, part, halves << 8) >> 8);
    if (scaling == MK_SCALE_SUB_U8)
        return (mk_ints)spread_bytes(minimum ? record + MK_PANEL : record, part, halves);
    mk_shorts both = spread_bytes(record, part, halves);
    return (mk_ints)(minimum ? both >> 4 : both & 15);
}

MK_INLINE const uint8_t *load_superblock(enum mk_scaling scaling, float zero, const uint8_t *record,
                                         int64_t span, int64_t groups, struct scales *scales) {
    int64_t record_bytes = scaling == MK_SCALE_SUB_U8 ? 2 * MK_PANEL : MK_PANEL;
    int64_t header_bytes = mk_super_scale_count(scaling) * MK_PANEL * 2;
    MK_UNROLL
    for (int64_t at = 0; at < header_bytes + MK_SUPERBLOCK / span * record_bytes; at += MK_LINE)
        __builtin_prefetch(record + at + MK_AHEAD_BYTES);
    for (int64_t part = 0; part < MK_PARTS; part++) {
        scales->d[part] = mk_widen_f16(mk_load_halves(record, part), part);
        if (scaling == MK_SCALE_SUB_I8) scales->m[part] = scales->d[part] * -zero;
        else scales->m[part] = -mk_widen_f16(mk_load_halves(record + 2 * MK_PANEL, part), part);
    }
    record += header_bytes;
    /* A short super-block repeats its last group. */
    MK_UNROLL
    for (int64_t group = 0; group < MK_SUPERBLOCK / span; group += 2) {
        MK_UNROLL
        for (int part = 0; part < MK_PARTS; part++) {
            mk_ints minimums = {0};
            MK_UNROLL
            for (int i = 0; i < 2; i++) {
                const uint8_t *own = record + mk_min(group + i, groups - 1) * record_bytes;
                mk_ints scale = load_group(scaling, own, part, false, LOW_HALF | HIGH_HALF);
                scales->groups[group + i][part] = scale;
                minimums |= scaling == MK_SCALE_SUB_I8
                                ? scale & (i ? ~UINT16_MAX : UINT16_MAX)
                                : load_group(scaling, own, part, true, i ? HIGH_HALF : LOW_HALF);
            }
            scales->minimums[group / 2][part] = minimums;
        }
    }
    return record + groups * record_bytes;
}

MK_INLINE void load_scales(struct mk_variant variant, const struct mk_layout *layout,
                           struct mk_scale_cursor *cursor, int64_t kblocks, struct scales *scales) {
#define LOAD(scaling, kblocks)                                                                     \
    cursor->record = load_superblock(scaling, layout->zero, cursor->record, variant.span,          \
                                     (kblocks)*MK_KBLOCK / variant.span, scales)
    scales->largest = layout->largest;
    if (kblocks < MK_SUPER_KBLOCKS) LOAD(layout->scaling, kblocks);
    else if (layout->scaling == MK_SCALE_SUB_I8) LOAD(MK_SCALE_SUB_I8, MK_SUPER_KBLOCKS);
    else if (layout->scaling == MK_SCALE_SUB_U8) LOAD(MK_SCALE_SUB_U8, MK_SUPER_KBLOCKS);
    else LOAD(MK_SCALE_SUB_U4, MK_SUPER_KBLOCKS);
}

MK_INLINE void multiply_kblock(struct tile tile, const struct superblock *superblock,
                               const struct scales *scales, int64_t kblock, const int8_t *const *x,
                               mk_ints totals[][MK_PARTS]) {
    int chain = tile.variant.chain;
    MK_UNROLL
    for (int quad = 0; quad < MK_QUADS; quad += chain) {
        mk_ints sums[TILE_TOKENS][MK_PARTS];
        multiply_chain(tile, superblock, kblock, quad, x, sums);
        int64_t group =
            kblock * (MK_KBLOCK / tile.variant.span) + quad * MK_QUAD / tile.variant.span;
        mk_ints scale[MK_PARTS];
        MK_UNROLL
        for (int part = 0; part < MK_PARTS; part++) {
            scale[part] = scales->groups[group][part];
            MK_KEEP(scale[part]);
        }
        MK_UNROLL
        for (int i = 0; i < MK_PARTS * tile.tokens; i++) {
            int t = i / MK_PARTS;
            int part = i % MK_PARTS;
            mk_ints sum = mk_multiply_halves(sums[t][part], scale[part]);
            /* With 16 registers, a wide tile has none left for its totals. Two tokens on unpacked
             * weights would have enough, but are slower that way. */
            if (MK_REGISTERS == 16 && chain > 1 && tile.tokens > (tile.unpacked ? 1 : 2))
                mk_add_to_memory(&totals[t][part], sum);
            else totals[t][part] = mk_add_words(totals[t][part], sum);
        }
    }
}

/* The groups that a short super-block lacks are multiplied by sums of zero. */
MK_INLINE void sum_offsets(struct tile tile, const struct scales *scales,
                           const struct mk_q8_superblock *const *tokens,
                           mk_ints offsets[][MK_PARTS]) {
    int64_t pairs = MK_SUPERBLOCK / tile.variant.span / 2;
    MK_UNROLL
    for (int64_t pair = 0; pair < pairs; pair++) {
        mk_ints minimums[MK_PARTS];
        MK_UNROLL
        for (int part = 0; part < MK_PARTS; part++) minimums[part] = scales->minimums[pair][part];
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            const int16_t *code_sums =
                tile.variant.span == 16 ? tokens[t]->sums_by_16 : tokens[t]->sums_by_32;
            mk_ints two = mk_broadcast(code_sums + 2 * pair);
            MK_UNROLL
            for (int part = 0; part < MK_PARTS; part++) {
                mk_ints term = mk_multiply_halves(minimums[part], two);
                offsets[t][part] = pair ? mk_add_words(offsets[t][part], term) : term;
            }
        }
    }
}

MK_INLINE void finish_token(const struct scales *scales, float scale,
                            const mk_ints totals[MK_PARTS], const mk_ints offsets[MK_PARTS],
                            float *sums) {
    MK_KEEP_POINTER(sums);
    MK_UNROLL
    for (int64_t part = 0; part < MK_PARTS; part++) {
        mk_floats dot = mk_fma(mk_to_floats(offsets[part]), scales->m[part],
                               scales->d[part] * mk_to_floats(totals[part]));
        mk_store_floats(sums + part * MK_LANES,
                        mk_fma(dot, mk_splat(scale), mk_load_floats(sums + part * MK_LANES)));
    }
}

MK_INLINE void multiply_superblock(struct tile tile, const struct superblock *superblock,
                                   const struct scales *scales, const void *const *rows,
                                   mk_panel_sums *sums) {
    const struct mk_q8_superblock *tokens[TILE_TOKENS];
    mk_ints totals[TILE_TOKENS][MK_PARTS];
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        tokens[t] =
            (const struct mk_q8_superblock *)rows[t] + superblock->first_kblock / MK_SUPER_KBLOCKS;
        MK_UNROLL
        for (int part = 0; part < MK_PARTS; part++) totals[t][part] = (mk_ints){0};
    }
    for (int64_t kblock = 0; kblock < superblock->kblocks; kblock++) {
        prefetch_kblock(tile, superblock, kblock);
        const int8_t *x[TILE_TOKENS];
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) x[t] = tokens[t]->codes + kblock * MK_KBLOCK;
        multiply_kblock(tile, superblock, scales, kblock, x, totals);
    }

    mk_ints offsets[TILE_TOKENS][MK_PARTS];
    MK_KEEP_POINTER(scales);
    sum_offsets(tile, scales, tokens, offsets);
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++)
        finish_token(scales, tokens[t]->scale, totals[t], offsets[t], sums[t]);
}

MK_INLINE void multiply_tile(struct tile tile, const struct superblock *superblock,
                             const struct scales *scales, const void *const *rows,
                             mk_panel_sums *sums) {
    bool safe = (tile.unpacked || !tile.variant.table) && has_longer_chain(tile.variant);
    for (int t = 0; safe && t < tile.tokens; t++) {
        const struct mk_q8_superblock *token =
            (const struct mk_q8_superblock *)rows[t] + superblock->first_kblock / MK_SUPER_KBLOCKS;
        safe = longer_chain_is_safe(tile.variant, scales->largest, token->peaks);
    }
    if (safe) multiply_superblock(with_longer_chain(tile), superblock, scales, rows, sums);
    else multiply_superblock(tile, superblock, scales, rows, sums);
}

MK_UNSIGNED_TWO_LEVEL_VARIANTS(DEFINE_KERNEL)

static void set_kernels(struct mk_kernels *kernels) {
    enum mk_form form = MK_FORM_SUPERBLOCKS;
    MK_UNSIGNED_TWO_LEVEL_VARIANTS(LIST_KERNEL)
}

#endif
