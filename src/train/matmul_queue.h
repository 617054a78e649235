/* The three matmuls of training (output, input gradient and weight gradient) for a matrix that is
 * read in place, packed, or decoded by the reference. They are queued so that many run as one
 * parallel loop. No queued matmul may use another's result before mk_matmul_queue_flush(). */
#ifndef MK_TRAIN_MATMUL_QUEUE_H
#define MK_TRAIN_MATMUL_QUEUE_H

#include "matmul/strided_gemm.h"
#include "matmul/unpack.h"
#include "store/store.h"
#include <moekit/train.h>

enum { MK_QUEUED_MATMULS = 128 };

struct mk_matmul_queue {
    const struct mk_settings *settings;
    moekit_workspace *workspace;
    int64_t count;
    struct mk_gemm gemms[MK_QUEUED_MATMULS];
};

struct mk_matmul_queue *mk_matmul_queue_take(const struct mk_settings *settings,
                                             moekit_workspace *workspace, struct mk_arena *arena);

moekit_status mk_matmul_queue_flush(struct mk_matmul_queue *matmuls, moekit_error *error);

/* y[tokens, rows] from x[tokens, columns], with the bias. */
moekit_status mk_queue_output(struct mk_matmul_queue *matmuls, struct mk_weights *weights,
                              const float *x, int64_t tokens, float *y, moekit_error *error);

/* dx[tokens, columns] from dy[tokens, rows]. Packed weights must be loaded. */
moekit_status mk_queue_input_gradient(struct mk_matmul_queue *matmuls,
                                      const struct mk_weights *weights, const float *dy,
                                      int64_t tokens, float *dx, bool add, moekit_error *error);

/* Queues the gradients of the weights and of the bias, as far as `target` asks for them. None of
 * its strides may be left as 0. */
moekit_status mk_queue_matrix_gradient(struct mk_matmul_queue *matmuls,
                                       const moekit_matrix_gradient *target, int64_t expert,
                                       struct mk_linear_shape shape, const float *dy,
                                       const float *x, bool add, moekit_error *error);

static inline bool mk_gradient_wanted(const moekit_matrix_gradient *target) {
    return target->weights || target->bias;
}

#endif
