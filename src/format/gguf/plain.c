/* Blocks of 32 integers with a half-precision scale. */
#include "format/gguf/blocks.h"

static void split_five_bits(uint8_t *restrict codes, const uint8_t *restrict high_then_low) {
    mk_split_planes(codes, high_then_low + 4, 32, 4, 16, 0);
    for (int i = 0; i < 32; i += 8) {
        uint64_t bits = mk_load_u64(codes + i) | mk_spread_bits(high_then_low[i / 8]) << 4;
        memcpy(codes + i, &bits, 8);
    }
}

/* h scale, [16] codes */
static void split_q4_0(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->scales, block, 2);
    mk_split_planes(out->codes, block + 2, 32, 4, 16, 0);
}

/* h scale, h minimum, [16] codes */
static void split_q4_1(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->scales, block, 2);
    memcpy(out->offsets, block + 2, 2);
    mk_split_planes(out->codes, block + 4, 32, 4, 16, 0);
}

/* h scale, [4] high bits, [16] low bits */
static void split_q5_0(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->scales, block, 2);
    split_five_bits(out->codes, block + 2);
}

/* h scale, h minimum, [4] high bits, [16] low bits */
static void split_q5_1(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->scales, block, 2);
    memcpy(out->offsets, block + 2, 2);
    split_five_bits(out->codes, block + 4);
}

/* h scale, [8] high bits, [16] low bits. The high bits go with the bytes of the low bits, so their
 * runs of eight columns come in the order 0, 2, 1, 3. */
static void split_q6_0(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->scales, block, 2);
    mk_split_planes(out->codes, block + 10, 32, 4, 16, 0);
    for (int i = 0; i < 32; i++)
        out->codes[i] |= (uint8_t)((block[2 + i % 8] >> (i / 8 % 2 * 4 + i / 16 * 2) & 3) << 4);
}

/* h scale, [32] signed codes */
static void split_q8_0(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->scales, block, 2);
    memcpy(out->codes, block + 2, 32);
}

#define HALF_SCALE .group = 32, .scaling = MK_SCALE_F16, .unit = 1

const struct mk_format mk_q4_0 =
    MK_BLOCK_FORMAT("Q4_0", 32, 18, split_q4_0, MK_PLAIN_CODES(4), HALF_SCALE, .zero = 8);
const struct mk_format mk_q4_1 = MK_BLOCK_FORMAT("Q4_1", 32, 20, split_q4_1, MK_PLAIN_CODES(4),
                                                 HALF_SCALE, .offset = MK_OFFSET_MINIMUM);
const struct mk_format mk_q5_0 =
    MK_BLOCK_FORMAT("Q5_0", 32, 22, split_q5_0, MK_PLAIN_CODES(5), HALF_SCALE, .zero = 16);
const struct mk_format mk_q5_1 = MK_BLOCK_FORMAT("Q5_1", 32, 24, split_q5_1, MK_PLAIN_CODES(5),
                                                 HALF_SCALE, .offset = MK_OFFSET_MINIMUM);
const struct mk_format mk_q6_0 =
    MK_BLOCK_FORMAT("Q6_0", 32, 26, split_q6_0, MK_PLAIN_CODES(6), HALF_SCALE, .zero = 32);
const struct mk_format mk_q8_0 =
    MK_BLOCK_FORMAT("Q8_0", 32, 34, split_q8_0, .values = MK_SIGNED, .bits = 8, HALF_SCALE);
