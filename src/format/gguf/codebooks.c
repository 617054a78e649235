/* The IQ types, whose blocks of 256 index a codebook (ggml's "grid") of several weights per entry.
 * A grid has few distinct values, so each weight becomes a small code of its own. That is larger
 * than in the file, but kernels need no codebook. */
#include "format/gguf/blocks.h"
#include "format/gguf/grids.h"

static uint64_t spread_pairs(uint64_t levels) {
    levels = (levels | levels << 24) & 0x000000FF000000FFU;
    levels = (levels | levels << 12) & 0x000F000F000F000FU;
    return (levels | levels << 6) & 0x0303030303030303U;
}

static uint64_t spread_nibbles(uint64_t first_four, uint64_t last_four) {
    uint64_t levels = first_four | last_four << 32;
    levels = (levels | levels << 8) & 0x00FF00FF00FF00FFU;
    return (levels | levels << 4) & 0x0F0F0F0F0F0F0F0FU;
}

/* Seven signs are stored. The eighth makes the number of minus signs even. */
static uint64_t spread_seven_signs(uint32_t bits) {
    bits &= 0x7F;
    return mk_spread_bits((uint8_t)(bits | (uint32_t)__builtin_parity(bits) << 7));
}

static void store_eight(const struct mk_row *out, int64_t index, uint64_t codes) {
    memcpy(out->codes + 8 * index, &codes, 8);
}

static uint8_t odd(uint32_t n) { return (uint8_t)(2 * n + 1); }

static void split_odd_nibbles(const uint8_t *nibbles, int count, const struct mk_row *out) {
    for (int i = 0; i < count; i++) out->scales[i] = odd(mk_field(nibbles, i, 4));
}

/* h d, 8 times ([4] indices, 32 bits of four sign groups and a scale) */
static void split_iq2_xxs(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 2);
    for (int64_t group = 0; group < 8; group++) {
        const uint8_t *indices = block + 2 + 8 * group;
        uint32_t word = mk_load_u32(indices + 4);
        out->scales[group] = odd(word >> 28);
        for (int i = 0; i < 4; i++)
            store_eight(out, 4 * group + i,
                        spread_pairs(mk_grid_iq2_xxs[indices[i]]) |
                            spread_seven_signs(word >> 7 * i) << 2);
    }
}

/* h d, 32 times 16 bits of an index and signs, [8] scales */
static void split_iq2_xs(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 2);
    for (int64_t i = 0; i < 32; i++) {
        uint32_t word = mk_load_u16(block + 2 + 2 * i);
        store_eight(out, i,
                    spread_pairs(mk_grid_iq2_xs[word & 511]) | spread_seven_signs(word >> 9) << 2);
    }
    split_odd_nibbles(block + 66, 16, out);
}

/* h d, [32] indices, [32] signs, [8] high bits of the indices, [8] scales */
static void split_iq2_s(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 2);
    for (int i = 0; i < 32; i++) {
        int index = block[2 + i] | mk_field(block + 66, i, 2) << 8;
        store_eight(out, i,
                    spread_pairs(mk_grid_iq2_s[index]) | mk_spread_bits(block[34 + i]) << 2);
    }
    split_odd_nibbles(block + 74, 16, out);
}

/* h d, [64] indices, 8 times 32 bits of four sign groups and a scale */
static void split_iq3_xxs(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 2);
    for (int64_t i = 0; i < 32; i++) {
        const uint8_t *pair = block + 2 + 2 * i;
        uint32_t word = mk_load_u32(block + 66 + i / 4 * 4);
        out->scales[i / 4] = odd(word >> 28);
        store_eight(out, i,
                    spread_nibbles(mk_grid_iq3_xxs[pair[0]], mk_grid_iq3_xxs[pair[1]]) |
                        spread_seven_signs(word >> i % 4 * 7) << 3);
    }
}

/* h d, [64] indices, [8] their high bits, [32] signs, [4] scales.
 * The odd numbers from -15 to 15 are evenly spaced, so they need no table. */
static void split_iq3_s(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 2);
    for (int i = 0; i < 32; i++) {
        int high = mk_field(block + 66, i, 2);
        uint64_t levels = spread_nibbles(mk_grid_iq3_s[block[2 + 2 * i] | (high & 1) << 8],
                                         mk_grid_iq3_s[block[3 + 2 * i] | (high & 2) << 7]);
        store_eight(out, i, (levels | 0x0808080808080808U) ^ mk_spread_bits(block[74 + i]) * 15);
    }
    split_odd_nibbles(block + 106, 8, out);
}

