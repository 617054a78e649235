/* LayerNorm followed by exact GELU, on one row. */
#ifndef MK_KERNELS_NORM_H
#define MK_KERNELS_NORM_H

#include <stdint.h>

struct mk_layer_norm {
    const float *gain, *shift;
    int64_t columns;
    float epsilon;
};

/* No two arrays overlap. */
struct mk_norm_kernels {
    /* Normalises `row` in place to mean 0 and variance 1, and sets active = gelu(row * gain +
     * shift). Returns 1 / the standard deviation. */
    float (*forward)(const struct mk_layer_norm *norm, float *row, float *active);

    /* `normed` and `scale` are the results of `forward`. On entry `dshift` is the gradient of
     * `active`. On return it is this row's term of the shift's gradient, and `dgain` is the same
     * for the gain. */
    void (*backward)(const struct mk_layer_norm *norm, const float *normed, float scale,
                     float *dshift, float *dgain, float *drow);
};

/* The reference takes GELU from the C library, in double. */
extern const struct mk_norm_kernels mk_norm_reference, mk_norm_portable, mk_norm_avx2,
    mk_norm_avx512;

#endif
