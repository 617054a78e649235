/* The IQn_K and KS types of ik_llama.cpp, whose tables of values these are (MIT, Iwan Kawrakow).
 * A code indexes a table, and each group has a bit that shifts the whole table up a little. A KS
 * row starts with its one float scale, which split.c applies.
 *
 * Kernels look up at most 16 values. With 2 and 3 bits, the group's bit becomes each code's top
 * bit. With 4 bits it becomes a zero point. With 5 and 6 bits, the values themselves are kept. */
#include "format/gguf/blocks.h"

/* Each is followed by its shifted copy, and has the layout's zero added. */
static const int8_t two_bit_table[16] = {0, 18, 32, 48, 5, 23, 37, 53};
static const int8_t three_bit_table[16] = {0, 23, 40, 53, 64, 76, 91, 110,
                                           4, 27, 44, 57, 68, 80, 95, 114};

enum { FOUR_BIT_SHIFT = 4, FIVE_BIT_SHIFT = 2, SIX_BIT_SHIFT = 1 };

static const int8_t five_bit_table[32] = {-126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36,
                                          -30,  -24,  -18,  -12, -6,  -1,  5,   11,  17,  23,  29,
                                          36,   43,   51,   59,  68,  77,  87,  97,  109, 121};

/* The kernels of ik_llama.cpp use these. Its scalar decoder uses a cubic that they round. */
static const int8_t six_bit_table[64] = {
    -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
    -51,  -47,  -44,  -40,  -37,  -34, -31, -28, -25, -22, -19, -16, -13, -11, -8,  -5,
    -2,   0,    3,    6,    9,    12,  14,  17,  20,  23,  27,  30,  33,  36,  40,  44,
    47,   51,   55,   59,   63,   68,  72,  77,  82,  87,  92,  98,  103, 109, 115, 121};

/* In these helpers, bit g of `shifts` belongs to group g. */
MK_INLINE void set_top_bits(uint8_t *codes, int group, uint32_t shifts, int bit) {
    for (int first = 0; first < MK_SUPERBLOCK; first += group, shifts >>= 1)
        for (int i = 0; i < group; i++) codes[first + i] |= (uint8_t)((shifts & 1) << bit);
}

MK_INLINE void look_up(uint8_t *codes, int group, uint32_t shifts, const int8_t *table, int shift) {
    for (int i = 0; i < MK_SUPERBLOCK; i++)
        codes[i] = (uint8_t)(table[codes[i]] + (int)(shifts >> i / group & 1) * shift);
}

static void set_float_scale(const struct mk_row *out, int64_t group, float scale) {
    memcpy(out->scales + group * sizeof scale, &scale, sizeof scale);
}

static void set_zero_point(const struct mk_row *out, int group, uint32_t shifted) {
    out->offsets[group] = shifted & 1 ? 0 : FOUR_BIT_SHIFT;
}

/* [4] high and [8] low bits */
static int six_bit_scale(const uint8_t *bytes, int group) {
    return mk_field(bytes + 4, group, 4) + 16 * mk_field(bytes, group, 2) - 32;
}

/* An odd scale from -127 to 127, with the shift in the lowest bit. */
static float odd_scale(int byte) { return (float)((byte & 254) - 127); }

/* h d, 16 shifts, [8] scales, [64] codes */
static void split_iq2_k(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 2);
    for (int i = 0; i < 16; i++) out->scales[i] = (uint8_t)(mk_field(block + 4, i, 4) - 8);
    mk_split_planes(out->codes, block + 12, 256, 2, 32, 0);
    set_top_bits(out->codes, 16, mk_load_u16(block + 2), 2);
}

/* h d, 16 shifts, 16 signs and [8] sizes of the scales, [64] low and [32] high bits */
static void split_iq3_k(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 2);
    for (int i = 0; i < 16; i++) {
        int size = 2 * mk_field(block + 6, i, 4) + 1;
        out->scales[i] = (uint8_t)(mk_field(block + 4, i, 1) ? -size : size);
    }
    mk_split_planes(out->codes, block + 14, 256, 2, 32, 0);
    mk_split_planes(out->codes, block + 78, 256, 1, 32, 2);
    set_top_bits(out->codes, 16, mk_load_u16(block + 2), 3);
}

/* h d, 16 shifts, [12] scales, [128] codes */
static void split_iq4_k(const uint8_t *restrict block, const struct mk_row *out) {
    float d = mk_from_f16(mk_load_u16(block));
    for (int i = 0; i < 16; i++) {
        set_float_scale(out, i, d * (float)six_bit_scale(block + 4, i));
        set_zero_point(out, i, mk_field(block + 2, i, 1));
    }
    mk_split_planes(out->codes, block + 16, 256, 4, 16, 0);
}

/* h d, 16 shifts, [12] scales, [128] low and [32] high bits */
static void split_iq5_k(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 2);
    for (int i = 0; i < 16; i++) out->scales[i] = (uint8_t)six_bit_scale(block + 4, i);
    mk_split_planes(out->codes, block + 16, 256, 4, 32, 0);
    mk_split_planes(out->codes, block + 144, 256, 1, 32, 4);
    look_up(out->codes, 16, mk_load_u16(block + 2), five_bit_table, FIVE_BIT_SHIFT);
}

/* h d, 16 shifts, [16] signed scales, [128] low and [64] high bits */
static void split_iq6_k(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 2);
    memcpy(out->scales, block + 4, 16);
    mk_split_planes(out->codes, block + 20, 256, 4, 32, 0);
    mk_split_planes(out->codes, block + 148, 256, 2, 32, 4);
    look_up(out->codes, 16, mk_load_u16(block + 2), six_bit_table, SIX_BIT_SHIFT);
}

