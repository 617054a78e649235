/* Training: a forward pass that fills a tape, the backward pass, and the router's losses.
 * On one instruction set and precision, gradients have the same bits for any thread count.
 *
 * One step is moekit_tape_forward(), your loss, moekit_backward() and your update of the
 * weights. Any layer takes a tape, and frozen matrices of any format pass gradients on.
 * Gradients are always f32, and go straight through any rounding in the forward pass. A value at
 * or past an activation's limit gets no gradient. */
#ifndef MOEKIT_TRAIN_H
#define MOEKIT_TRAIN_H

#include <moekit/ops.h>
#include <moekit/stages.h>

#ifdef __cplusplus
extern "C" {
#endif

/* moekit_layer_create() for weights that change between calls. Matrices of F32, F16 or BF16 with no
 * factor or divisor are never copied: every call reads them, their biases, the norms' gains and the
 * correction bias in place, at any strides, so they must outlive the layer. The other matrices are
 * frozen and packed as usual, and so are matrices in a mapping, and experts under `quantize` or a
 * cache. The layer works with every call that takes one. It cannot have a device or bf16 precision.
 *
 * It is tuned for batches. To generate tokens, make an ordinary layer from the trained weights. */
MOEKIT_API moekit_status moekit_layer_create_trainable(const moekit_layer_spec *spec,
                                                       const moekit_options *options,
                                                       moekit_layer **layer, moekit_error *error);

/* What the backward pass needs from one forward pass: copies of the input and the routing, and the
 * gate and up projections' outputs. Each forward pass replaces the last, and allocates only if the
 * tape must grow.
 *
 * Those outputs take 8 * top_k * intermediate_size bytes for each token. A tape holds up to 2^26
 * tokens. */
typedef struct moekit_tape moekit_tape;

/* With `recompute` the tape leaves out the projections' outputs, and the backward pass computes
 * them again with the same bits. */
MOEKIT_API moekit_status moekit_tape_create(bool recompute, moekit_tape **tape,
                                            moekit_error *error);

MOEKIT_API int64_t moekit_tape_bytes(const moekit_tape *tape);
MOEKIT_API void moekit_tape_free(moekit_tape *tape);

/* Gives the same bits as moekit_forward(), and fills the tape. The layer must not be
 * spread over MPI ranks, and not be on a device unless it has a device cache. Such a layer's taped
 * passes run on the CPU, and give the CPU's bits. Layers with `weight_on_input`, identity experts,
 * sparsemixer or a `logit_cap` are refused. After a failure the tape is empty. */
MOEKIT_API moekit_status moekit_tape_forward(const moekit_layer *layer, moekit_workspace *workspace,
                                             moekit_tape *tape, const float *x,
                                             const int32_t *token_ids, int64_t tokens, float *y,
                                             moekit_error *error);

/* The same for moekit_experts(): the routing is your own. */
MOEKIT_API moekit_status moekit_tape_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                             moekit_tape *tape, moekit_experts_part part,
                                             const float *x, int64_t tokens, const int32_t *ids,
                                             const float *weights, int64_t top_k, float *y,
                                             moekit_error *error);

/* Copies out how moekit_tape_forward() routed: `logits` [tokens, experts], before the temperature,
 * and `ids` and `weights` [tokens, top_k]. Each may be NULL. */
MOEKIT_API moekit_status moekit_tape_routing(const moekit_tape *tape, int64_t tokens, float *logits,
                                             int32_t *ids, float *weights, moekit_error *error);

/* Where the gradients of a matrix, or of one projection of all routed experts, go. In bytes,
 *   weight (e, i, j) lies at  weights + e * expert_stride + i * row_stride + j * column_stride
 *   bias (e, i) at            bias + e * bias_expert_stride + i * bias_stride
 * A stride of 0 means densely packed, [experts, rows, columns] and [experts, rows].
 *
 * For transformers' fused [E, 2F, D], give gate and up an `expert_stride` of 8 * F * D, and
 * start up at float F * D. For gpt-oss's [E, D, 2F], also give a `row_stride` of 8 and a
 * `column_stride` of 8 * F, and start up at float 1. */
