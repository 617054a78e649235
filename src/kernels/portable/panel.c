/* The panel kernels in plain C, as loops that compilers vectorise with baseline instructions. */
#include "kernels/portable/portable.h"

enum { SPAN = 16 }; /* every group is a multiple of this many columns */

/* Each row's scale and minimum for one span of columns. The layout's zero is folded into the
 * minimum. */
struct terms {
    float scales[MK_PANEL], minimums[MK_PANEL];
};

static void load_terms(const struct mk_packed *w, int64_t panel, int64_t group,
                       struct terms *terms) {
    const struct mk_layout *layout = &w->layout;
    const uint8_t *bytes = w->scales + panel * w->panel_scale_bytes;
    struct mk_scale_place place = mk_group_place(layout, group);
    for (int64_t row = 0; row < MK_PANEL; row++) {
        uint16_t super_scales[2] = {0};
        for (int64_t i = 0; i < mk_super_scale_count(layout->scaling); i++)
            super_scales[i] = mk_load_u16(bytes + place.super_scales + (i * MK_PANEL + row) * 2);
        struct mk_affine affine =
            mk_group_affine(layout, bytes + place.scales + row * mk_scale_bytes(layout->scaling),
                            bytes + place.offsets + row * mk_offset_bytes(layout), super_scales);
        terms->scales[row] = affine.scale;
        terms->minimums[row] =
            affine.zero != 0 ? affine.minimum - affine.scale * affine.zero : affine.minimum;
    }
}

static void add_piece(const uint8_t *line, struct mk_piece piece, uint8_t codes[restrict MK_LINE]) {
    for (int i = 0; i < MK_LINE; i += 4) {
        uint32_t word = mk_load_u32(codes + i) |
                        mk_move_bits(mk_load_u32(line + i), piece.from, piece.width, piece.to);
        memcpy(codes + i, &word, 4);
    }
}

static void unpack_integers(const struct mk_packed *w, const int8_t *table, const uint8_t *kblock,
                            int quad, int8_t values[MK_PANEL][MK_QUAD]) {
    int bits = w->layout.bits;
    uint8_t codes[MK_LINE] = {0};
    if (bits == 8)
        memcpy(codes, kblock + mk_wide_quad_offset(w->plane_stride, bits, quad), MK_LINE);
    for (int i = 0; bits < 8 && i < MK_PIECES; i++) {
        struct mk_piece piece = mk_code_piece(bits, quad, i);
        if (piece.width) add_piece(kblock + piece.plane * w->plane_stride, piece, codes);
    }
    for (int i = 0; table && i < MK_LINE; i++) codes[i] = (uint8_t)table[codes[i]];
    memcpy(values, codes, MK_LINE);
}

MK_INLINE void widen_floats(const uint8_t *quad, enum mk_values kind, int64_t bytes,
                            float values[restrict MK_QUAD][MK_PANEL]) {
    int64_t lane = mk_lane_columns(kind);
    for (int64_t column = 0; column < MK_QUAD; column++)
        for (int64_t row = 0; row < MK_PANEL; row++) {
            int64_t index = (column / lane * MK_PANEL + row) * lane + column % lane;
            values[column][row] =
                mk_code_value(&(struct mk_layout){.values = kind}, quad + index * bytes);
        }
}

static void unpack_floats(const struct mk_packed *w, const uint8_t *kblock, int quad,
                          float values[MK_QUAD][MK_PANEL]) {
    if (mk_is_integer(&w->layout)) {
        const float *exact = w->layout.exact_table;
        int8_t integers[MK_PANEL][MK_QUAD];
        unpack_integers(w, exact ? NULL : w->layout.table, kblock, quad, integers);
        for (int column = 0; column < MK_QUAD; column++)
            for (int row = 0; row < MK_PANEL; row++)
                values[column][row] =
                    exact ? exact[integers[row][column]] : (float)integers[row][column];
        return;
    }
    const uint8_t *bytes = kblock + mk_wide_quad_offset(w->plane_stride, w->layout.bits, quad);
    if (w->layout.values == MK_FLOAT32) widen_floats(bytes, MK_FLOAT32, 4, values);
    else if (w->layout.values == MK_BFLOAT16) widen_floats(bytes, MK_BFLOAT16, 2, values);
    else if (w->layout.values == MK_FLOAT16) widen_floats(bytes, MK_FLOAT16, 2, values);
    else widen_floats(bytes, MK_FLOAT8, 1, values);
}

/* A span of one token's activations. */
struct span {
    const int8_t *codes;
    float scale, sum;
};

