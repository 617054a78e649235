/* One matrix times any number of tokens, in any precision. */
#ifndef MK_MATMUL_MATMUL_H
#define MK_MATMUL_MATMUL_H

#include "matmul/strided_gemm.h"
#include "store/store.h"

/* y[tokens, rows] from x[tokens, columns]. They must not overlap. Loads the weights if need be. */
moekit_status mk_matmul(const struct mk_settings *settings, moekit_workspace *workspace,
                        struct mk_weights *weights, const float *x, int64_t tokens, float *y,
                        moekit_error *error);

/* The same for a matrix of few rows, whose input must not be rounded. */
moekit_status mk_matmul_router(const struct mk_settings *settings, moekit_workspace *workspace,
                               struct mk_weights *weights, const float *x, int64_t tokens, float *y,
                               moekit_error *error);

/* What mk_matmul() does with weights that are read in place, for a caller that gathers several.
 */
struct mk_gemm mk_gemm_in_place(const struct mk_weights *weights, const float *x, int64_t tokens,
                                float *y);

/* Readies a whole store whose sources are filled in. Reference precision packs nothing. */
moekit_status mk_pack_all(const struct mk_settings *settings, struct mk_store *store,
                          moekit_error *error);

#endif
