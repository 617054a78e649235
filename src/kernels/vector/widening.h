/* Walks through a panel of any layout in blocks of 128 columns, and converts ("widens") a block to
 * f32. */
#ifndef MK_KERNELS_VECTOR_WIDENING_H
#define MK_KERNELS_VECTOR_WIDENING_H

#include "kernels/vector/terms.h"

enum { SPAN = 16, BLOCK_KBLOCKS = 4, PLANES = 4, PLANE_COLUMNS = MK_KBLOCK / PLANES };
enum { BLOCK_COLUMNS = BLOCK_KBLOCKS * MK_KBLOCK };

/* A block is scaled in one of two places. If `terms` is not NULL, they decode each weight.
 * Otherwise `scales` multiply the block's sums, which saves an instruction per weight. */
struct block {
    const uint8_t *codes;
    int64_t plane_stride;
    const struct terms *terms;
    int64_t first_kblock, kblocks;
    mk_floats (*weights)[MK_PARTS]; /* by column */
    mk_floats scales[MK_PARTS];
};

/* Converts one column of a plane's K-block, without its scale. FP8 comes out divided by 256, which
 * its scales make up for. */
MK_INLINE mk_floats widen_column(enum mk_values kind, const uint8_t *plane, int64_t column,
                                 int64_t part) {
    const uint8_t *bytes =
        plane + (column - column % mk_lane_columns(kind)) * MK_PANEL * mk_float_bits(kind) / 8;
    if (kind == MK_FLOAT32) return mk_load_floats(bytes + part * MK_VECTOR_BYTES);
    if (kind == MK_BFLOAT16) {
        mk_words pairs = (mk_words)mk_load_bytes(bytes + part * MK_VECTOR_BYTES);
        return (mk_floats)(column % 2 ? pairs & 0xFFFF0000 : pairs << 16);
    }
    mk_halves halves = mk_load_halves(bytes, part);
    if (kind == MK_FLOAT16) return mk_widen_f16(halves, part);
    return mk_widen_f16(mk_e4m3_halves(column % 2 ? halves : halves << 8), part);
}

/* Returns the block's run of PLANE_COLUMNS columns with this index. */
MK_INLINE const uint8_t *plane_at(enum mk_values kind, const struct block *block, uint64_t index) {
    return block->codes + index / PLANES * mk_kblock_bytes(mk_float_bits(kind)) +
           index % PLANES * block->plane_stride;
}

MK_INLINE const struct terms *terms_at(const struct block *block, uint64_t index) {
    return block->terms + index * PLANE_COLUMNS / SPAN;
}

MK_INLINE void widen_floats(enum mk_values kind, bool scaled, const struct block *block) {
    for (int64_t index = 0; index < block->kblocks * PLANES; index++) {
        const uint8_t *plane = plane_at(kind, block, index);
        struct terms terms;
        if (scaled) terms = *terms_at(block, index);
        MK_UNROLL
        for (int i = 0; i < PLANE_COLUMNS * MK_PARTS; i++) {
            mk_floats weights = widen_column(kind, plane, i / MK_PARTS, i % MK_PARTS);
            if (scaled) weights *= terms.scales[i % MK_PARTS];
            block->weights[index * PLANE_COLUMNS + i / MK_PARTS][i % MK_PARTS] = weights;
        }
    }
}

MK_INLINE void widen_integers(int bits, const int8_t *values_by_code, const struct block *block) {
    mk_bytes table = values_by_code ? mk_table(values_by_code) : (mk_bytes){0};
    int64_t plane_stride = block->plane_stride;
    for (int64_t i = 0; i < block->kblocks * MK_PARTS; i++) {
        int64_t kblock = i / MK_PARTS;
        int64_t part = i % MK_PARTS;
        const uint8_t *codes = block->codes + kblock * mk_kblock_bytes(bits);
        MK_UNROLL
        for (int quad = 0; quad < MK_QUADS; quad++) {
            const struct terms *terms = &block->terms[2 * kblock + quad * MK_QUAD / SPAN];
            mk_floats scale = terms->scales[part];
            mk_floats minimum = terms->minimums[part];
            mk_bytes values = mk_part_codes(codes, plane_stride, bits, quad, part);
            if (values_by_code) values = mk_look_up(table, values);
            MK_UNROLL
            for (int j = 0; j < MK_QUAD; j++) {
                mk_ints value = (mk_ints)((mk_words)values << (24 - 8 * j)) >> 24;
                block->weights[kblock * MK_KBLOCK + quad * MK_QUAD + j][part] =
                    mk_fma(mk_to_floats(value), scale, minimum);
            }
        }
    }
}

