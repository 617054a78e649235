/* The IQ types, whose blocks of 256 index a codebook (ggml's "grid") of several weights per entry.
 * Each has a function that reads its block's fields. A grid has few distinct values, so splitting
 * then gives each weight a small code of its own. */
#include "format/gguf/blocks.h"

/* Seven signs are stored. The eighth makes the number of minus signs even. */
static uint8_t seven_signs(uint32_t bits) {
    bits &= 0x7F;
    return (uint8_t)(bits | (uint32_t)__builtin_parity(bits) << 7);
}

MK_INLINE void read_scales(const uint8_t *nibbles, int count, struct mk_indexed_block *out) {
    for (int i = 0; i < count; i++) out->scales[i] = (uint8_t)mk_field(nibbles, i, 4);
}

/* A group's word of four times seven signs, and a scale. */
MK_INLINE void read_group_word(const uint8_t *bytes, int64_t group, struct mk_indexed_block *out) {
    uint32_t word = mk_load_u32(bytes);
    out->scales[group] = (uint8_t)(word >> 28);
    for (int i = 0; i < 4; i++) out->signs[4 * group + i] = seven_signs(word >> 7 * i);
}

/* h d, 8 times ([4] indices, a group's word) */
static void read_iq2_xxs(const uint8_t *restrict block, struct mk_indexed_block *restrict out) {
    out->d = mk_load_u16(block);
    for (int64_t group = 0; group < 8; group++) {
        for (int i = 0; i < 4; i++) out->indices[4 * group + i] = block[2 + 8 * group + i];
        read_group_word(block + 6 + 8 * group, group, out);
    }
}

/* h d, 32 times 16 bits of an index and signs, [8] scales */
static void read_iq2_xs(const uint8_t *restrict block, struct mk_indexed_block *restrict out) {
    out->d = mk_load_u16(block);
    for (int64_t i = 0; i < 32; i++) {
        uint16_t word = mk_load_u16(block + 2 + 2 * i);
        out->indices[i] = word & 511;
        out->signs[i] = seven_signs(word >> 9);
    }
    read_scales(block + 66, 16, out);
}

/* h d, [32] indices, [32] signs, [8] high bits of the indices, [8] scales */
static void read_iq2_s(const uint8_t *restrict block, struct mk_indexed_block *restrict out) {
    out->d = mk_load_u16(block);
    for (int i = 0; i < 32; i++)
        out->indices[i] = (uint16_t)(block[2 + i] | mk_field(block + 66, i, 2) << 8);
    memcpy(out->signs, block + 34, 32);
    read_scales(block + 74, 16, out);
}

/* h d, [64] indices, 8 groups' words */
static void read_iq3_xxs(const uint8_t *restrict block, struct mk_indexed_block *restrict out) {
    out->d = mk_load_u16(block);
    for (int i = 0; i < 64; i++) out->indices[i] = block[2 + i];
    for (int64_t group = 0; group < 8; group++) read_group_word(block + 66 + 4 * group, group, out);
}

/* h d, [64] indices, [8] their high bits, [32] signs, [4] scales */
static void read_iq3_s(const uint8_t *restrict block, struct mk_indexed_block *restrict out) {
    out->d = mk_load_u16(block);
    for (int i = 0; i < 64; i += 8)
        for (int j = 0; j < 8; j++)
            out->indices[i + j] = (uint16_t)(block[2 + i + j] | (block[66 + i / 8] >> j & 1) << 8);
    memcpy(out->signs, block + 74, 32);
    read_scales(block + 106, 8, out);
}

/* h d, [32] indices, 8 times 16 bits of their high bits, a scale and the sign of a shift */
static void read_iq1_s(const uint8_t *restrict block, struct mk_indexed_block *restrict out) {
    out->d = mk_load_u16(block);
    for (int64_t group = 0; group < 8; group++) {
        uint32_t word = mk_load_u16(block + 34 + 2 * group);
        out->scales[group] = (uint8_t)(word >> 12);
        for (int i = 0; i < 4; i++)
            out->indices[4 * group + i] =
                (uint16_t)(block[2 + 4 * group + i] | (word >> 3 * i & 7) << 8);
    }
}

/* [32] indices, [16] their high bits and shift signs, 4 times 16 bits of four scales and a nibble
 * of d */
static void read_iq1_m(const uint8_t *restrict block, struct mk_indexed_block *restrict out) {
    for (int i = 0; i < 32; i++) {
        int high = mk_field(block + 32, i, 4);
        out->indices[i] = (uint16_t)(block[i] | (high & 7) << 8);
        out->signs[i] = (uint8_t)(high >> 3);
    }
    out->d = 0;
    for (int64_t i = 0; i < 4; i++) {
        uint32_t word = mk_load_u16(block + 48 + 2 * i);
        for (int j = 0; j < 4; j++) out->scales[4 * i + j] = word >> 3 * j & 7;
        out->d |= (uint16_t)(word >> 12 << 4 * i);
    }
}

