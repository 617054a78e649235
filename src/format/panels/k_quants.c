/* The blocks of 256 weights with two levels of scales. format/gguf/k_quants.c and tables.c describe
 * them in bytes, where this file counts in words. */
#include "format/panels/lanes.h"

enum { MOST_WORDS = 52, KBLOCKS = MK_SUPERBLOCK / MK_KBLOCK };

/* The words of a block, for each group of four rows. */
typedef mk_lanes block_words[MK_PANEL_VECTORS][MOST_WORDS];

/* Returns a quad's codes, a byte each. */
MK_INLINE mk_lanes quad_of(moekit_format format, const mk_lanes *words, int kblock, int quad) {
    int pair = 8 * (kblock / 2) + quad;
    int four = 8 * (kblock / 4) + quad;
    switch (format) {
    case MOEKIT_Q2_K: return mk_move_lane_bits(words[4 + four], kblock % 4 * 2, 2, 0);
    case MOEKIT_Q3_K:
        return mk_move_lane_bits(words[8 + four], kblock % 4 * 2, 2, 0) |
               mk_move_lane_bits(words[quad], kblock, 1, 2);
    case MOEKIT_Q4_K: return mk_move_lane_bits(words[4 + pair], kblock % 2 * 4, 4, 0);
    case MOEKIT_Q5_K:
        return mk_move_lane_bits(words[12 + pair], kblock % 2 * 4, 4, 0) |
               mk_move_lane_bits(words[4 + quad], kblock, 1, 4);
    case MOEKIT_Q6_K:
        return mk_move_lane_bits(words[16 * (kblock / 4) + 8 * (kblock % 2) + quad],
                                 kblock / 2 % 2 * 4, 4, 0) |
               mk_move_lane_bits(words[32 + four], kblock % 4 * 2, 2, 4);
    default: return mk_move_lane_bits(words[2 + 4 * kblock + quad % 4], quad / 4 * 4, 4, 0);
    }
}

/* Subtracts 32 from each byte, of six bits, without a borrow from its neighbour. */
MK_INLINE mk_lanes less_32(mk_lanes bytes) { return (bytes + 0x60606060U) ^ 0x80808080U; }

MK_INLINE mk_lanes iq4_xs_scales(const mk_lanes *words, int i) {
    mk_lanes scales = {0};
#pragma GCC unroll 4
    for (int byte = 0; byte < 4; byte++) {
        int group = 4 * i + byte;
        scales |= ((words[1] >> 4 * group & 15) | (words[0] >> (16 + 2 * group) & 3) << 4)
                  << 8 * byte;
    }
    return less_32(scales);
}

/* Returns the scales of groups 4 * i to 4 * i + 3, a byte each. Q4_K and Q5_K have eight groups,
 * and give their minimums for an i of 2 and 3. */
MK_INLINE mk_lanes four_scales(moekit_format format, const mk_lanes *words, int i) {
    switch (format) {
    case MOEKIT_Q2_K: return words[i];
    case MOEKIT_Q3_K:
        return less_32(mk_move_lane_bits(words[24 + i % 2], i / 2 * 4, 4, 0) |
                       mk_move_lane_bits(words[26], 2 * i, 2, 4));
    case MOEKIT_Q6_K: return words[48 + i];
    case MOEKIT_IQ4_XS: return iq4_xs_scales(words, i);
    default:
        if (i % 2 == 0) return mk_move_lane_bits(words[1 + i / 2], 0, 6, 0);
        return mk_move_lane_bits(words[3], i / 2 * 4, 4, 0) |
               mk_move_lane_bits(words[1 + i / 2], 6, 2, 4);
    }
}

/* Each of a word's four bytes goes to a record of its own. */
MK_INLINE void write_four_scales(moekit_format format, block_words words, int i,
                                 uint8_t *restrict out, int64_t record) {
    union mk_panel_word scales;
#pragma GCC unroll 4
    for (int v = 0; v < MK_PANEL_VECTORS; v++) scales.vectors[v] = four_scales(format, words[v], i);
    for (int byte = 0; byte < 4; byte++, out += record) mk_write_bytes(&scales, byte, out);
}

struct block_type {
    moekit_format format;
    int bits, bytes;
    int d_offset, halves; /* where d is, and 2 if m follows it */
    int groups;
    bool has_minimums; /* in bytes of their own */
};

/* Returns where the next super-block's scales begin. */
MK_INLINE uint8_t *write_scales(struct block_type type, const uint8_t *block, int64_t stride,
                                block_words words, uint8_t *out) {
    for (int64_t i = 0; i < type.halves; i++)
        out = mk_write_field(block + type.d_offset + 2 * i, stride, 2, out);
    int64_t record = type.has_minimums ? 2 * MK_PANEL : MK_PANEL;
#pragma GCC unroll 4
    for (int i = 0; i < type.groups / 4; i++, out += 4 * record) {
        write_four_scales(type.format, words, i, out, record);
        if (type.has_minimums) write_four_scales(type.format, words, 2 + i, out + MK_PANEL, record);
    }
    return out;
}

MK_INLINE void write_codes(struct block_type type, block_words words, uint8_t *out,
                           int64_t plane_stride) {
    for (int v = 0; v < MK_PANEL_VECTORS; v++, out += sizeof(mk_lanes))
#pragma GCC unroll 8
        for (int kblock = 0; kblock < KBLOCKS; kblock++) {
            mk_lanes quads[MK_QUADS];
#pragma GCC unroll 8
            for (int quad = 0; quad < MK_QUADS; quad++)
                quads[quad] = quad_of(type.format, words[v], kblock, quad);
            mk_write_quads(quads, type.bits, out + (int64_t)kblock * MK_LINE, plane_stride);
        }
}

MK_INLINE void pack_panel(const struct mk_packed *packed, int64_t panel, const uint8_t *block,
                          int64_t stride, struct block_type type) {
    uint8_t *scales = packed->scales + panel * packed->panel_scale_bytes;
    for (int64_t kblock = 0; kblock < packed->kblocks; kblock += KBLOCKS, block += type.bytes) {
        block_words words;
        for (int64_t v = 0; v < MK_PANEL_VECTORS; v++)
            mk_transpose_run(block + v * MK_LANES * stride, stride, type.bytes / 4, words[v]);
        write_codes(type, words, (uint8_t *)mk_kblock_codes(packed, panel, kblock),
                    packed->plane_stride);
        scales = write_scales(type, block, stride, words, scales);
    }
}

#define DEFINE_PACKER(name, ...)                                                                   \
    void mk_pack_##name##_panel(const struct mk_packed *packed, int64_t panel,                     \
                                const uint8_t *rows, int64_t stride) {                             \
        pack_panel(packed, panel, rows, stride, (struct block_type){__VA_ARGS__});                 \
    }

DEFINE_PACKER(q2_k, MOEKIT_Q2_K, 2, 84, .d_offset = 80, .halves = 2, .groups = 16)
DEFINE_PACKER(q3_k, MOEKIT_Q3_K, 3, 110, .d_offset = 108, .halves = 1, .groups = 16)
DEFINE_PACKER(q4_k, MOEKIT_Q4_K, 4, 144, .halves = 2, .groups = 8, .has_minimums = true)
DEFINE_PACKER(q5_k, MOEKIT_Q5_K, 5, 176, .halves = 2, .groups = 8, .has_minimums = true)
DEFINE_PACKER(q6_k, MOEKIT_Q6_K, 6, 210, .d_offset = 208, .halves = 1, .groups = 16)
DEFINE_PACKER(iq4_xs, MOEKIT_IQ4_XS, 4, 136, .halves = 1, .groups = 8)
