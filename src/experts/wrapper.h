/* The steps that a wrapped layer takes around its experts:
 *
 *     before   z = input_norm(latent_in * x)
 *     after    y = final_norm(latent_out * sum_norm(s + the identity experts' share of z) + t)
 *
 * In between, the routed experts turn z into s, and the shared expert turns x into t. The fused
 * pass, the reference, training and MPI each do that in their own way, and all use these steps. */
#ifndef MK_EXPERTS_WRAPPER_H
#define MK_EXPERTS_WRAPPER_H

#include "layer/layer.h"

struct mk_wrapper {
    /* The caller sets these before mk_wrapper_take(). */
    const moekit_layer *layer;
    int64_t capacity; /* tokens */
    int64_t top_k;
    bool routed, shared; /* the kinds of expert that take part */

    /* Each step's result has an array of its own, since the backward pass reads them all. That of a
     * step which the layer lacks is NULL. */
    float *projected, *normed_input, *sums[MK_EXPERT_KINDS], *normed_sum, *total;
    int32_t *stored_ids; /* the ids, with -1 for identity experts */

    const int32_t *ids;
    struct mk_experts_io inner; /* what the experts are to do */
};

/* A final norm needs the sum of both kinds of expert, so this refuses a call for only one. */
moekit_status mk_check_part(const moekit_layer *layer, moekit_experts_part part,
                            moekit_error *error);

void mk_wrapper_take(void *wrapper, struct mk_arena *arena);

int64_t mk_wrapper_token_bytes(const moekit_layer *layer, int64_t top_k);

/* Takes the steps before the experts, and fills `inner`. */
moekit_status mk_wrapper_begin(struct mk_wrapper *wrapper, moekit_workspace *workspace,
                               const float *x, int64_t tokens, const int32_t *ids,
                               const float *weights, moekit_error *error);

/* Takes those after the experts have written `inner`'s outputs. y may be x. */
moekit_status mk_wrapper_end(const struct mk_wrapper *wrapper, moekit_workspace *workspace,
                             float *y, moekit_error *error);

#endif
