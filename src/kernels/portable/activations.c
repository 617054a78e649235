#include "kernels/portable/portable.h"

static void quantize_step(const float *x, struct mk_q8 *out) {
    uint32_t largest_bits = 0; /* magnitudes order like their bits, with NaN on top */
    for (int i = 0; i < MK_STEP; i++) {
        uint32_t bits = mk_to_bits(x[i]) & INT32_MAX;
        largest_bits = bits > largest_bits ? bits : largest_bits;
    }
    float largest = mk_from_bits(largest_bits);
    *out = (struct mk_q8){.scale = largest / INT8_MAX};
    if (!isfinite(largest) || largest < MK_LEAST_ACTIVATION) return;
    float inverse = INT8_MAX / largest;
    for (int i = 0; i < MK_STEP; i++) {
        out->codes[i] = (int8_t)lrintf(x[i] * inverse);
        out->sums[i / 16] += (float)out->codes[i];
    }
    out->sums[2] = out->sums[0] + out->sums[1];
}

static void quantize(const float *x, int64_t steps, struct mk_q8 *out) {
    for (int64_t step = 0; step < steps; step++) quantize_step(x + step * MK_STEP, out + step);
}

static void activate(const struct mk_gating *gating, const float *gate, const float *up,
                     int64_t count, float *h) {
    float limit = gating->limit;
    for (int64_t i = 0; i < count; i++) {
        float u = up[i] > limit ? limit : up[i];
        u = u < -limit ? -limit : u;
        if (gating->curve == MK_CURVE_RELU_SQUARED) {
            h[i] = u < 0 ? 0 : u * u;
            continue;
        }
        float g = gate[i] > limit ? limit : gate[i];
        float top = gating->curve == MK_CURVE_SILU ? g : 1;
        h[i] = top / (1 + expf(-gating->slope * g)) * (u + gating->shift);
    }
}

void mk_kernels_init_portable(struct mk_kernels *kernels) {
    *kernels = (struct mk_kernels){
        .floating = mk_panel_floating_portable, .quantize = quantize, .activate = activate};
    for (int i = 0; i < MK_CODING_COUNT; i++) kernels->integer[i] = mk_panel_integer_portable;
}
