/* Reads the compute layout of format/packed.h. A thread takes one K-block of `rows` neighbouring
 * rows, from `row` of the panel on. `rows` is a constant: 1, or PATCH for loads of 16 bytes. */

enum { PATCH = 4 };

CONSTANT struct mk_piece code_pieces[5][MK_QUADS][MK_PIECES] = MK_CODE_PIECES;

INLINE bool is_integer(GLOBAL const struct mk_gpu_matrix *m) { return m->values <= MK_SIGNED; }

INLINE GLOBAL const uint8_t *kblock_codes(GLOBAL const uint8_t *weights,
                                          GLOBAL const struct mk_gpu_matrix *m, int panel,
                                          int kblock) {
    int kblock_bytes = m->bits < 8 ? MK_LINE : MK_LINE / 4 * m->bits;
    return weights + m->codes + (uint32_t)((panel * m->kblocks + kblock) * kblock_bytes);
}

/* One load, from a line that has `bytes` for each row. */
INLINE void load_lanes(GLOBAL const uint8_t *line, int bytes, int row, int rows, uint32_t *lanes) {
    GLOBAL const uint8_t *at = line + (uint32_t)(row * bytes);
    if (rows == 1) {
        lanes[0] = bytes == 4   ? *(GLOBAL const uint32_t *)at
                   : bytes == 2 ? *(GLOBAL const uint16_t *)at
                                : *at;
    } else if (bytes == 4) {
        split_words(*(GLOBAL const uint4 *)at, lanes);
    } else if (bytes == 2) {
        uint2 pair = *(GLOBAL const uint2 *)at;
        UNROLL for (int i = 0; i < PATCH; i++) {
            lanes[i] = (i < 2 ? pair.x : pair.y) >> 16 * (i % 2) & 0xFFFF;
        }
    } else {
        uint32_t word = *(GLOBAL const uint32_t *)at;
        UNROLL for (int i = 0; i < PATCH; i++) lanes[i] = word >> 8 * i & 0xFF;
    }
}

/* Integers: a word from each line. Nothing waits for them until unpack_codes(). */
INLINE void fetch_codes(GLOBAL const uint8_t *kblock, uint32_t plane_stride, int bits, int row,
                        int rows, uint32_t words[MK_QUADS][PATCH]) {
    UNROLL for (int i = 0; i < MK_QUADS; i++) {
        uint32_t at = bits == 8 ? i / 2 * plane_stride + i % 2 * MK_LINE : i * plane_stride;
        if (i < bits) load_lanes(kblock + at, 4, row, rows, words[i]);
    }
}

/* The table's entries for the four nibbles in the low half of `codes`. */
INLINE uint32_t look_up(GLOBAL const struct mk_gpu_matrix *m, uint32_t codes) {
    return pick_bytes(pick_bytes(m->table[0], m->table[1], codes),
                      pick_bytes(m->table[2], m->table[3], codes), 0x3210 | (codes & 0x8888) >> 1);
}

INLINE void unpack_width(GLOBAL const struct mk_gpu_matrix *m, int bits, bool table,
                         uint32_t words[MK_QUADS][PATCH], int r, uint32_t *quads) {
    UNROLL for (int q = 0; q < MK_QUADS; q++) {
        quads[q] = 0;
        UNROLL for (int i = 0; i < MK_PIECES; i++) {
            struct mk_piece piece = code_pieces[bits - 2][q][i];
            uint32_t mask = 0x01010101U * ((1U << piece.width) - 1);
            quads[q] |= (words[piece.plane][r] >> piece.from & mask) << piece.to;
        }
    }
    if (!table) return;
    UNROLL for (int q = 0; q < MK_QUADS; q += 2) {
        uint32_t nibbles = bits == 4 ? words[q / 2][r] : quads[q] | quads[q + 1] << 4;
        uint32_t low = look_up(m, nibbles), high = look_up(m, nibbles >> 16);
        quads[q] = pick_bytes(low, high, 0x6420);
        quads[q + 1] = pick_bytes(low, high, 0x7531);
    }
}

/* Turns row r of what fetch_codes() gave into quads of signed bytes. */
INLINE void unpack_codes(GLOBAL const struct mk_gpu_matrix *m, int bits,
                         uint32_t words[MK_QUADS][PATCH], int r, uint32_t *quads) {
    if (bits == 8) {
        UNROLL for (int q = 0; q < MK_QUADS; q++) quads[q] = words[q][r];
        return;
    }
#ifdef FOR_CPU
    unpack_width(m, bits, m->has_table, words, r, quads);
#else
    if (bits == 4 && m->has_table) unpack_width(m, 4, true, words, r, quads);
    else if (bits == 4) unpack_width(m, 4, false, words, r, quads);
    else if (bits == 3) unpack_width(m, 3, m->has_table, words, r, quads);
    else if (bits == 2) unpack_width(m, 2, false, words, r, quads);
    else if (bits == 5) unpack_width(m, 5, false, words, r, quads);
    else unpack_width(m, 6, false, words, r, quads);
#endif
}

