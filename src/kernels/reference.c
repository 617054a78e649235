#include "kernels/reference.h"

static double clamp(double value, double least, double most) {
    if (value < least) return least;
    return value > most ? most : value;
}

void mk_activate_reference(const struct mk_gating *gating, const float *gate, const float *up,
                           int64_t count, float *h) {
    for (int64_t i = 0; i < count; i++) {
        double u = clamp(up[i], -gating->limit, gating->limit);
        if (gating->curve == MK_CURVE_RELU_SQUARED) {
            h[i] = u < 0 ? 0 : (float)(u * u);
            continue;
        }
        double g = clamp(gate[i], -INFINITY, gating->limit);
        double sigmoid = 1 / (1 + exp(-gating->slope * g));
        h[i] = (float)((gating->curve == MK_CURVE_SILU ? g : 1) * sigmoid * (u + gating->shift));
    }
}
