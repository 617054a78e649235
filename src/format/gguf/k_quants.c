/* Blocks of 256 integers with two levels of scales. */
#include "format/gguf/blocks.h"

/* [16] scale and minimum nibbles, [64] codes, h d, h m */
static void split_q2_k(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->scales, block, 16);
    mk_split_planes(out->codes, block + 16, 256, 2, 32, 0);
    memcpy(out->super_scales, block + 80, 4);
}

/* [32] high bits, [64] low bits, [8] low and [4] high bits of the scales, h d */
static void split_q3_k(const uint8_t *restrict block, const struct mk_row *out) {
    mk_split_planes(out->codes, block + 32, 256, 2, 32, 0);
    mk_split_planes(out->codes, block, 256, 1, 32, 2);
    uint8_t scales[16];
    mk_split_planes(scales, block + 96, 16, 4, 8, 0);
    mk_split_planes(scales, block + 104, 16, 2, 4, 4);
    for (int i = 0; i < 16; i++) scales[i] = (uint8_t)(scales[i] - 32);
    memcpy(out->scales, scales, 16);
    memcpy(out->super_scales, block + 108, 2);
}

/* h d, h m, [12] for eight scales and eight minimums of six bits. The first four of each have bytes
 * of their own, whose top bits complete the last four's nibbles. */
static void split_six_bit_scales(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 4);
    uint32_t nibbles = mk_load_u32(block + 12);
    uint8_t *targets[] = {out->scales, out->offsets};
    for (int64_t i = 0; i < 2; i++) {
        uint32_t first = mk_load_u32(block + 4 + 4 * i);
        uint32_t all[] = {first & 0x3F3F3F3F,
                          (nibbles >> 4 * i & 0x0F0F0F0F) | (first >> 2 & 0x30303030)};
        memcpy(targets[i], all, 8);
    }
}

/* [16] scales, [128] codes */
static void split_q4_k(const uint8_t *restrict block, const struct mk_row *out) {
    split_six_bit_scales(block, out);
    mk_split_planes(out->codes, block + 16, 256, 4, 32, 0);
}

/* [16] scales, [32] high bits, [128] low bits */
static void split_q5_k(const uint8_t *restrict block, const struct mk_row *out) {
    split_six_bit_scales(block, out);
    mk_split_planes(out->codes, block + 48, 256, 4, 32, 0);
    mk_split_planes(out->codes, block + 16, 256, 1, 32, 4);
}

/* [128] low bits, [64] high bits, [16] signed scales, h d */
static void split_q6_k(const uint8_t *restrict block, const struct mk_row *out) {
    mk_split_planes(out->codes, block, 256, 4, 64, 0);
    mk_split_planes(out->codes, block + 128, 256, 2, 32, 4);
    memcpy(out->scales, block + 192, 16);
    memcpy(out->super_scales, block + 208, 2);
}

#define SIGNED_SCALES .group = 16, .scaling = MK_SCALE_SUB_I8, .unit = 1
#define WITH_MINIMUMS                                                                              \
    .group = 32, .scaling = MK_SCALE_SUB_U8, .offset = MK_OFFSET_MINIMUM, .unit = 1

const struct mk_format mk_q2_k =
    MK_BLOCK_FORMAT("Q2_K", 256, 84, split_q2_k, MK_PLAIN_CODES(2), .group = 16,
                    .scaling = MK_SCALE_SUB_U4, .unit = 1);
const struct mk_format mk_q3_k =
    MK_BLOCK_FORMAT("Q3_K", 256, 110, split_q3_k, MK_PLAIN_CODES(3), SIGNED_SCALES, .zero = 4);
const struct mk_format mk_q4_k =
    MK_BLOCK_FORMAT("Q4_K", 256, 144, split_q4_k, MK_PLAIN_CODES(4), WITH_MINIMUMS);
const struct mk_format mk_q5_k =
    MK_BLOCK_FORMAT("Q5_K", 256, 176, split_q5_k, MK_PLAIN_CODES(5), WITH_MINIMUMS);
const struct mk_format mk_q6_k =
    MK_BLOCK_FORMAT("Q6_K", 256, 210, split_q6_k, MK_PLAIN_CODES(6), SIGNED_SCALES, .zero = 32);
