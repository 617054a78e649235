/* The stages of moekit_forward(), each callable alone. `ids` and `weights` (the routing weights)
 * are [tokens, top_k]. A slot is one of a token's top_k places, and an id of -1 leaves it empty. A
 * request is one slot of one token.
 *
 * moekit_experts() is the fast way to run everything after routing. In fast and f32 precision,
 * sorting, the grouped matmuls, activating and combining give the same bits, but they leave a
 * layer's latent projections and norms to you. */
#ifndef MOEKIT_STAGES_H
#define MOEKIT_STAGES_H

#include <moekit/layer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Picks each token's experts, best first. Exact ties go to the lower id. */
MOEKIT_API moekit_status moekit_route(const moekit_layer *layer, moekit_workspace *workspace,
                                      const float *x, const int32_t *token_ids, int64_t tokens,
                                      int32_t *ids, float *weights, moekit_error *error);

/* Computes the router's logits [tokens, experts], with its bias and before the temperature. */
MOEKIT_API moekit_status moekit_logits(const moekit_layer *layer, moekit_workspace *workspace,
                                       const float *x, int64_t tokens, float *logits,
                                       moekit_error *error);

/* moekit_route() from logits [tokens, experts], with no layer, on the calling thread. */
MOEKIT_API moekit_status moekit_route_logits(const moekit_routing *routing,
                                             moekit_workspace *workspace, const float *logits,
                                             const int32_t *token_ids, int64_t tokens, int32_t *ids,
                                             float *weights, moekit_error *error);

/* Computes every expert's score, and its selection score: the score plus the correction bias. All
 * three arrays are [tokens, experts]. */
MOEKIT_API moekit_status moekit_scores(const moekit_routing *routing, const float *logits,
                                       int64_t tokens, float *scores, float *selection_scores,
                                       moekit_error *error);

/* Computes the weight of the shared expert's output, [tokens]. It is the sigmoid of the shared
 * router's logit, or 1 without that router. */
MOEKIT_API moekit_status moekit_shared_weights(const moekit_layer *layer,
                                               moekit_workspace *workspace, const float *x,
                                               int64_t tokens, float *weights, moekit_error *error);

/* A stable sort of the requests by expert. Request r is slot r % top_k of token r / top_k.
 *   offsets   [experts + 1]     expert e owns sorted positions offsets[e] to offsets[e + 1]
 *   requests  [tokens * top_k]  the request at each sorted position, up to offsets[experts]
 *   positions [tokens * top_k]  each request's sorted position, or -1; may be NULL */
MOEKIT_API moekit_status moekit_sort(const int32_t *ids, int64_t tokens, int64_t top_k,
                                     int64_t experts, int64_t *offsets, int64_t *requests,
                                     int64_t *positions, moekit_error *error);

typedef enum moekit_experts_part {
    MOEKIT_ALL_EXPERTS = 0,
    MOEKIT_ROUTED_EXPERTS = 1,
    MOEKIT_SHARED_EXPERT = 2, /* `ids`, `weights` and `top_k` are not used */
} moekit_experts_part;

/* moekit_layer_load() for the routed experts, the shared expert or both. A host that computes one
 * part itself can thus keep it out of memory. A layer on a device always loads both. */
MOEKIT_API moekit_status moekit_layer_load_experts(const moekit_layer *layer,
                                                   moekit_experts_part part, moekit_error *error);

/* Runs everything after routing, on ids and weights of your own. `top_k` need not be the layer's,
 * and an expert may repeat within a token. x and y may be the same array. */
MOEKIT_API moekit_status moekit_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                        moekit_experts_part part, const float *x, int64_t tokens,
                                        const int32_t *ids, const float *weights, int64_t top_k,
                                        float *y, moekit_error *error);

typedef enum moekit_projection {
    MOEKIT_GATE = 0,
    MOEKIT_UP = 1,
    MOEKIT_DOWN = 2
} moekit_projection;

/* Multiplies rows offsets[e] to offsets[e + 1] of x by that projection of expert e, for every e. */
MOEKIT_API moekit_status moekit_grouped_matmul(const moekit_layer *layer,
                                               moekit_workspace *workspace,
                                               moekit_projection projection, const float *x,
                                               const int64_t *offsets, float *y,
                                               moekit_error *error);

/* The same without each matrix's `factor`, `divisor` and `bias`, for a host that applies those
 * itself. The scales of blocks and groups are part of the weights, and still apply. */
MOEKIT_API moekit_status moekit_grouped_matmul_raw(const moekit_layer *layer,
                                                   moekit_workspace *workspace,
                                                   moekit_projection projection, const float *x,
                                                   const int64_t *offsets, float *y,
                                                   moekit_error *error);

/* The earlier name of moekit_grouped_matmul(). */
MOEKIT_API moekit_status moekit_grouped_product(const moekit_layer *layer,
                                                moekit_workspace *workspace,
                                                moekit_projection projection, const float *x,
                                                const int64_t *offsets, float *y,
                                                moekit_error *error);

/* Applies the routed experts' activation to `count` values. h may be `gate` or `up`. */
MOEKIT_API moekit_status moekit_activate(const moekit_layer *layer, const float *gate,
                                         const float *up, int64_t count, float *h,
                                         moekit_error *error);

/* y[t] = the sum over k of weights[t, k] * rows[positions[t, k]], added in ascending position.
 * `rows` is [row_count, columns] and y is [tokens, columns]. */
MOEKIT_API moekit_status moekit_combine(const float *rows, int64_t row_count, int64_t columns,
                                        const int64_t *positions, const float *weights,
                                        int64_t tokens, int64_t top_k, float *y,
                                        moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