/* The byte goes under the exponent of 2^23, which is quicker than a conversion. */
INLINE float byte_value(uint32_t quad, int index) {
    return as_float(pick_bytes(quad ^ 0x80808080U, 0x4B000000, 0x7440 + index)) - 8388736.0F;
}

/* NaN reads as 480; packing has moved it to the row's scale. */
INLINE float from_e4m3(uint32_t byte) {
    return from_f16((byte & 0x80) << 8 | (byte & 0x7F) << 7) * 256;
}

/* Floats: one quad, as values[column][row]. `kind` is a constant. */
INLINE void load_floats(GLOBAL const uint8_t *kblock, uint32_t plane_stride, int kind, int quad,
                        int row, int rows, float values[MK_QUAD][PATCH]) {
    int columns = kind == MK_BFLOAT16 || kind == MK_FLOAT8 ? 2 : 1; /* in a lane */
    int bytes = kind == MK_FLOAT32 || kind == MK_BFLOAT16 ? 4 : 2;
    UNROLL for (int c = 0; c < MK_QUAD; c += columns) {
        uint32_t lanes[PATCH];
        int line = (quad % 2 * MK_QUAD + c) / columns;
        load_lanes(kblock + quad / 2 * plane_stride + line * MK_PANEL * bytes, bytes, row, rows,
                   lanes);
        UNROLL for (int r = 0; r < rows; r++) {
            values[c][r] = kind == MK_FLOAT32    ? as_float(lanes[r])
                           : kind == MK_BFLOAT16 ? as_float(lanes[r] << 16)
                           : kind == MK_FLOAT16  ? from_f16(lanes[r])
                                                 : from_e4m3(lanes[r]);
            if (kind == MK_BFLOAT16) values[c + 1][r] = as_float(lanes[r] & 0xFFFF0000U);
            if (kind == MK_FLOAT8) values[c + 1][r] = from_e4m3(lanes[r] >> 8);
        }
    }
}

#ifdef FOR_CPU
#define FOR_FLOAT_KIND(kind, CALL) CALL(kind)
#else
#define FOR_FLOAT_KIND(kind, CALL)                                                                 \
    if ((kind) == MK_BFLOAT16) CALL(MK_BFLOAT16);                                                  \
    else if ((kind) == MK_FLOAT32) CALL(MK_FLOAT32);                                               \
    else if ((kind) == MK_FLOAT16) CALL(MK_FLOAT16);                                               \
    else CALL(MK_FLOAT8)
#endif

/* weight / factor = scale * value + minimum */
struct terms {
    float scales[PATCH], minimums[PATCH];
};

INLINE void load_scales(GLOBAL const uint8_t *line, int scaling, int row, int rows, float *scales) {
    uint32_t lanes[PATCH];
    if (scaling == MK_SCALE_E8M0) {
        load_lanes(line, 1, row, rows, lanes);
        UNROLL for (int r = 0; r < rows; r++) scales[r] = as_float(max(lanes[r] << 23, 0x400000U));
    } else if (scaling == MK_SCALE_F16) {
        load_lanes(line, 2, row, rows, lanes);
        UNROLL for (int r = 0; r < rows; r++) scales[r] = from_f16(lanes[r]);
    } else if (scaling == MK_SCALE_BF16) {
        load_lanes(line, 2, row, rows, lanes);
        UNROLL for (int r = 0; r < rows; r++) scales[r] = as_float(lanes[r] << 16);
    } else if (scaling == MK_SCALE_F32) {
        load_lanes(line, 4, row, rows, lanes);
        UNROLL for (int r = 0; r < rows; r++) scales[r] = as_float(lanes[r]);
    } else {
        load_lanes(line, 1, row, rows, lanes);
        UNROLL for (int r = 0; r < rows; r++) {
            scales[r] = (lanes[r] & 0x7F) == 0x7F ? NOT_A_NUMBER : from_e4m3(lanes[r]);
        }
    }
}

INLINE void load_two_levels(GLOBAL const uint8_t *supers, GLOBAL const uint8_t *record, int scaling,
                            int row, int rows, struct terms *terms) {
    uint32_t d[PATCH], m[PATCH] = {0}, scales[PATCH], offsets[PATCH] = {0};
    load_lanes(supers, 2, row, rows, d);
    load_lanes(record, 1, row, rows, scales);
    if (scaling != MK_SCALE_SUB_I8) load_lanes(supers + 2 * MK_PANEL, 2, row, rows, m);
    if (scaling == MK_SCALE_SUB_U8) load_lanes(record + MK_PANEL, 1, row, rows, offsets);
    UNROLL for (int r = 0; r < rows; r++) {
        int scale = scales[r], offset = offsets[r];
        if (scaling == MK_SCALE_SUB_I8) scale = (scale ^ 0x80) - 0x80;
        if (scaling == MK_SCALE_SUB_U4) offset = scale >> 4, scale &= 15;
        terms->scales[r] = from_f16(d[r]) * (float)scale;
        terms->minimums[r] = -from_f16(m[r]) * (float)offset;
    }
}

