/* Blocks for models that were trained with weights of -1, 0 and 1, or of two signs. All become
 * 2-bit codes that stand for code - 1. */
#include "format/gguf/blocks.h"

/* A byte is a fraction of 256 whose first digits in base 3 are codes, `run` columns apart. */
static void split_trits(uint8_t *restrict codes, const uint8_t *restrict bytes, int run,
                        int digits) {
    for (int digit = 0, power = 1; digit < digits; digit++, power *= 3, codes += run)
        for (int i = 0; i < run; i++) codes[i] = (uint8_t)((bytes[i] * power & 255) * 3 >> 8);
}

/* [32] and [16] of five codes each, [4] of four codes each, h scale */
static void split_tq1_0(const uint8_t *restrict block, const struct mk_row *out) {
    split_trits(out->codes, block, 32, 5);
    split_trits(out->codes + 160, block + 32, 16, 5);
    split_trits(out->codes + 240, block + 48, 4, 4);
    memcpy(out->scales, block + 52, 2);
}

/* [64] codes, h scale */
static void split_tq2_0(const uint8_t *restrict block, const struct mk_row *out) {
    mk_split_planes(out->codes, block, 256, 2, 32, 0);
    memcpy(out->scales, block + 64, 2);
}

/* h scale, [16] signs, where a set bit is positive */
static void split_q1_0(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->scales, block, 2);
    for (int i = 0; i < 128; i += 8) {
        uint64_t codes = mk_spread_bits(block[2 + i / 8]) << 1;
        memcpy(out->codes + i, &codes, 8);
    }
}

/* h scale, [16] codes */
static void split_q2_0(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->scales, block, 2);
    mk_split_planes(out->codes, block + 2, 64, 2, 1, 0);
}

#define TERNARY(text, weights, bytes, function)                                                    \
    MK_BLOCK_FORMAT(text, weights, bytes, function, MK_PLAIN_CODES(2), .group = (weights),         \
                    .scaling = MK_SCALE_F16, .zero = 1, .unit = 1)

const struct mk_format mk_tq1_0 = TERNARY("TQ1_0", 256, 54, split_tq1_0);
const struct mk_format mk_tq2_0 = TERNARY("TQ2_0", 256, 66, split_tq2_0);
const struct mk_format mk_q1_0 = TERNARY("Q1_0", 128, 18, split_q1_0);
const struct mk_format mk_q2_0 = TERNARY("Q2_0", 64, 18, split_q2_0);