/* Gives each of an entry's four nibbles the byte of its column. */
static uint64_t spread_nibbles(uint32_t entry) { return (entry | entry << 12) & 0x0F0F0F0F; }

/* Returns the codes of columns 8 * i to 8 * i + 7. */
MK_INLINE uint64_t eight_codes(struct mk_codebook book, const struct mk_indexed_block *block,
                               int64_t i) {
    uint64_t levels;
    if (book.entry_columns == 4) {
        levels = spread_nibbles(book.grid[block->indices[2 * i]]) |
                 spread_nibbles(book.grid[block->indices[2 * i + 1]]) << 32;
    } else {
        levels = spread_nibbles(book.grid[block->indices[i]]);
        levels = (levels | levels << 30) & 0x0303030303030303U;
    }
    switch (book.signs) {
    case MK_SIGNS_BY_WEIGHT:
        return levels | mk_spread_bits(block->signs[i]) << (book.code_bits - 1);
    case MK_SIGNS_BY_WEIGHT_EVENLY:
        return (levels | 0x0808080808080808U) ^ mk_spread_bits(block->signs[i]) * 15;
    case MK_SIGNS_BY_ENTRY: return levels | block->signs[i] * 0x0404040404040404U;
    default: return levels;
    }
}

MK_INLINE void split(struct mk_codebook book, const struct mk_indexed_block *restrict block,
                     struct mk_row out) {
    out.super_scales[0] = block->d;
    if (book.signs == MK_SIGNS_BY_GROUP) out.super_scales[1] = block->d;
    for (int64_t i = 0; i < MK_SUPERBLOCK / 8; i++) {
        uint64_t codes = eight_codes(book, block, i);
        memcpy(out.codes + 8 * i, &codes, 8);
    }
    for (int i = 0; i < MK_SUPERBLOCK / book.group; i++) {
        out.scales[i] = mk_codebook_scale(book, block->scales[i]);
        if (book.signs == MK_SIGNS_BY_GROUP) out.offsets[i] = mk_codebook_minimum(block->scales[i]);
    }
}

#define DEFINE_SPLIT(name, ...)                                                                    \
    static void split_##name(const uint8_t *restrict block, const struct mk_row *out) {            \
        struct mk_indexed_block fields;                                                            \
        read_##name(block, &fields);                                                               \
        split(mk_codebook(mk_codebook_##name), &fields, *out);                                     \
    }
MK_CODEBOOKS(DEFINE_SPLIT)

/* These tables are indexed by a weight's level, with its sign in the bit above. The layout's zero
 * has been added to the values. IQ3_S's odd numbers from -15 to 15 need no table. */
static const int8_t iq1_table[16] = {2, 10, 18, 0, 0, 8, 16};
static const int8_t iq2_table[16] = {51, 68, 86, 0, 35, 18, 0};
static const int8_t iq3_table[16] = {66, 74, 82, 90, 98, 106, 114, 124,
                                     58, 50, 42, 34, 26, 18,  10,  0};

#define SCALES(columns) .group = (columns), .scaling = MK_SCALE_SUB_I8
#define IQ2_VALUES .bits = 3, .table = iq2_table, .largest = 86, .zero = 43, .unit = 0.125F

#define CODEBOOK(text, bytes, id, ...)                                                             \
    {                                                                                              \
        .name = (text), .storage = MK_BLOCKS, .block_weights = MK_SUPERBLOCK,                      \
        .block_bytes = (bytes), .split = split_##id, .codebook = mk_codebook_##id,                 \
        .read_indices = read_##id, .layout = {__VA_ARGS__},                                        \
    }

const struct mk_format mk_iq2_xxs = CODEBOOK("IQ2_XXS", 66, iq2_xxs, IQ2_VALUES, SCALES(32));
const struct mk_format mk_iq2_xs = CODEBOOK("IQ2_XS", 74, iq2_xs, IQ2_VALUES, SCALES(16));
const struct mk_format mk_iq2_s = CODEBOOK("IQ2_S", 82, iq2_s, IQ2_VALUES, SCALES(16));
const struct mk_format mk_iq3_xxs = CODEBOOK("IQ3_XXS", 98, iq3_xxs, .bits = 4, .table = iq3_table,
                                             .largest = 124, .zero = 62, .unit = 0.25F, SCALES(32));
const struct mk_format mk_iq3_s =
    CODEBOOK("IQ3_S", 110, iq3_s, MK_PLAIN_CODES(4), .zero = 7.5F, .unit = 2, SCALES(32));
const struct mk_format mk_iq1_s =
    CODEBOOK("IQ1_S", 50, iq1_s, MK_PLAIN_CODES(2), .group = 32, .scaling = MK_SCALE_SUB_U8,
             .offset = MK_OFFSET_MINIMUM, .unit = 0.125F);
const struct mk_format mk_iq1_m = CODEBOOK("IQ1_M", 56, iq1_m, .bits = 3, .table = iq1_table,
                                           .largest = 18, .zero = 9, .unit = 0.125F, SCALES(16));