static struct span span_at(const struct mk_packed *w, const void *x, int64_t first) {
    if (mk_variants[w->variant].two_level) {
        const struct mk_q8_superblock *block =
            (const struct mk_q8_superblock *)x + first / MK_SUPERBLOCK;
        int sum = block->sums_by_16[first % MK_SUPERBLOCK / SPAN];
        return (struct span){block->codes + first % MK_SUPERBLOCK, block->scale, (float)sum};
    }
    const struct mk_q8 *kblock = (const struct mk_q8 *)x + first / MK_KBLOCK;
    return (struct span){kblock->codes + first % MK_KBLOCK, kblock->scale,
                         kblock->sums[first % MK_KBLOCK / SPAN]};
}

static void add_integer_span(int16_t values[MK_PANEL][SPAN], const struct terms *terms,
                             struct span x, float *restrict sums) {
    int16_t codes[SPAN];
    int32_t dots[MK_PANEL] = {0};
    for (int i = 0; i < SPAN; i++) codes[i] = (int16_t)x.codes[i];
    for (int row = 0; row < MK_PANEL; row++) {
        /* If this were unrolled, the compiler would not recognise it as a dot product. */
#pragma GCC unroll 1
        for (int i = 0; i < SPAN; i++) dots[row] += values[row][i] * codes[i];
    }
    for (int row = 0; row < MK_PANEL; row++)
        sums[row] +=
            x.scale * (terms->scales[row] * (float)dots[row] + terms->minimums[row] * x.sum);
}

void mk_panel_integer_portable(const struct mk_packed *w, int64_t panel, const void *const *x,
                               int64_t tokens, mk_panel_sums *sums) {
    struct terms terms;
    memset(sums, 0, tokens * sizeof *sums);
    for (int64_t first = 0; first < w->kblocks * MK_KBLOCK; first += SPAN) {
        if (first % w->layout.group == 0) load_terms(w, panel, first / w->layout.group, &terms);
        int64_t kblock = first / MK_KBLOCK;
        int16_t values[MK_PANEL][SPAN];
        for (int column = 0; column < SPAN; column += MK_QUAD) {
            int8_t quad[MK_PANEL][MK_QUAD];
            unpack_integers(w, w->layout.table, mk_kblock_codes(w, panel, kblock),
                            (int)(first % MK_KBLOCK + column) / MK_QUAD, quad);
            for (int row = 0; row < MK_PANEL; row++)
                for (int i = 0; i < MK_QUAD; i++) values[row][column + i] = (int16_t)quad[row][i];
        }
        for (int64_t t = 0; t < tokens; t++)
            add_integer_span(values, &terms, span_at(w, x[t], first), sums[t]);
    }
}

static void add_float_span(float weights[SPAN][MK_PANEL], const float *x, float *restrict sums) {
    float partial[MK_PANEL] = {0};
    for (int column = 0; column < SPAN; column++) {
#pragma GCC unroll 4
        for (int row = 0; row < MK_PANEL; row++) partial[row] += weights[column][row] * x[column];
    }
    for (int row = 0; row < MK_PANEL; row++) sums[row] += partial[row];
}

static void widen_span(const struct mk_packed *w, int64_t panel, int64_t first,
                       const struct terms *terms, float weights[restrict SPAN][MK_PANEL]) {
    for (int column = 0; column < SPAN; column += MK_QUAD)
        unpack_floats(w, mk_kblock_codes(w, panel, first / MK_KBLOCK),
                      (int)(first % MK_KBLOCK + column) / MK_QUAD, weights + column);
    for (int column = 0; w->layout.scaling != MK_SCALE_NONE && column < SPAN; column++)
        for (int row = 0; row < MK_PANEL; row++)
            weights[column][row] = weights[column][row] * terms->scales[row] + terms->minimums[row];
}

void mk_panel_floating_portable(const struct mk_packed *w, int64_t panel, const void *const *x,
                                int64_t tokens, mk_panel_sums *sums) {
    struct terms terms;
    memset(sums, 0, tokens * sizeof *sums);
    for (int64_t first = 0; first < w->kblocks * MK_KBLOCK; first += SPAN) {
        if (first % w->layout.group == 0) load_terms(w, panel, first / w->layout.group, &terms);
        float weights[SPAN][MK_PANEL];
        widen_span(w, panel, first, &terms, weights);
        for (int64_t t = 0; t < tokens; t++)
            add_float_span(weights, (const float *)x[t] + first, sums[t]);
    }
}

void mk_widen_portable(const struct mk_packed *w, int64_t panel, int64_t first, float *out) {
    struct terms terms;
    int64_t columns = mk_min(MK_SUPER_KBLOCKS, w->kblocks - first) * MK_KBLOCK;
    for (int64_t i = 0; i < columns; i += SPAN) {
        int64_t column = first * MK_KBLOCK + i;
        if (i == 0 || column % w->layout.group == 0)
            load_terms(w, panel, column / w->layout.group, &terms);
        widen_span(w, panel, column, &terms, (mk_panel_sums *)out + i);
    }
}
