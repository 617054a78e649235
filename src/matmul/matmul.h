/* One matrix times any number of tokens, in any precision. */
#ifndef MK_MATMUL_MATMUL_H
#define MK_MATMUL_MATMUL_H

#include "matmul/strided_gemm.h"
#include "store/store.h"

/* Computes y[tokens, rows] from x[tokens, columns], which must not overlap. Loads the weights if
 * they are not loaded yet. */
moekit_status mk_matmul(const struct mk_settings *settings, moekit_workspace *workspace,
                        struct mk_weights *weights, const float *x, int64_t tokens, float *y,
                        moekit_error *error);

/* The same for a router: it never quantises its input, and it suits a matrix of few rows. */
moekit_status mk_matmul_router(const struct mk_settings *settings, moekit_workspace *workspace,
                               struct mk_weights *weights, const float *x, int64_t tokens, float *y,
                               moekit_error *error);

/* Describes the GEMM that mk_matmul() runs for weights that are read in place, so that a caller can
 * run several at once. */
struct mk_gemm mk_gemm_in_place(const struct mk_weights *weights, const float *x, int64_t tokens,
                                float *y);

/* Loads and packs every matrix of a store whose sources are filled in. Reference precision packs
 * nothing. */
moekit_status mk_pack_all(const struct mk_settings *settings, struct mk_store *store,
                          moekit_error *error);

#endif
