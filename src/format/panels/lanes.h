/* What the panel packers share. They transpose the stored rows in words of four bytes. A word of
 * codes is then a quad that already lies in its row's lane, and the rest is masks and shifts on
 * whole vectors. */
#ifndef MK_FORMAT_PANELS_LANES_H
#define MK_FORMAT_PANELS_LANES_H

#include "format/panels/panels.h"

/* Every CPU has vectors of this size, so no instruction set needs code of its own. */
typedef uint32_t mk_lanes __attribute__((vector_size(16)));

enum { MK_LANES = 4, MK_PANEL_VECTORS = MK_PANEL / MK_LANES };

/* One word of each of a panel's rows. */
union mk_panel_word {
    mk_lanes vectors[MK_PANEL_VECTORS];
    uint32_t rows[MK_PANEL];
};

MK_INLINE mk_lanes mk_zip_low(mk_lanes a, mk_lanes b) { return (mk_lanes){a[0], b[0], a[1], b[1]}; }

MK_INLINE mk_lanes mk_zip_high(mk_lanes a, mk_lanes b) {
    return (mk_lanes){a[2], b[2], a[3], b[3]};
}

/* Reads 16 bytes of each of four rows. `words[i]` gets word i of every row. */
MK_INLINE void mk_transpose_words(const uint8_t *rows, int64_t stride, mk_lanes words[MK_LANES]) {
    mk_lanes in[MK_LANES];
#pragma GCC unroll 4
    for (int row = 0; row < MK_LANES; row++) memcpy(&in[row], rows + row * stride, sizeof *in);
    mk_lanes even[] = {mk_zip_low(in[0], in[2]), mk_zip_high(in[0], in[2])};
    mk_lanes odd[] = {mk_zip_low(in[1], in[3]), mk_zip_high(in[1], in[3])};
#pragma GCC unroll 2
    for (int64_t i = 0; i < 2; i++) {
        words[2 * i] = mk_zip_low(even[i], odd[i]);
        words[2 * i + 1] = mk_zip_high(even[i], odd[i]);
    }
}

/* The same for `count` words, at least four. A last group of fewer than four overlaps the one
 * before it, so that nothing past the words is read. */
MK_INLINE void mk_transpose_run(const uint8_t *rows, int64_t stride, int64_t count,
                                mk_lanes *words) {
#pragma GCC unroll 16
    for (int64_t word = 0; word < count; word += MK_LANES) {
        int64_t first = mk_min(word, count - MK_LANES);
        mk_transpose_words(rows + first * 4, stride, words + first);
    }
}

/* As mk_move_bits(). */
MK_INLINE mk_lanes mk_move_lane_bits(mk_lanes word, int from, int width, int to) {
    return (from > to ? word >> (from - to) : word << (to - from)) &
           0x01010101U * ((1U << width) - 1) << to;
}

/* Writes four rows of a K-block, from quads that have a byte for each code. */
MK_INLINE void mk_write_quads(const mk_lanes quads[MK_QUADS], int bits, uint8_t *out,
                              int64_t plane_stride) {
    if (bits == 8) {
#pragma GCC unroll 8
        for (int quad = 0; quad < MK_QUADS; quad++)
            memcpy(out + mk_wide_quad_offset(plane_stride, 8, quad), &quads[quad], sizeof *quads);
        return;
    }
    mk_lanes planes[6] = {{0}};
#pragma GCC unroll 8
    for (int quad = 0; quad < MK_QUADS; quad++)
#pragma GCC unroll 3
        for (int i = 0; i < MK_PIECES; i++) {
            struct mk_piece piece = mk_code_piece(bits, quad, i);
            planes[piece.plane] |=
                mk_move_lane_bits(quads[quad], piece.to, piece.width, piece.from);
        }
#pragma GCC unroll 6
    for (int plane = 0; plane < bits; plane++)
        memcpy(out + plane * plane_stride, &planes[plane], sizeof *planes);
}

/* Brings one field of a block together from all 16 rows, and returns where it ends in `out`. */
MK_INLINE uint8_t *mk_write_field(const uint8_t *field, int64_t stride, int64_t bytes,
                                  uint8_t *out) {
#pragma GCC unroll 16
    for (int64_t row = 0; row < MK_PANEL; row++)
        memcpy(out + row * bytes, field + row * stride, bytes);
    return out + MK_PANEL * bytes;
}

/* Writes one byte of each row's word. */
MK_INLINE void mk_write_bytes(const union mk_panel_word *restrict word, int byte,
                              uint8_t *restrict out) {
#pragma omp simd
    for (int row = 0; row < MK_PANEL; row++) out[row] = (uint8_t)(word->rows[row] >> 8 * byte);
}

#endif
