/* The definition of a matmul's input gradient: scalar loops in double over decoded weights. */
#ifndef MK_TRAIN_REFERENCE_H
#define MK_TRAIN_REFERENCE_H

#include "matmul/strided_gemm.h"
#include "store/store.h"

/* Computes a GEMM from mk_gemm_input_gradient(), with `weights` as its b. */
moekit_status mk_input_gradient_reference(const struct mk_weights *weights, int threads,
                                          const struct mk_gemm *gemm, moekit_error *error);

#endif
