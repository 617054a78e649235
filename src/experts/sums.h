/* How a token's sum over its experts starts and ends, on every fast path. */
#ifndef MK_EXPERTS_SUMS_H
#define MK_EXPERTS_SUMS_H

#include "layer/layer.h"

/* Returns what a token's sum starts from: 0, or NaN if its input is not finite. A clamp could
 * otherwise hide such an input. */
static inline float mk_initial_sum(const float *x, int64_t count) {
    uint32_t carries = 0;
    for (int64_t i = 0; i < count; i++) carries |= (mk_to_bits(x[i]) & 0x7F800000) + 0x800000;
    return carries >> 31 ? NAN : 0;
}

/* Turns complete sums into results. Which of two NaNs an addition keeps is up to the compiler, so
 * every NaN is replaced by the same one. */
static inline void mk_finish_sums(const moekit_layer *layer, float *y, int64_t count) {
    bool round = layer->settings.precision == MOEKIT_PRECISION_BF16;
    for (int64_t i = 0; i < count; i++) y[i] = isnan(y[i]) ? NAN : y[i];
    for (int64_t i = 0; round && i < count; i++) y[i] = mk_round_bf16(y[i]);
}

#endif