typedef struct moekit_matrix_gradient {
    float *weights;
    int64_t expert_stride, row_stride, column_stride;
    float *bias;
    int64_t bias_expert_stride, bias_stride;
} moekit_matrix_gradient;

/* Any pointer may be NULL, which skips the work that only it needs. It is an error to ask for the
 * gradient of a matrix or bias that the layer lacks, or of a router or shared expert that the taped
 * pass did not use. No two arrays may overlap. */
typedef struct moekit_gradients {
    size_t size;
    float *x;               /* [tokens, hidden]; may be the same array as `dy` */
    float *routing_weights; /* [tokens, top_k]; 0 for an empty slot */
    moekit_matrix_gradient router, gate, up, down;
    moekit_matrix_gradient shared_router, shared_gate, shared_up, shared_down;

    /* If set, the matrices' gradients are added to. Otherwise they are overwritten, and an expert
     * with no token gets zeros. `x` and `routing_weights` are always overwritten. */
    bool accumulate;
    bool padding[7];

    moekit_matrix_gradient latent_in, latent_out;
    /* The gradients of the norms' gains, each dense and in its gain's shape. `accumulate` applies.
     */
    float *router_norm, *input_norm, *output_norm, *shared_output_norm, *sum_norm, *final_norm;
} moekit_gradients;

static inline moekit_gradients moekit_default_gradients(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_gradients);
}

/* Computes the gradients from dy [tokens, hidden], the gradient of the loss with respect to y.
 * `dlogits` is NULL or [tokens, experts], and holds what other terms of the loss add to the logits'
 * gradient. The tape must come from this layer, whose weights must not have changed since. It is
 * only read, so it can be used again. In this call the workspace grows with the number of tokens.
 * After a failure the gradients are unspecified. */
MOEKIT_API moekit_status moekit_backward(const moekit_layer *layer, moekit_workspace *workspace,
                                         const moekit_tape *tape, const float *dy,
                                         const float *dlogits, int64_t tokens,
                                         const moekit_gradients *gradients, moekit_error *error);

/* The backward of moekit_linear_apply(): dx [tokens, columns] from dy [tokens, rows]. They must not
 * overlap. */
MOEKIT_API moekit_status moekit_linear_backward(const moekit_linear *linear,
                                                moekit_workspace *workspace, const float *dy,
                                                int64_t tokens, int64_t rows, float *dx,
                                                moekit_error *error);

/* The next three run on the calling thread, and ADD to `dlogits`, which is [tokens, experts]. */

/* The backward of moekit_route_logits(), from `dweights` [tokens, top_k]. The choice of experts has
 * no gradient. */
MOEKIT_API moekit_status moekit_route_backward(const moekit_routing *routing, const float *logits,
                                               const int32_t *ids, const float *dweights,
                                               int64_t tokens, float *dlogits, moekit_error *error);

/* In both losses `mask` is NULL or [tokens], and gives each token's weight in the means, with 0 for
 * padding. If all weights are 0, so is the loss. `loss` gets the loss without the coefficient, and
 * `dlogits` the gradient of coefficient * loss. Either may be NULL. */

/* Switch Transformer's load-balancing loss as transformers defines it: `experts` times the sum over
 * experts of (its requests per token) * (its mean softmax probability). `ids` is [tokens, top_k],
 * or NULL for each token's highest logits. For several layers, put their tokens one after
 * another. */
MOEKIT_API moekit_status moekit_balance_loss(const float *logits, const int32_t *ids,
                                             const float *mask, int64_t tokens, int64_t experts,
                                             int64_t top_k, float coefficient, float *loss,
                                             float *dlogits, moekit_error *error);

/* ST-MoE's router z-loss: the mean of logsumexp(a token's logits) squared. */
MOEKIT_API moekit_status moekit_z_loss(const float *logits, const float *mask, int64_t tokens,
                                       int64_t experts, float coefficient, float *loss,
                                       float *dlogits, moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
