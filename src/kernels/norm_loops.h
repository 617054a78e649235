/* The kernels of norm.h in plain C. Each file that includes this has it vectorised for its own
 * instruction set. */
#ifndef MK_KERNELS_NORM_LOOPS_H
#define MK_KERNELS_NORM_LOOPS_H

#include "base/numbers.h"
#include "kernels/norm.h"

enum { LANES = 8 };

#define PEAK_DENSITY 0.3989422804014327 /* 1 / sqrt(2 pi) */

/* The standard normal distribution's CDF and density at one point. */
struct normal {
    float below, density;
};

/* Returns 2^power for a power from -126 to 0. Adding 1.5 * 2^23 leaves the nearest integer in the
 * low bits. */
MK_INLINE float power_of_two(float power) {
    static const float fit[] = {1.0000001F,   0.69314694F,  0.24022122F,
                                0.055507425F, 0.009675469F, 0.001326698F};
    float shifted = power + 0x1.8p23F;
    float rest = power - (shifted - 0x1.8p23F);
    float sum = fit[5];
    for (int i = 4; i >= 0; i--) sum = sum * rest + fit[i];
    return sum * mk_from_bits((mk_to_bits(shifted) + 127) << 23);
}

/* Unlike erff(), this vectorises. The tail beyond a is exp(-a^2 / 2) times a polynomial in t,
 * fitted by least squares to a relative error of 3e-7 from 0 to 12. Past that it is below 2e-33. */
MK_INLINE struct normal normal_at(float z) {
    static const float fit[] = {0.12465803F,   0.12498085F, 0.10912458F,  0.1073944F,
                                -0.008586403F, 0.14504378F, -0.13865373F, 0.03603863F};
    float a = fabsf(z) < 12 ? fabsf(z) : 12;
    float t = 1 / (1 + 0.3125F * a);
    float bell = power_of_two(a * a * (float)(-M_LOG2E / 2)) * (a < 12 ? 1.0F : 0.0F);
    float sum = fit[7];
    for (int i = 6; i >= 0; i--) sum = sum * t + fit[i];
    float tail = bell * t * sum;
    return (struct normal){z < 0 ? tail : 1 - tail, bell * (float)PEAK_DENSITY};
}

/* Returns the mean of a[i] * b[i], or of a[i] if b is NULL. It sums in lanes, so that it vectorises
 * in a fixed order. */
MK_INLINE double mean_of(const float *a, const float *b, int64_t count) {
    double lanes[LANES] = {0};
    double sum = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += a[i + lane] * (b ? b[i + lane] : 1.0);
    for (; i < count; i++) sum += a[i] * (b ? b[i] : 1.0);
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum / (double)count;
}

/* Also writes GELU's argument to `z`. */
MK_INLINE float normalize(const struct mk_layer_norm *norm, float *restrict row,
                          float *restrict z) {
    int64_t columns = norm->columns;
    double mean = mean_of(row, NULL, columns);
    for (int64_t i = 0; i < columns; i++) row[i] = (float)(row[i] - mean);
    float scale = (float)(1 / sqrt(mean_of(row, row, columns) + norm->epsilon));
    for (int64_t i = 0; i < columns; i++) {
        row[i] *= scale;
        z[i] = row[i] * norm->gain[i] + norm->shift[i];
    }
    return scale;
}

MK_INLINE void normalize_backward(const struct mk_layer_norm *norm, const float *restrict normed,
                                  float scale, const float *restrict dz, float *restrict dgain,
                                  float *restrict drow) {
    int64_t columns = norm->columns;
    for (int64_t i = 0; i < columns; i++) {
        dgain[i] = dz[i] * normed[i];
        drow[i] = dz[i] * norm->gain[i];
    }
    float mean = (float)mean_of(drow, NULL, columns);
    float along = (float)mean_of(drow, normed, columns);
    for (int64_t i = 0; i < columns; i++) drow[i] = (drow[i] - mean - normed[i] * along) * scale;
}

MK_INLINE float gelu_slope(float z, struct normal normal) {
    return normal.below + z * normal.density;
}

static float forward(const struct mk_layer_norm *norm, float *restrict row,
                     float *restrict active) {
    float scale = normalize(norm, row, active);
    for (int64_t i = 0; i < norm->columns; i++) active[i] *= normal_at(active[i]).below;
    return scale;
}

static void backward(const struct mk_layer_norm *norm, const float *restrict normed, float scale,
                     float *restrict dshift, float *restrict dgain, float *restrict drow) {
    for (int64_t i = 0; i < norm->columns; i++) {
        float z = normed[i] * norm->gain[i] + norm->shift[i];
        dshift[i] *= gelu_slope(z, normal_at(z));
    }
    normalize_backward(norm, normed, scale, dshift, dgain, drow);
}

#endif
