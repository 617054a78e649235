/* The backward pass of the steps outside the experts: those of experts/wrapper.h, and the routers'
 * matmuls with the norm before one of them. */
#ifndef MK_TRAIN_WRAPPER_BACKWARD_H
#define MK_TRAIN_WRAPPER_BACKWARD_H

#include "experts/wrapper.h"
#include "train/matmul_queue.h"

struct mk_wrapper_backward {
    const struct mk_wrapper *forward; /* its capacity is the number of tokens */
    const float *x;
    int threads;

    /* The gradients that are wanted. `dx` and `gains` are added to. */
    float *dx;
    moekit_matrix_gradient latent[MK_LATENT_PROJECTIONS];
    float *gains[MK_NORM_PLACES];
    bool accumulate;

    struct mk_matmul_queue *matmuls;
    float *dtotal, *dsum, *dz, *gain_terms; /* each [tokens, the wider of the two widths] */
};

void mk_wrapper_backward_take(struct mk_wrapper_backward *backward, struct mk_arena *arena);

/* For y = weights * x, gives `target` the matrix's gradient. Unless `dx` is NULL, it also writes
 * x's gradient there, or adds it with `add`. */
moekit_status mk_matrix_backward(const struct mk_wrapper_backward *backward,
                                 const struct mk_weights *weights,
                                 const moekit_matrix_gradient *target, const float *x,
                                 const float *dy, float *dx, bool add, moekit_error *error);

/* Goes back through mk_wrapper_end(). `dsums` gets the gradient of each kind's sum. `dz` gets the
 * array that the routed experts are to add their input's gradient to, or NULL if none is needed. */
moekit_status mk_wrapper_end_backward(const struct mk_wrapper_backward *backward, const float *dy,
                                      const float *dsums[MK_EXPERT_KINDS], float **dz,
                                      moekit_error *error);

/* Goes back through mk_wrapper_begin(), from that array. */
moekit_status mk_wrapper_begin_backward(const struct mk_wrapper_backward *backward,
                                        moekit_error *error);

/* Goes back through the router and its norm. It reuses the arrays of the steps above. */
moekit_status mk_normed_router_backward(const struct mk_wrapper_backward *backward,
                                        const moekit_matrix_gradient *target, const float *dlogits,
                                        moekit_error *error);

#endif
