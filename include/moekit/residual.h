/* Residual streams around a layer. A token is `streams` vectors of the layer's hidden size, one
 * after another. Reading mixes them into the layer's input, and writing adds its output back. All
 * of it is computed in f32 whatever the precision, because the router sees the result.
 *
 * With H streams R, and rms(v) = v / sqrt(mean(v^2) + epsilon), a gated residual computes:
 *
 *     n     = rms(R[c]) * norm, for each stream c
 *     low   = silu(down * n / H)
 *     x     = the mean over the streams of n * sigmoid(up * low)
 *     R[c] += 2 sigmoid(inject * n / H)[c] * y
 *
 * In a Sinkhorn residual, mix * rms(all of R) is scaled and shifted to give `pre`, `post` and a
 * matrix C, which is balanced so that its rows and columns sum to 1. Then:
 *
 *     x    = rms(the sum of pre[c] * R[c]) * norm
 *     R[j] = post[j] * y + the sum of C[i, j] * R[i]
 *
 * Writing and norming take no workspace, so they run on the thread count in the residual's
 * options. */
#ifndef MOEKIT_RESIDUAL_H
#define MOEKIT_RESIDUAL_H

#include <moekit/model.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MOEKIT_MAX_STREAMS 32

typedef enum moekit_residual_kind {
    MOEKIT_RESIDUAL_GATED = 0,    /* qwen4_exp */
    MOEKIT_RESIDUAL_SINKHORN = 1, /* DeepSeek-V4 */
} moekit_residual_kind;

/* The shapes below are for H streams of hidden size D. */
typedef struct moekit_residual_spec {
    size_t size;
    int64_t streams;
    moekit_residual_kind kind;
    float epsilon;             /* of the RMS norms */
    const moekit_matrix *norm; /* gated: [1, H * D]; Sinkhorn: [1, D] */

    const moekit_matrix *down, *up, *inject; /* gated: [rank, H * D], [H * D, rank], [H, H * D] */

    const moekit_matrix *mix;                  /* Sinkhorn: [H * (H + 2), H * D] */
    const moekit_matrix *mix_base, *mix_scale; /* [1, H * (H + 2)], [1, 3] */
    int64_t iterations;
    float sinkhorn_epsilon;
    bool needs_pre; /* DeepSeek-V4.1: `pre` comes from the sublayer before */

    bool norm_less_one; /* `norm` holds its weights minus one */
    int16_t padding;
} moekit_residual_spec;

static inline moekit_residual_spec moekit_default_residual_spec(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_residual_spec);
}

typedef struct moekit_residual_info {
    size_t size;
    int64_t streams, hidden;
    /* How many floats per token reading passes on to writing. A gated residual has H factors.
     * Sinkhorn has pre[H], post[H] and the mixing matrix [H, H]. */
    int64_t gates;
    moekit_residual_kind kind;
    bool needs_pre;
    bool padding[3];
} moekit_residual_info;

static inline moekit_residual_info moekit_default_residual_info(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_residual_info);
}

/* Any number of threads may use one at once, each with a workspace of its own. */
typedef struct moekit_residual moekit_residual;

/* Copies the weights, except in reference precision, where they must outlive the handle. */
MOEKIT_API moekit_status moekit_residual_create(const moekit_residual_spec *spec,
                                                const moekit_options *options,
                                                moekit_residual **residual, moekit_error *error);

/* Loads the residual around one of a model's MoE layers. */
MOEKIT_API moekit_status moekit_model_residual(moekit_model *model, int64_t index,
                                               const moekit_options *options,
                                               moekit_residual **residual, moekit_error *error);

MOEKIT_API void moekit_residual_describe(const moekit_residual *residual,
                                         moekit_residual_info *info);
MOEKIT_API void moekit_residual_free(moekit_residual *residual);

/* Reads the streams, runs the layer and writes back. `streams` [tokens, H * D] is updated in place.
 * After a failure, some tokens may be updated and the rest not. */
MOEKIT_API moekit_status moekit_residual_forward(const moekit_residual *residual,
                                                 const moekit_layer *layer,
                                                 moekit_workspace *workspace, float *streams,
                                                 const int32_t *token_ids, int64_t tokens,
                                                 moekit_error *error);

/* Gives the layer's input x [tokens, D] and gates [tokens, info.gates].
 * `carried` is what the sublayer before left for this one, or NULL. Gated: the normed streams
 * [tokens, H * D]. Sinkhorn: pre [tokens, H], which `needs_pre` requires. */
MOEKIT_API moekit_status moekit_residual_read(const moekit_residual *residual,
                                              moekit_workspace *workspace, const float *streams,
                                              const float *carried, int64_t tokens, float *x,
                                              float *gates, moekit_error *error);

/* Adds the layer's output y [tokens, D] to the streams. */
MOEKIT_API moekit_status moekit_residual_write(const moekit_residual *residual, const float *y,
                                               const float *gates, int64_t tokens, float *streams,
                                               moekit_error *error);

/* Computes each stream's RMS norm times `weight` [H * D], which is how a gated sublayer begins. */
MOEKIT_API moekit_status moekit_residual_norm(const moekit_residual *residual, const float *streams,
                                              const float *weight, int64_t tokens, float *normed,
                                              moekit_error *error);

/* The experts' outputs before they are combined; see moekit_combine(). */
typedef struct moekit_expert_outputs {
    size_t size;
    const float *rows; /* [row_count, D] */
    int64_t row_count;
    MOEKIT_RENAMED(int64_t, top_k, slots);
    const int64_t *positions;    /* [tokens, top_k] */
    const float *weights;        /* [tokens, top_k] */
    const float *shared;         /* [tokens, D] or NULL */
    const float *shared_weights; /* [tokens]; NULL means 1 */
} moekit_expert_outputs;

static inline moekit_expert_outputs moekit_default_expert_outputs(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_expert_outputs);
}

/* Does these steps in one pass over memory, with the same bits: moekit_combine(), adding the
 * weighted shared expert, moekit_residual_write() and, unless `next_weight` is NULL,
 * moekit_residual_norm(). */
MOEKIT_API moekit_status moekit_residual_combine(const moekit_residual *residual,
                                                 moekit_workspace *workspace,
                                                 const moekit_expert_outputs *outputs,
                                                 const float *gates, int64_t tokens, float *streams,
                                                 const float *next_weight, float *next_normed,
                                                 moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
