/* Blocks of 4-bit codes that index a table of 16 values. */
#include "format/gguf/blocks.h"

const int8_t mk_non_linear_table[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};

/* h scale, [16] codes */
static void split_iq4_nl(const uint8_t *restrict block, const struct mk_row *out) {
    mk_q4_0.split(block, out);
}

/* h d, [2] high and [4] low bits of the scales, [128] codes */
static void split_iq4_xs(const uint8_t *restrict block, const struct mk_row *out) {
    memcpy(out->super_scales, block, 2);
    for (int i = 0; i < 8; i++)
        out->scales[i] = (uint8_t)(mk_field(block + 4, i, 4) + 16 * mk_field(block + 2, i, 2) - 32);
    mk_split_planes(out->codes, block + 8, 256, 4, 16, 0);
}

/* [1] exponent, [16] codes */
static void split_mxfp4(const uint8_t *restrict block, const struct mk_row *out) {
    out->scales[0] = block[0];
    mk_split_planes(out->codes, block + 1, 32, 4, 16, 0);
}

/* [4] scales, [32] codes. ggml ignores a scale's sign and reads its NaN as zero. */
static void split_nvfp4(const uint8_t *restrict block, const struct mk_row *out) {
    for (int i = 0; i < 4; i++) out->scales[i] = block[i] == 0x7F ? 0 : block[i] & 0x7F;
    mk_split_planes(out->codes, block + 4, 64, 4, 8, 0);
}

#define NON_LINEAR                                                                                 \
    .values = MK_SIGNED, .bits = 4, .table = mk_non_linear_table, .group = 32, .unit = 1

const struct mk_format mk_iq4_nl =
    MK_BLOCK_FORMAT("IQ4_NL", 32, 18, split_iq4_nl, NON_LINEAR, .scaling = MK_SCALE_F16);
const struct mk_format mk_iq4_xs =
    MK_BLOCK_FORMAT("IQ4_XS", 256, 136, split_iq4_xs, NON_LINEAR, .scaling = MK_SCALE_SUB_I8);
const struct mk_format mk_mxfp4 = MK_BLOCK_FORMAT("MXFP4", 32, 17, split_mxfp4, MK_FP4_VALUES,
                                                  .group = 32, .scaling = MK_SCALE_E8M0);
const struct mk_format mk_nvfp4 = MK_BLOCK_FORMAT("NVFP4", 64, 36, split_nvfp4, MK_FP4_VALUES,
                                                  .group = 16, .scaling = MK_SCALE_E4M3);
