/* Runs nodes in moekit. */
#ifndef COMPUTE_H
#define COMPUTE_H

#include "pattern.h"

enum array { IDS, WEIGHTS, OFFSETS, REQUESTS, INPUTS, OUTPUTS, ARRAYS };

/* One for each of the host's contexts. The arrays only grow. */
struct worker {
    moekit_workspace *workspace;
    int threads;
    struct {
        void *data;
        size_t bytes;
    } arrays[ARRAYS];
};

void worker_clear(struct worker *worker);

/* Writes the pattern's sum, in one call. */
moekit_status compute_fused(struct worker *worker, const struct pattern *pattern,
                            moekit_error *error);

/* A MUL_MAT_ID alone, on the same packed weights. */
moekit_status compute_expert_matmul(struct worker *worker, const struct ggml_tensor *node,
                                    moekit_error *error);

moekit_status compute_dense_matmul(struct worker *worker, const struct ggml_tensor *node,
                                   moekit_error *error);

#endif
