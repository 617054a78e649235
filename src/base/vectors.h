/* Small loops over f32 that several stages share. */
#ifndef MK_BASE_VECTORS_H
#define MK_BASE_VECTORS_H

#include <math.h>
#include <stdint.h>

static inline float mk_sigmoid(float x) { return 1 / (1 + expf(-x)); }

static inline void mk_add_scaled(float *restrict sum, float scale, const float *restrict x,
                                 int64_t count) {
    for (int64_t i = 0; i < count; i++) sum[i] += scale * x[i];
}

static inline void mk_softmax(float *values, int64_t count) {
    float most = -INFINITY;
    for (int64_t i = 0; i < count; i++) most = values[i] > most ? values[i] : most;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        values[i] = expf(values[i] - most);
        sum += values[i];
    }
    for (int64_t i = 0; i < count; i++) values[i] /= (float)sum;
}

#endif
