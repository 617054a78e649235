#include "kernels/norm_loops.h"

const struct mk_norm_kernels mk_norm_portable = {forward, backward};

static struct normal reference_normal_at(double z) {
    return (struct normal){(float)(erfc(-z * M_SQRT1_2) / 2),
                           (float)(exp(-z * z / 2) * PEAK_DENSITY)};
}

static float reference_forward(const struct mk_layer_norm *norm, float *row, float *active) {
    float scale = normalize(norm, row, active);
    for (int64_t i = 0; i < norm->columns; i++) active[i] *= reference_normal_at(active[i]).below;
    return scale;
}

static void reference_backward(const struct mk_layer_norm *norm, const float *normed, float scale,
                               float *dshift, float *dgain, float *drow) {
    for (int64_t i = 0; i < norm->columns; i++) {
        float z = normed[i] * norm->gain[i] + norm->shift[i];
        dshift[i] *= gelu_slope(z, reference_normal_at(z));
    }
    normalize_backward(norm, normed, scale, dshift, dgain, drow);
}

const struct mk_norm_kernels mk_norm_reference = {reference_forward, reference_backward};
