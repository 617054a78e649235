/* The 16 rows' blocks are transposed in words of four bytes. A word of codes is then a quad that
 * already lies in its row's lane, and the rest is masks and shifts on whole vectors. */
#include "format/panels.h"

#include "format/format.h"

/* Every CPU has vectors of this size, so no instruction set needs code of its own. */
typedef uint32_t lanes __attribute__((vector_size(16)));

enum {
    LANES = 4,
    VECTORS = MK_PANEL / LANES,
    MOST_WORDS = 52,
    KBLOCKS = MK_SUPERBLOCK / MK_KBLOCK
};

/* One word of a block, in each row. */
union word {
    lanes vectors[VECTORS];
    uint32_t rows[MK_PANEL];
};

MK_INLINE lanes zip_low(lanes a, lanes b) { return (lanes){a[0], b[0], a[1], b[1]}; }
MK_INLINE lanes zip_high(lanes a, lanes b) { return (lanes){a[2], b[2], a[3], b[3]}; }

MK_INLINE void transpose(const uint8_t *block, int64_t stride, int count, union word *words) {
    for (int v = 0; v < VECTORS; v++, block += LANES * stride)
        for (int64_t w = 0; w + LANES <= count; w += LANES) {
            lanes in[LANES];
            for (int r = 0; r < LANES; r++) memcpy(&in[r], block + r * stride + w * 4, sizeof *in);
            lanes even[] = {zip_low(in[0], in[2]), zip_high(in[0], in[2])};
            lanes odd[] = {zip_low(in[1], in[3]), zip_high(in[1], in[3])};
            for (int64_t i = 0; i < 2; i++) {
                words[w + 2 * i].vectors[v] = zip_low(even[i], odd[i]);
                words[w + 2 * i + 1].vectors[v] = zip_high(even[i], odd[i]);
            }
        }
}

/* As mk_move_bits(). */
MK_INLINE lanes move_bits(lanes word, int from, int width, int to) {
    return (from > to ? word >> (from - to) : word << (to - from)) &
           0x01010101U * ((1U << width) - 1) << to;
}

/* Returns a quad's codes, a byte each. format/gguf/k_quants.c describes the blocks. */
MK_INLINE lanes quad_of(const union word *words, int bits, int kblock, int quad, int v) {
    if (bits == 6) {
        int half = kblock / 4;
        lanes low = words[16 * half + 8 * (kblock % 2) + quad].vectors[v];
        lanes high = words[32 + 8 * half + quad].vectors[v];
        return move_bits(low, kblock / 2 % 2 * 4, 4, 0) | move_bits(high, kblock % 4 * 2, 2, 4);
    }
    lanes low = words[(bits == 5 ? 12 : 4) + 8 * (kblock / 2) + quad].vectors[v];
    low = move_bits(low, kblock % 2 * 4, 4, 0);
    return bits == 5 ? low | move_bits(words[4 + quad].vectors[v], kblock, 1, 4) : low;
}

MK_INLINE void write_codes(const union word *words, int bits, uint8_t *out, int64_t plane_stride) {
    for (int v = 0; v < VECTORS; v++, out += sizeof(lanes))
#pragma GCC unroll 8
        for (int kblock = 0; kblock < KBLOCKS; kblock++) {
            lanes planes[6] = {{0}};
#pragma GCC unroll 8
            for (int quad = 0; quad < MK_QUADS; quad++)
#pragma GCC unroll 3
                for (int i = 0; i < MK_PIECES; i++) {
                    struct mk_piece piece = mk_code_piece(bits, quad, i);
                    planes[piece.plane] |= move_bits(quad_of(words, bits, kblock, quad, v),
                                                     piece.to, piece.width, piece.from);
                }
#pragma GCC unroll 6
            for (int plane = 0; plane < bits; plane++)
                memcpy(out + plane * plane_stride + (int64_t)kblock * MK_LINE, &planes[plane],
                       sizeof(lanes));
        }
}

/* Each of a word's four bytes goes to a record of its own. */
MK_INLINE void write_bytes(const union word *restrict word, uint8_t *restrict out, int64_t record) {
    for (int byte = 0; byte < 4; byte++, out += record)
#pragma omp simd
        for (int row = 0; row < MK_PANEL; row++) out[row] = (uint8_t)(word->rows[row] >> 8 * byte);
}

MK_INLINE void write_halves(const uint8_t *block, int64_t stride, uint8_t *out) {
    for (int64_t row = 0; row < MK_PANEL; row++) memcpy(out + 2 * row, block + row * stride, 2);
}

MK_INLINE void write_six_bit_scales(const union word *words, uint8_t *records) {
    const int64_t record = (int64_t)2 * MK_PANEL; /* the scales, then the minimums */
    for (int i = 0; i < 2; i++, records += MK_PANEL) {
        union word first;
        union word last;
        for (int v = 0; v < VECTORS; v++) {
            first.vectors[v] = move_bits(words[1 + i].vectors[v], 0, 6, 0);
            last.vectors[v] = move_bits(words[3].vectors[v], 4 * i, 4, 0) |
                              move_bits(words[1 + i].vectors[v], 6, 2, 4);
        }
        write_bytes(&first, records, record);
        write_bytes(&last, records + 4 * record, record);
    }
}

MK_INLINE void pack_panel(const struct mk_packed *packed, int64_t panel, const uint8_t *block,
                          int64_t stride, int bits, int block_bytes) {
    const int64_t halves = MK_PANEL * sizeof(uint16_t);
    int64_t superblocks = packed->columns / MK_SUPERBLOCK;
    int64_t scale_bytes = packed->panel_scale_bytes / superblocks;
    uint8_t *scales = packed->scales + panel * packed->panel_scale_bytes;
    for (int64_t i = 0; i < superblocks; i++, block += block_bytes, scales += scale_bytes) {
        union word words[MOST_WORDS];
        transpose(block, stride, block_bytes / 4, words);
        write_codes(words, bits, (uint8_t *)mk_kblock_codes(packed, panel, i * KBLOCKS),
                    packed->plane_stride);
        if (bits == 6) {
            write_halves(block + 208, stride, scales);
            for (int64_t w = 0; w < 4; w++)
                write_bytes(&words[48 + w], scales + halves + w * 4 * MK_PANEL, MK_PANEL);
        } else {
            write_halves(block, stride, scales);
            write_halves(block + 2, stride, scales + halves);
            write_six_bit_scales(words, scales + 2 * halves);
        }
    }
}

static void pack_q4_k(const struct mk_packed *w, int64_t panel, const uint8_t *rows,
                      int64_t stride) {
    pack_panel(w, panel, rows, stride, 4, 144);
}

static void pack_q5_k(const struct mk_packed *w, int64_t panel, const uint8_t *rows,
                      int64_t stride) {
    pack_panel(w, panel, rows, stride, 5, 176);
}

static void pack_q6_k(const struct mk_packed *w, int64_t panel, const uint8_t *rows,
                      int64_t stride) {
    pack_panel(w, panel, rows, stride, 6, 210);
}

mk_panel_packer *mk_panel_packer_for(moekit_format format) {
    switch (format) {
    case MOEKIT_Q4_K: return pack_q4_k;
    case MOEKIT_Q5_K: return pack_q5_k;
    case MOEKIT_Q6_K: return pack_q6_k;
    default: return NULL;
    }
}
