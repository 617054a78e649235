/* A layer's matrices in the three products of training, however each is held: in place, packed, or
 * for reference precision to decode. Products are queued so that the threads share many at once.
 * None may depend on another until mk_matmul_queue_flush(). */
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

/* Of the weights and the bias, as far as `target` asks for them. Its strides are completed. */
moekit_status mk_queue_matrix_gradient(struct mk_matmul_queue *matmuls,
                                       const moekit_matrix_gradient *target, int64_t expert,
                                       struct mk_linear_shape shape, const float *dy,
                                       const float *x, bool add, moekit_error *error);

static inline bool mk_gradient_wanted(const moekit_matrix_gradient *target) {
    return target->weights || target->bias;
}

#endif
