/* The operations around GLM-5.2's MoE layers, and matmuls with a single matrix. Each refuses
 * lengths that disagree and scalars that are not finite. */
#ifndef MOEKIT_OPS_H
#define MOEKIT_OPS_H

#include <moekit/matrix.h>

#ifdef __cplusplus
extern "C" {
#endif

/* x * weight / sqrt(mean(x^2) + epsilon) for each row of x [rows, columns]. `out` may be x. */
MOEKIT_API moekit_status moekit_rms_norm(const float *x, int64_t rows, int64_t columns,
                                         const float *weight, int64_t weight_count, float epsilon,
                                         float *out, moekit_error *error);

#define MOEKIT_MAX_ROTARY 4096

/* Rotates the first `rotary` values of each row of x [rows, head_dim], all at one position. Pair p
 * is read from 2p and 2p + 1 and written to p and rotary / 2 + p. `out` may be x. */
MOEKIT_API moekit_status moekit_rope(const float *x, int64_t rows, int64_t head_dim, int64_t rotary,
                                     int64_t position, float theta, float *out,
                                     moekit_error *error);

typedef struct moekit_dsa_query {
    size_t size;
    const float *queries; /* [heads, head_dim] */
    int64_t heads;
    MOEKIT_RENAMED(int64_t, head_dim, width);
    const float *head_weights;
    int64_t head_weight_count;
} moekit_dsa_query;

static inline moekit_dsa_query moekit_default_dsa_query(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_dsa_query);
}

/* Sparse attention's score for each row of keys [count, head_dim]: the sum over heads of
 * weight * max(0, query . key / sqrt(head_dim)) / sqrt(heads), in f32. `options` may be NULL. */
MOEKIT_API moekit_status moekit_dsa_scores(const moekit_options *options,
                                           moekit_workspace *workspace,
                                           const moekit_dsa_query *query, const float *keys,
                                           int64_t count, int64_t head_dim, float *scores,
                                           moekit_error *error);

/* In linear time, finds the `keep`-th largest score, and lists the positions above it and then
 * those equal to it, each ascending, until `keep` are listed. `threshold` may be NULL. */
MOEKIT_API moekit_status moekit_dsa_select(const float *scores, int64_t count, int64_t keep,
                                           int64_t *selected, float *threshold,
                                           moekit_error *error);

/* Writes the weights of a matrix of any format to `out`, which has `count` = rows * columns. */
MOEKIT_API moekit_status moekit_dequantize(const moekit_matrix *matrix, float *out, int64_t count,
                                           moekit_error *error);

/* One packed matrix. Any number of threads may use it at once. */
typedef struct moekit_linear moekit_linear;

/* Copies the weights, except in reference precision, where they must outlive the handle. */
MOEKIT_API moekit_status moekit_linear_create(const moekit_matrix *matrix,
                                              const moekit_options *options, moekit_linear **linear,
                                              moekit_error *error);

/* Computes y [tokens, rows] from x [tokens, columns]. They must not overlap. */
MOEKIT_API moekit_status moekit_linear_apply(const moekit_linear *linear,
                                             moekit_workspace *workspace, const float *x,
                                             int64_t tokens, int64_t columns, float *y,
                                             moekit_error *error);

MOEKIT_API void moekit_linear_free(moekit_linear *linear);

#ifdef __cplusplus
}
#endif
#endif