/* [1] shifts, [1] high and [4] low bits of the scales, [64] codes */
static void split_iq2_ks(const uint8_t *restrict block, const struct mk_row *out) {
    for (int i = 0; i < 8; i++)
        out->scales[i] = (uint8_t)(mk_field(block + 2, i, 4) + 16 * mk_field(block + 1, i, 1) - 16);
    mk_split_planes(out->codes, block + 6, 256, 2, 32, 0);
    set_top_bits(out->codes, 32, block[0], 2);
}

/* [1] high bits of the scales, [1] shifts, [4] low bits of the scales, [64] low and [32] high
 * bits */
static void split_iq3_ks(const uint8_t *restrict block, const struct mk_row *out) {
    mk_split_planes(out->scales, block + 2, 8, 4, 4, 0);
    for (int i = 0; i < 8; i++) out->scales[i] += (uint8_t)(16 * mk_field(block, i, 1) - 16);
    mk_split_planes(out->codes, block + 6, 256, 2, 32, 0);
    mk_split_planes(out->codes, block + 70, 256, 1, 32, 2);
    set_top_bits(out->codes, 32, block[1], 3);
}

/* [8] scales and shifts, [128] codes */
static void split_iq4_ks(const uint8_t *restrict block, const struct mk_row *out) {
    for (int i = 0; i < 8; i++) {
        set_float_scale(out, i, odd_scale(block[i]));
        set_zero_point(out, i, block[i]);
    }
    mk_split_planes(out->codes, block + 8, 256, 4, 16, 0);
}

/* IQ4_KS in 64 words of 16 bits. Each gives its lowest bit to its group's scale, and the Gray code
 * of the rest is four codes. */
static void split_iq4_kss(const uint8_t *restrict block, const struct mk_row *out) {
    uint8_t whole[136] = {0};
    for (int64_t i = 0; i < 64; i++) {
        uint16_t word = mk_load_u16(block + 2 * i);
        uint16_t codes = (uint16_t)((word & 0xFFFE) ^ word >> 1);
        whole[i / 8] |= (uint8_t)((word & 1) << i % 8);
        memcpy(whole + 8 + 2 * i, &codes, 2);
    }
    split_iq4_ks(whole, out);
}

/* [8] scales and shifts, [128] low and [32] high bits */
static void split_iq5_ks(const uint8_t *restrict block, const struct mk_row *out) {
    uint32_t shifts = 0;
    for (int i = 0; i < 8; i++) {
        set_float_scale(out, i, odd_scale(block[i]));
        shifts |= (block[i] & 1U) << i;
    }
    mk_split_planes(out->codes, block + 8, 256, 4, 32, 0);
    mk_split_planes(out->codes, block + 136, 256, 1, 32, 4);
    look_up(out->codes, 32, shifts, five_bit_table, FIVE_BIT_SHIFT);
}

#define TWO_BITS .bits = 3, .table = two_bit_table, .largest = 53, .zero = 31
#define THREE_BITS .bits = 4, .table = three_bit_table, .largest = 114, .zero = 63
#define FOUR_BITS                                                                                  \
    .values = MK_SIGNED, .bits = 4, .table = mk_non_linear_table, .zero = -FOUR_BIT_SHIFT,         \
    .offset = MK_OFFSET_ZERO_POINT
#define BYTES .values = MK_SIGNED, .bits = 8

#define SHIFTED(text, bytes, header, function, columns, scales, ...)                               \
    {                                                                                              \
        .name = (text), .storage = MK_BLOCKS, .block_weights = MK_SUPERBLOCK,                      \
        .block_bytes = (bytes), .row_scale_bytes = (header), .split = (function),                  \
        .layout = {__VA_ARGS__, .group = (columns), .scaling = (scales), .unit = 1},               \
    }

const struct mk_format
    mk_iq2_k = SHIFTED("IQ2_K", 76, 0, split_iq2_k, 16, MK_SCALE_SUB_I8, TWO_BITS),
    mk_iq3_k = SHIFTED("IQ3_K", 110, 0, split_iq3_k, 16, MK_SCALE_SUB_I8, THREE_BITS),
    mk_iq4_k = SHIFTED("IQ4_K", 144, 0, split_iq4_k, 16, MK_SCALE_F32, FOUR_BITS),
    mk_iq5_k = SHIFTED("IQ5_K", 176, 0, split_iq5_k, 16, MK_SCALE_SUB_I8, BYTES),
    mk_iq6_k = SHIFTED("IQ6_K", 212, 0, split_iq6_k, 16, MK_SCALE_SUB_I8, BYTES),
    mk_iq2_ks = SHIFTED("IQ2_KS", 70, 2, split_iq2_ks, 32, MK_SCALE_SUB_I8, TWO_BITS),
    mk_iq3_ks = SHIFTED("IQ3_KS", 102, 2, split_iq3_ks, 32, MK_SCALE_SUB_I8, THREE_BITS),
    mk_iq4_ks = SHIFTED("IQ4_KS", 136, 4, split_iq4_ks, 32, MK_SCALE_F32, FOUR_BITS),
    mk_iq4_kss = SHIFTED("IQ4_KSS", 128, 4, split_iq4_kss, 32, MK_SCALE_F32, FOUR_BITS),
    mk_iq5_ks = SHIFTED("IQ5_KS", 168, 4, split_iq5_ks, 32, MK_SCALE_F32, BYTES);
