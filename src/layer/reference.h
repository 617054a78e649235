#ifndef MK_LAYER_REFERENCE_H
#define MK_LAYER_REFERENCE_H

#include "kernels/kernels.h"
#include "store/store.h"

/* Reads the weights' source, not their packed form. */
moekit_status mk_multiply_reference(const struct mk_weights *weights, int threads, const float *x,
                                    int64_t tokens, float *y, moekit_error *error);

void mk_activate_reference(const struct mk_gating *gating, const float *gate, const float *up,
                           int64_t count, float *h);

#endif
