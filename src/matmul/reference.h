#ifndef MK_MATMUL_REFERENCE_H
#define MK_MATMUL_REFERENCE_H

#include "store/store.h"

/* Computes y[tokens, rows] with scalar sums in double. It decodes the weights' source, and does not
 * use their packed form. */
moekit_status mk_matmul_reference(const struct mk_weights *weights, int threads, const float *x,
                                  int64_t tokens, float *y, moekit_error *error);

#endif