/* h d, [32] indices, 8 times 16 bits of their high bits, a scale and the sign of a shift by 1/8.
 * In eighths, a weight is 8 * scale * code - (7 or 9) * scale. */
static void split_iq1_s(const uint8_t *restrict block, const struct mk_row *out) {
    out->super_scales[0] = out->super_scales[1] = mk_load_u16(block);
    for (int64_t group = 0; group < 8; group++) {
        uint32_t word = mk_load_u16(block + 34 + 2 * group);
        int scale = odd(word >> 12 & 7);
        out->scales[group] = (uint8_t)(8 * scale);
        out->offsets[group] = (uint8_t)((word >> 15 ? 9 : 7) * scale);
        for (int i = 0; i < 4; i++) {
            uint32_t index = block[2 + 4 * group + i] | (word >> 3 * i & 7) << 8;
            store_eight(out, 4 * group + i, spread_pairs(mk_grid_iq1[index]));
        }
    }
}

/* [32] indices, [16] their high bits and shift signs, 4 times 16 bits of four scales and a nibble
 * of d */
static void split_iq1_m(const uint8_t *restrict block, const struct mk_row *out) {
    for (int i = 0; i < 32; i++) {
        int high = mk_field(block + 32, i, 4);
        uint64_t levels = spread_pairs(mk_grid_iq1[block[i] | (high & 7) << 8]);
        store_eight(out, i, levels | (high >> 3) * 0x0404040404040404U);
    }
    uint32_t d = 0;
    for (int64_t i = 0; i < 4; i++) {
        uint32_t word = mk_load_u16(block + 48 + 2 * i);
        for (int j = 0; j < 4; j++) out->scales[4 * i + j] = odd(word >> 3 * j & 7);
        d |= word >> 12 << 4 * i;
    }
    out->super_scales[0] = (uint16_t)d;
}

/* These tables are indexed by a weight's level, with its sign in the bit above. The layout's zero
 * has been added to the values. */
static const int8_t iq1_table[16] = {2, 10, 18, 0, 0, 8, 16};
static const int8_t iq2_table[16] = {51, 68, 86, 0, 35, 18, 0};
static const int8_t iq3_table[16] = {66, 74, 82, 90, 98, 106, 114, 124,
                                     58, 50, 42, 34, 26, 18,  10,  0};

#define SCALES(columns) .group = (columns), .scaling = MK_SCALE_SUB_I8
#define IQ2_VALUES .bits = 3, .table = iq2_table, .largest = 86, .zero = 43, .unit = 0.125F

const struct mk_format mk_iq2_xxs =
    MK_BLOCK_FORMAT("IQ2_XXS", 256, 66, split_iq2_xxs, IQ2_VALUES, SCALES(32));
const struct mk_format mk_iq2_xs =
    MK_BLOCK_FORMAT("IQ2_XS", 256, 74, split_iq2_xs, IQ2_VALUES, SCALES(16));
const struct mk_format mk_iq2_s =
    MK_BLOCK_FORMAT("IQ2_S", 256, 82, split_iq2_s, IQ2_VALUES, SCALES(16));
const struct mk_format mk_iq3_xxs =
    MK_BLOCK_FORMAT("IQ3_XXS", 256, 98, split_iq3_xxs, .bits = 4, .table = iq3_table,
                    .largest = 124, .zero = 62, .unit = 0.25F, SCALES(32));
const struct mk_format mk_iq3_s = MK_BLOCK_FORMAT("IQ3_S", 256, 110, split_iq3_s, MK_PLAIN_CODES(4),
                                                  .zero = 7.5F, .unit = 2, SCALES(32));
const struct mk_format mk_iq1_s =
    MK_BLOCK_FORMAT("IQ1_S", 256, 50, split_iq1_s, MK_PLAIN_CODES(2), .group = 32,
                    .scaling = MK_SCALE_SUB_U8, .offset = MK_OFFSET_MINIMUM, .unit = 0.125F);
const struct mk_format mk_iq1_m =
    MK_BLOCK_FORMAT("IQ1_M", 256, 56, split_iq1_m, .bits = 3, .table = iq1_table, .largest = 18,
                    .zero = 9, .unit = 0.125F, SCALES(16));
