/* LayerNorm followed by exact GELU, on one row. */
#ifndef MK_MLP_ACTIVATION_H
#define MK_MLP_ACTIVATION_H

#include <stdbool.h>
#include <stdint.h>

struct mk_mlp_norm {
    const float *gain, *shift;
    int64_t width;
    float epsilon;
    bool reference; /* GELU from the C library, in double */
};

/* Brings `row` to mean 0 and variance 1 in place, and gives active = gelu(row * gain + shift).
 * Returns 1 / the standard deviation. */
float mk_mlp_activate(const struct mk_mlp_norm *norm, float *restrict row, float *restrict active);

/* `normed` and `scale` are what that left. `dshift` comes as the gradient by `active`, and becomes
 * this row's share of the gradient by the shift. `dgain` gets the same for the gain. */
void mk_mlp_activate_backward(const struct mk_mlp_norm *norm, const float *restrict normed,
                              float scale, float *restrict dshift, float *restrict dgain,
                              float *restrict drow);

#endif
