/* Small loops over f32 that several stages share. */
#ifndef MK_BASE_VECTORS_H
#define MK_BASE_VECTORS_H

#include "base/numbers.h"

static inline float mk_sigmoid(float x) { return 1 / (1 + expf(-x)); }

static inline void mk_add_scaled(float *restrict sum, float scale, const float *restrict x,
                                 int64_t count) {
    for (int64_t i = 0; i < count; i++) sum[i] += scale * x[i];
}

/* Keeps several independent sums, so that the compiler can vectorise the loop. */
static inline double mk_dot_in_double(const float *a, const float *b, int64_t count) {
    enum { SUMS = 8 };
    double sums[SUMS] = {0};
    int64_t i = 0;
    for (; i + SUMS <= count; i += SUMS)
        for (int j = 0; j < SUMS; j++) sums[j] += (double)a[i + j] * b[i + j];
    for (; i < count; i++) sums[0] += (double)a[i] * b[i];
    for (int j = 1; j < SUMS; j++) sums[0] += sums[j];
    return sums[0];
}

/* Returns 1 / sqrt(mean(x^2) + epsilon), or 0 where that would divide by 0. */
static inline float mk_inverse_rms(const float *x, int64_t count, float epsilon) {
    double mean = mk_dot_in_double(x, x, count) / (double)count + epsilon;
    return mean == 0 ? 0 : (float)(1 / sqrt(mean));
}

/* Value i goes to lane i % MK_REDUCTION_LANES, so that a reduction vectorises and its order is
 * fixed. */
enum { MK_REDUCTION_LANES = 32 };

/* Finds the greatest value of each lane, ignoring NaN. */
static inline void mk_lane_maxima(const float *restrict values, int64_t count,
                                  float maxima[restrict MK_REDUCTION_LANES]) {
    for (int i = 0; i < MK_REDUCTION_LANES; i++) maxima[i] = -INFINITY;
    for (int64_t at = 0; at < count; at += MK_REDUCTION_LANES)
        for (int64_t i = 0; i < mk_min(MK_REDUCTION_LANES, count - at); i++)
            maxima[i] = values[at + i] > maxima[i] ? values[at + i] : maxima[i];
}

static inline void mk_softmax(float *values, int64_t count) {
    float maxima[MK_REDUCTION_LANES];
    mk_lane_maxima(values, count, maxima);
    float most = -INFINITY;
    for (int64_t i = 0; i < mk_min(MK_REDUCTION_LANES, count); i++)
        most = maxima[i] > most ? maxima[i] : most;
    for (int64_t i = 0; i < count; i++) values[i] = expf(values[i] - most);
    double sums[MK_REDUCTION_LANES] = {0};
    for (int64_t at = 0; at < count; at += MK_REDUCTION_LANES)
        for (int64_t i = 0; i < mk_min(MK_REDUCTION_LANES, count - at); i++)
            sums[i] += values[at + i];
    double sum = 0;
    for (int64_t i = 0; i < mk_min(MK_REDUCTION_LANES, count); i++) sum += sums[i];
    for (int64_t i = 0; i < count; i++) values[i] /= (float)sum;
}

#endif