/* Each byte of a code's float is looked up in a table of its own. */
static void widen_exactly(const float *values_by_code, const struct block *block) {
    mk_bytes tables[4];
    for (int byte = 0; byte < 4; byte++) {
        int8_t bytes[16];
        for (int i = 0; i < 16; i++) bytes[i] = (int8_t)(mk_to_bits(values_by_code[i]) >> 8 * byte);
        tables[byte] = mk_table(bytes);
    }
    for (int64_t i = 0; i < block->kblocks * MK_QUADS * MK_PARTS; i++) {
        int64_t quad = i / MK_PARTS;
        int64_t part = i % MK_PARTS;
        const struct terms *terms = &block->terms[quad * MK_QUAD / SPAN];
        const uint8_t *plane =
            block->codes + quad / MK_QUADS * MK_LINE + quad % MK_QUADS / 2 * block->plane_stride;
        mk_words line = (mk_words)mk_load_bytes(plane + part * MK_VECTOR_BYTES);
        mk_bytes codes = (mk_bytes)(line >> (int)(quad % 2 * 4)) & 15;
        mk_words bits[MK_QUAD] = {0};
        MK_UNROLL
        for (int j = 0; j < 4 * MK_QUAD; j++)
            bits[j / 4] |= ((mk_words)mk_look_up(tables[j % 4], codes) >> j / 4 * 8 & 255)
                           << j % 4 * 8;
        MK_UNROLL
        for (int j = 0; j < MK_QUAD; j++)
            block->weights[quad * MK_QUAD + j][part] = (mk_floats)bits[j] * terms->scales[part];
    }
}

static void widen_block(const struct mk_layout *layout, const struct block *given) {
    const struct block copy = *given; /* a local copy cannot alias the stores */
    const struct block *block = &copy;
    switch (layout->values) {
    case MK_FLOAT32: widen_floats(MK_FLOAT32, false, block); return;
    case MK_FLOAT16: widen_floats(MK_FLOAT16, false, block); return;
    case MK_BFLOAT16: widen_floats(MK_BFLOAT16, false, block); return;
    case MK_FLOAT8:
        if (block->terms) widen_floats(MK_FLOAT8, true, block);
        else widen_floats(MK_FLOAT8, false, block);
        return;
    default: break;
    }
    if (layout->exact_table) {
        widen_exactly(layout->exact_table, block);
        return;
    }
    switch (layout->bits) {
    case 2: widen_integers(2, NULL, block); break;
    case 3: widen_integers(3, layout->table, block); break;
    case 4: widen_integers(4, layout->table, block); break;
    case 5: widen_integers(5, NULL, block); break;
    case 6: widen_integers(6, NULL, block); break;
    default: widen_integers(8, NULL, block);
    }
}

static int64_t probe_floats(int64_t rounds) {
    MK_PROBE(rounds, mk_floats, sum = mk_fma(operand, operand, sum));
    return rounds * MK_PROBE_SUMS * MK_LANES;
}

/* The file that includes this header defines this function. */
static void multiply_block(const struct mk_packed *w, const struct block *block,
                           const void *const *x, int64_t tokens, mk_panel_sums *sums);

static void multiply_floating(const struct mk_packed *w, int64_t panel, const void *const *x,
                              int64_t tokens, mk_panel_sums *sums) {
    struct terms terms[MK_SUPERBLOCK / SPAN];
    mk_floats weights[BLOCK_COLUMNS][MK_PARTS];
    struct block block = {.plane_stride = w->plane_stride, .weights = weights};
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    bool scales_sums = w->layout.values == MK_FLOAT8 && mk_scales_cover(w, BLOCK_COLUMNS);
    bool scales_weights = !scales_sums && w->layout.scaling != MK_SCALE_NONE;
    for (int part = 0; part < MK_PARTS; part++) block.scales[part] = mk_splat(1);
    memset(sums, 0, tokens * sizeof *sums);
    for (int64_t kblock = 0; kblock < w->kblocks; kblock += BLOCK_KBLOCKS) {
        int64_t place = kblock % MK_SUPER_KBLOCKS;
        if (place == 0) load_terms(w, &cursor, kblock, scales_sums ? BLOCK_COLUMNS : SPAN, terms);
        if (scales_weights) block.terms = terms + place * MK_KBLOCK / SPAN;
        for (int part = 0; scales_sums && part < MK_PARTS; part++)
            block.scales[part] = terms[place / BLOCK_KBLOCKS].scales[part];
        block.codes = mk_kblock_codes(w, panel, kblock);
        block.first_kblock = kblock;
        block.kblocks = mk_min(BLOCK_KBLOCKS, w->kblocks - kblock);
        multiply_block(w, &block, x, tokens, sums);
    }
}

static void widen_run(const struct mk_packed *w, int64_t panel, int64_t first, float *out) {
    struct terms terms[MK_SUPERBLOCK / SPAN];
    struct mk_scale_cursor cursor = mk_scales_from(w, panel, first);
    load_terms(w, &cursor, first, SPAN, terms);
    struct block block = {.codes = mk_kblock_codes(w, panel, first),
                          .plane_stride = w->plane_stride,
                          .terms = terms,
                          .kblocks = mk_min(MK_SUPER_KBLOCKS, w->kblocks - first),
                          .weights = (void *)out};
    widen_block(&w->layout, &block);
}

#endif
