#include "kernels/arm/neon.h"

/* NEON's maximum instructions propagate a NaN. */
MK_INLINE float largest_magnitude(const float *x, int64_t kblocks) {
    float32x4_t most[4] = {0};
    for (; kblocks > 0; kblocks--, x += MK_KBLOCK) {
        MK_UNROLL
        for (int64_t i = 0; i < MK_KBLOCK / 4; i++)
            most[i % 4] = vmaxq_f32(most[i % 4], vabsq_f32(vld1q_f32(x + 4 * i)));
    }
    return vmaxvq_f32(vmaxq_f32(vmaxq_f32(most[0], most[1]), vmaxq_f32(most[2], most[3])));
}

MK_INLINE float inverse_scale(float largest) {
    return largest >= MK_LEAST_ACTIVATION ? INT8_MAX / largest : 0;
}

/* Rounds 16 values, and returns the sum of their codes. */
MK_INLINE int16_t round_span(const float *x, float inverse, int8_t *out) {
    int16x8_t words[4];
    MK_UNROLL
    for (int64_t i = 0; i < 4; i++)
        words[i] = (int16x8_t)vcvtnq_s32_f32(vmulq_n_f32(vld1q_f32(x + 4 * i), inverse));
    int8x16_t codes = vuzp1q_s8((int8x16_t)vuzp1q_s16(words[0], words[1]),
                                (int8x16_t)vuzp1q_s16(words[2], words[3]));
    vst1q_s8(out, codes);
    return vaddlvq_s8(codes);
}

void mk_quantize_neon(const float *x, int64_t kblocks, void *blocks) {
    struct mk_q8 *out = blocks;
    for (; kblocks > 0; kblocks--, x += MK_KBLOCK, out++) {
        float largest = largest_magnitude(x, 1);
        float inverse = inverse_scale(largest);
        out->sums[0] = round_span(x, inverse, out->codes);
        out->sums[1] = round_span(x + 16, inverse, out->codes + 16);
        out->sums[2] = out->sums[0] + out->sums[1];
        out->scale = largest / INT8_MAX;
    }
}

/* This does not compute `peaks`, which no Arm kernel reads. */
void mk_quantize_superblock_neon(const float *x, int64_t kblocks, void *blocks) {
    struct mk_q8_superblock *out = blocks;
    if (kblocks < MK_SUPER_KBLOCKS) *out = (struct mk_q8_superblock){0};
    float largest = largest_magnitude(x, kblocks);
    float inverse = inverse_scale(largest);
    for (int64_t i = 0; i < 2 * kblocks; i++)
        out->sums_by_16[i] = round_span(x + 16 * i, inverse, out->codes + 16 * i);
    for (int64_t i = 0; i < kblocks; i++)
        out->sums_by_32[i] = (int16_t)(out->sums_by_16[2 * i] + out->sums_by_16[2 * i + 1]);
    out->scale = largest / INT8_MAX;
}