/* Where the d and m of a packed column lie, and where the scales of its group do. */
INLINE GLOBAL const uint8_t *super_record(GLOBAL const uint8_t *weights,
                                          GLOBAL const struct mk_gpu_matrix *m, int panel,
                                          uint32_t column) {
    return weights + m->scales + (uint32_t)(panel * m->panel_scale_bytes) +
           column / MK_SUPERBLOCK * m->super_bytes;
}

INLINE GLOBAL const uint8_t *group_record(GLOBAL const uint8_t *weights,
                                          GLOBAL const struct mk_gpu_matrix *m, int panel,
                                          uint32_t column) {
    return weights + m->scales + (uint32_t)(panel * m->panel_scale_bytes) +
           ((column / MK_SUPERBLOCK + 1) * m->header_bytes + column / m->group * m->record_bytes);
}

/* The terms of the group that holds a packed column. */
INLINE void load_terms(GLOBAL const uint8_t *weights, GLOBAL const struct mk_gpu_matrix *m,
                       int panel, uint32_t column, int row, int rows, struct terms *terms) {
    UNROLL for (int r = 0; r < rows; r++) terms->scales[r] = 1, terms->minimums[r] = 0;
    if (m->scaling == MK_SCALE_NONE) return;
    GLOBAL const uint8_t *record = group_record(weights, m, panel, column);
    uint32_t points[PATCH] = {0};
    if (m->header_bytes) {
        load_two_levels(super_record(weights, m, panel, column), record, m->scaling, row, rows,
                        terms);
    } else {
        if (m->offset == MK_OFFSET_ZERO_POINT)
            load_lanes(record + m->record_bytes - MK_PANEL, 1, row, rows, points);
        load_scales(record, m->scaling, row, rows, terms->scales);
        if (m->offset == MK_OFFSET_MINIMUM)
            load_scales(record + m->record_bytes / 2, m->scaling, row, rows, terms->minimums);
    }
    UNROLL for (int r = 0; r < rows; r++) {
        terms->minimums[r] -= terms->scales[r] * (m->zero + (float)points[r]);
    }
}

/* For both spans of a K-block. With `whole`, a constant, no group begins within a K-block. */
INLINE void load_kblock_terms(GLOBAL const uint8_t *weights, GLOBAL const struct mk_gpu_matrix *m,
                              bool whole, int panel, int kblock, int row, int rows,
                              struct terms *terms) {
    load_terms(weights, m, panel, kblock * MK_KBLOCK, row, rows, &terms[0]);
    UNROLL for (int r = 0; r < rows; r++) {
        terms[1].scales[r] = terms[0].scales[r];
        terms[1].minimums[r] = terms[0].minimums[r];
    }
    if (!whole && m->group % MK_KBLOCK)
        load_terms(weights, m, panel, kblock * MK_KBLOCK + MK_GPU_SPAN, row, rows, &terms[1]);
}

INLINE float row_bias(GLOBAL const uint8_t *weights, GLOBAL const struct mk_gpu_matrix *m,
                      int row) {
    return m->bias ? ((GLOBAL const float *)(weights + m->bias))[row] : 0;
}

INLINE void load_float_kblock(GLOBAL const uint8_t *kblock, uint32_t plane_stride, int kind,
                              int row, float *values) {
    UNROLL for (int q = 0; q < MK_QUADS; q++) {
        float quad[MK_QUAD][PATCH];
        load_floats(kblock, plane_stride, kind, q, row, 1, quad);
        UNROLL for (int c = 0; c < MK_QUAD; c++) values[q * MK_QUAD + c] = quad[c][0];
    }
}

/* One K-block of one row, without the factor. */
INLINE void decode_kblock(GLOBAL const uint8_t *weights, GLOBAL const struct mk_gpu_matrix *m,
                          bool integer, int row, int kblock, float *values) {
    int panel = row / MK_PANEL, lane = row % MK_PANEL;
    GLOBAL const uint8_t *codes = kblock_codes(weights, m, panel, kblock);
    uint32_t words[MK_QUADS][PATCH] = {{0}};
    if (integer) fetch_codes(codes, m->plane_stride, m->bits, lane, 1, words);
    struct terms terms[2];
    load_kblock_terms(weights, m, false, panel, kblock, lane, 1, terms);
    if (integer) {
        uint32_t quads[MK_QUADS];
        unpack_codes(m, m->bits, words, 0, quads);
        UNROLL for (int i = 0; i < MK_KBLOCK; i++) {
            values[i] = byte_value(quads[i / MK_QUAD], i % MK_QUAD);
        }
    } else {
#define FLOAT_KBLOCK(kind) load_float_kblock(codes, m->plane_stride, kind, lane, values)
        FOR_FLOAT_KIND(m->values, FLOAT_KBLOCK);
    }
    UNROLL for (int i = 0; i < MK_KBLOCK; i++) {
        int span = i / MK_GPU_SPAN;
        values[i] = fma(values[i], terms[span].scales[0], terms[span].minimums[0]);
    }
}
